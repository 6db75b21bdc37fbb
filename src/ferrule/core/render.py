"""What a handler returned, as a complete result."""

from collections.abc import Sequence
from typing import Any

from ferrule.core.content import Content, Document, Part, to_part
from ferrule.core.data import as_sequence, to_data, to_text
from ferrule.core.errors import Invalid, ToolError
from ferrule.core.foreign import from_mcp
from ferrule.core.result import Result, copy_result
from ferrule.core.tool import Tool

_MISFIT = "ran, but what it returned does not fit its return type"
_PARTS = Part | Document


def to_result(tool: Tool, returned: Any) -> Result:
    """Fill in whichever of content, value and structured content the handler left out."""
    returned = from_mcp(returned)
    if not isinstance(returned, Result):
        content, structured = _express(tool, returned)
        return Result(*content, value=returned, structured=structured)
    value = returned.structured if returned.value is None else returned.value
    if value is None and (returned.is_error or tool.output_schema is None):
        return copy_result(returned, value=returned.text)
    if returned.is_error or returned.structured is not None:
        return copy_result(
            returned, value=value, content=returned.content or [to_part(to_text(to_data(value)))]
        )
    content, structured = _express(tool, value)
    return copy_result(returned, content=returned.content or [*map(to_part, content)], structured=structured)


def _express(tool: Tool, value: Any) -> tuple[Sequence[Content], Any]:
    """A value's content and its structured content."""
    if tool.output_schema is None:
        if tool.render:
            return as_sequence(tool.render(value)), None
        if value is None or isinstance(value, str):
            return () if value is None else (value,), None
        items = list(map(from_mcp, as_sequence(value)))
        if any(isinstance(item, _PARTS) for item in items):
            return [
                item if isinstance(item, _PARTS | str) else to_text(to_data(item)) for item in items
            ], None
    try:
        data = tool.dump(value)
        text = to_text(data)
    except Invalid as error:
        raise ToolError(f"{tool.name} {_MISFIT}: {error}") from None
    except ToolError:
        raise
    except (TypeError, ValueError) as error:
        raise ToolError(f"{tool.name} ran, but what it returned has no JSON form: {error}") from None
    if tool.output_schema is None:
        return () if data is None else (text,), data if isinstance(data, dict) else None
    structured = {"result": data} if tool.wraps_output else data
    if not tool.output_validator.is_valid(structured):
        # A subclass may have fields, such as a password's hash, that the return type leaves out on purpose.
        what = f"{tool.name} {_MISFIT}" + " (NaN and infinity count as null)" * ("null" in text)
        structured = tool.output_validator.accept(structured, what, repair="unknown_keys")
        text = to_text(structured["result"] if tool.wraps_output else structured)
    return as_sequence(tool.render(value)) if tool.render else (text,), structured
