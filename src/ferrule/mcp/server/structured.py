"""Decide which structured content is sent with a result.

Codex and Claude Code show a model the structured content in place of the content. So it is sent only if the
model loses nothing by that: not the fence round untrusted text, the length limit, a summary or an image.
"""

from typing import Any

import msgspec

from ferrule.core.content import Text, text_of
from ferrule.core.data import as_table, to_text
from ferrule.core.result import Result, copy_result
from ferrule.core.tool import Tool
from ferrule.mcp.protocol.messages import UNTRUSTED_KEY, WRAPPED_KEY
from ferrule.mcp.server.schemas import TEXT_KEY, promises_schema
from ferrule.runtime.bounds import MAX_TEXT


def structured_for_model(tool: Tool, result: Result) -> Any:
    """Return the structured content for a client that may show it to a model, or None."""
    data = result.structured
    if result.text_is_data:
        return data
    is_whole = data is not None and result.original is None
    if is_whole and not result.is_error and _loses_nothing(tool, result):
        return data
    if result.is_error or not promises_schema(tool):
        return None
    if is_whole and isinstance(data, dict) and _is_short(data):
        return data | {TEXT_KEY: result.text}
    return {TEXT_KEY: result.text}


def result_for_program(tool: Tool, result: Result) -> Result:
    """Return a whole result with no fence, for a program such as a gateway, which parses or fences it."""
    meta = dict(result.whole.meta or {})
    if result.untrusted:
        meta[UNTRUSTED_KEY] = True
    if tool.wraps_output and not promises_schema(tool):  # Otherwise the output schema shows this.
        meta[WRAPPED_KEY] = True
    return copy_result(result.whole, meta=meta)


def with_data_as_text(tool: Tool, result: Result) -> Result | None:
    """Return an imported tool's whole result with its data added as text, or None if there is no need.

    An upstream server may count on the host to show its data, and give only a summary as text.
    """
    data = result.whole.structured
    texts = [text for text in map(text_of, result.whole.content) if text is not None]
    if not tool.imported or data is None or _texts_repeat_data(texts, data):
        return None
    if result.original is None and not result.is_error and _loses_nothing(tool, result):
        return None
    return copy_result(result.whole, content=[*result.whole.content, Text(to_text(data))])


def has_app(tool: Tool) -> bool:
    """Return whether a tool has an MCP App: a web page to which the host passes the structured content."""
    meta = as_table(as_table(tool.extra).get("_meta"))
    return "resourceUri" in as_table(meta.get("ui")) or "ui/resourceUri" in meta


def _loses_nothing(tool: Tool, result: Result) -> bool:
    """Return whether a model that is shown only the structured content misses none of the content."""
    texts = []
    for part in result.content:
        if not isinstance(part, Text):
            return False
        texts.append(part.text)
    if tool.imported:  # The host shows the same as it would if it called the upstream server directly.
        return _is_short(result.structured)
    return _texts_repeat_data(texts, result.structured)


def _texts_repeat_data(texts: list[str], data: Any) -> bool:
    """Return whether some texts say the same as the data, or as the one value that the data wraps."""
    if isinstance(data, dict) and len(data) == 1:
        [wrapped_value] = data.values()
        if _texts_repeat_value(texts, wrapped_value):
            return True
    return _texts_repeat_value(texts, data)


def _texts_repeat_value(texts: list[str], value: Any) -> bool:
    """Return whether there is one text that is the value, or a text for each item of a list."""
    if len(texts) == 1 and _is_text_of(texts[0], value):
        return True
    return isinstance(value, list) and len(value) == len(texts) and all(map(_is_text_of, texts, value))


def _is_text_of(text: str, data: Any) -> bool:
    try:
        return text == to_text(data) or bool(msgspec.json.decode(text) == data)
    except (ValueError, TypeError, RecursionError):
        return False


def _is_short(data: Any) -> bool:
    return len(to_text(data)) <= MAX_TEXT
