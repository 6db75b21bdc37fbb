"""This module turns what a handler returned into a complete result."""

from collections.abc import Sequence
from typing import Any

from ferrule.core.content import Content, Document, Part, to_part
from ferrule.core.data import as_sequence, to_data, to_text
from ferrule.core.errors import Invalid, ToolError
from ferrule.core.foreign import from_mcp
from ferrule.core.result import NULL, Result, copy_result
from ferrule.core.tool import Tool

_WRONG_TYPE = "ran, but what it returned does not fit its return type"
_PARTS = Part | Document


def to_result(tool: Tool, returned: Any) -> Result:
    """Fill in whichever of content, value and structured content the handler left out."""
    returned = from_mcp(returned)
    if not isinstance(returned, Result):
        content, structured = _render(tool, returned)
        result = Result(*content, value=returned, structured=structured)
        result.text_is_data = structured is not None and tool.render is None
        return result
    if returned.value is NULL:
        return copy_result(returned, value=None)
    value = returned.structured if returned.value is None else returned.value
    if value is None and (returned.is_error or tool.output_schema is None):
        return copy_result(returned, value=returned.text)
    if returned.is_error or returned.structured is not None:
        parts = returned.content or [to_part(to_text(to_data(value)))]
        return copy_result(returned, value=value, content=parts)
    content, structured = _render(tool, value)
    parts = returned.content or [to_part(item) for item in content]
    return copy_result(returned, content=parts, structured=structured)


def _render(tool: Tool, value: Any) -> tuple[Sequence[Content], Any]:
    """Return the content and the structured content that stand for a value."""
    if tool.output_schema is None:
        return _render_without_schema(tool, value)
    data, text = _dump(tool, value)
    structured = {"result": data} if tool.wraps_output else data
    if not tool.output_validator.is_valid(structured):
        what = f"{tool.name} {_WRONG_TYPE}"
        if "null" in text:
            what += " (NaN and infinity count as null)"
        # A subclass may have fields, such as a password's hash, that the return type leaves out on purpose.
        structured = tool.output_validator.accept(structured, what, repair="unknown_keys")
        text = to_text(structured["result"] if tool.wraps_output else structured)
    if tool.render:
        return as_sequence(tool.render(value)), structured
    return (text,), structured


def _render_without_schema(tool: Tool, value: Any) -> tuple[Sequence[Content], Any]:
    if tool.render:
        return as_sequence(tool.render(value)), None
    if isinstance(value, str):
        return (value,), None
    if value is None:
        return (), None
    items = [from_mcp(item) for item in as_sequence(value)]
    if any(isinstance(item, _PARTS) for item in items):
        return [_as_content(item) for item in items], None
    data, text = _dump(tool, value)
    if data is None:
        return (), None
    return (text,), data if isinstance(data, dict) else None


def _as_content(item: Any) -> Content:
    if isinstance(item, _PARTS | str):
        return item
    return to_text(to_data(item))


def _dump(tool: Tool, value: Any) -> tuple[Any, str]:
    """Return a value as JSON data and as text. Raises `ToolError`."""
    try:
        data = tool.dump(value)
        return data, to_text(data)
    except Invalid as error:
        raise ToolError(f"{tool.name} {_WRONG_TYPE}: {error}") from None
    except ToolError:
        raise
    except (TypeError, ValueError) as error:
        raise ToolError(f"{tool.name} ran, but what it returned has no JSON form: {error}") from None
