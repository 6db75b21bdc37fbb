"""Which structured content goes with a result.

Codex and Claude Code show a model the structured content in place of the content. So it is sent only where
the model loses nothing by that: no fence, no bound, no summary and no image.
"""

from typing import Any

import msgspec

from ferrule.core.content import Text, text_of
from ferrule.core.data import as_table, to_text
from ferrule.core.result import Result, copy_result
from ferrule.core.tool import Tool
from ferrule.mcp.server.schemas import TEXT_KEY, promises_schema
from ferrule.runtime.bounds import MAX_TEXT


def structured_for_model(tool: Tool, result: Result) -> Any:
    """Return the structured content for a client that may show it to a model, or None."""
    data = result.structured
    is_whole = data is not None and result.original is None
    if is_whole and not result.is_error and _loses_nothing(tool, result):
        return data
    if result.is_error or not promises_schema(tool):
        return None
    if is_whole and isinstance(data, dict) and _is_short(data):
        return data | {TEXT_KEY: result.text}
    return {TEXT_KEY: result.text}


def with_data_as_text(tool: Tool, result: Result) -> Result | None:
    """Return the whole of an imported result with its data added as text, if the model would miss that.

    Such a server counts on the host to show its structured content, and its text may be only a summary.
    """
    data = result.whole.structured
    if not tool.imported or data is None or _text_repeats_data(result.whole):
        return None
    if result.original is None and not result.is_error and _loses_nothing(tool, result):
        return None
    return copy_result(result.whole, content=[*result.whole.content, Text(to_text(data))])


def has_app(tool: Tool) -> bool:
    """Return whether a tool has an MCP App: a page that the host gives the structured content."""
    meta = as_table(as_table(tool.extra).get("_meta"))
    return "resourceUri" in as_table(meta.get("ui")) or "ui/resourceUri" in meta


def _loses_nothing(tool: Tool, result: Result) -> bool:
    for part in result.content:
        if not isinstance(part, Text):
            return False
    if tool.imported:  # Its server chose what a host shows, and here the host gets the same.
        return _is_short(result.structured)
    return _text_repeats_data(result)


def _text_repeats_data(result: Result) -> bool:
    """Return whether the text is the data, or the one value that the data wraps, whole or an item a part."""
    data = result.structured
    forms = [data]
    if isinstance(data, dict) and len(data) == 1:
        forms = [*data.values(), data]
    texts = [text for text in map(text_of, result.content) if text is not None]
    for form in forms:
        if len(texts) == 1 and _spells(texts[0], form):
            return True
        if isinstance(form, list) and len(form) == len(texts) and all(map(_spells, texts, form)):
            return True
    return False


def _spells(text: str, data: Any) -> bool:
    try:
        return text == to_text(data) or bool(msgspec.json.decode(text) == data)
    except (ValueError, TypeError, RecursionError):
        return False


def _is_short(data: Any) -> bool:
    return len(to_text(data)) <= MAX_TEXT
