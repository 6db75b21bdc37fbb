"""This module recognises and converts the objects of other libraries, without importing those libraries."""

from functools import lru_cache
from typing import Any, get_args

import msgspec

from ferrule.core.content import Part
from ferrule.core.data import Json, as_sequence
from ferrule.core.errors import ToolError
from ferrule.core.result import Result

_INJECTING_MODULES = (
    *("uncalled_for", "fastmcp.dependencies", "fastmcp.server.dependencies", "fastapi.params"),
    *("mcp.server.mcpserver.resolve", "mcp.server.context"),
    *("langchain_core.tools.base", "langchain_core.runnables.config", "langgraph.prebuilt"),
    *("pydantic_ai._run_context", "agents.run_context"),
)
_RESULTS = ("CallToolResult", "ToolResult")
_CONTENT = ("TextContent", "ImageContent", "AudioContent", "ResourceLink", "EmbeddedResource")
_FILES = {"Image": "to_image_content", "Audio": "to_audio_content", "File": "to_resource_content"}
_MCP_PACKAGES = ("mcp", "mcp_types", "fastmcp")
_PARTS = {kind.__struct_config__.tag: kind for kind in get_args(Part)}
_HINTS = {
    "readOnlyHint": ("read_only",),
    "destructiveHint": ("destructive",),
    "idempotentHint": ("idempotent",),
    "openWorldHint": ("open_world", "untrusted"),  # MCP has one hint for both directions.
}


def to_wire(value: Any) -> Any:
    """Return one of the official SDK's objects as MCP spells it. Any other value is returned as it is."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True)
    return value


def injecting_library(marker: Any) -> str | None:
    """Return the library that would fill in a parameter with this default, type or `Annotated` note."""
    kind = marker if isinstance(marker, type) else type(marker)
    for base in kind.__mro__:
        if base.__module__.startswith(_INJECTING_MODULES):
            return f"{kind.__module__.partition('.')[0]}'s {kind.__name__}"
    return None


def options_for(annotations: Any) -> Json:
    """Return the tool options that MCP's annotations stand for. Raises `ValueError`."""
    hints = to_wire(annotations)
    if not isinstance(hints, dict):
        raise ValueError("annotations must be a dict or a ToolAnnotations")
    options: Json = {}
    for hint, value in hints.items():
        first, *rest = hint.split("_")
        camel_case = first + "".join(map(str.capitalize, rest))
        if camel_case in _HINTS:
            options |= dict.fromkeys(_HINTS[camel_case], value)
        elif hint == "title":
            options["extra"] = {"annotations": {"title": value}}
        else:
            raise ValueError(f"annotations has no key {hint!r}. It takes title, {', '.join(_HINTS)}")
    if options.get("read_only") is True:
        options.pop("destructive", None)  # MCP gives that hint no meaning for a tool that only reads.
    return options


@lru_cache(maxsize=1024)
def mcp_class_name(kind: type) -> str | None:
    """Return which of FastMCP's or the SDK's classes for a tool's output this is, if any."""
    for base in kind.__mro__:
        is_known = base.__name__ in (*_RESULTS, *_CONTENT, *_FILES, "InputRequiredResult")
        if is_known and base.__module__.partition(".")[0] in _MCP_PACKAGES:
            return base.__name__
    return None


def from_mcp(value: Any) -> Any:
    """Return a result or content of FastMCP or the SDK as Ferrule's own, and any other value as it is."""
    name = mcp_class_name(type(value))  # type: ignore[arg-type]
    if name is None:
        return value
    if name == "InputRequiredResult":
        raise ToolError("A tool of a skill cannot return an InputRequiredResult. Ask with `await ctx.ask()`.")
    if name in _RESULTS:
        fields = to_wire(value)
        return Result(
            *map(from_mcp, as_sequence(value.content)),
            structured=getattr(value, "structured_content", fields.get("structuredContent")),
            is_error=bool(fields.get("isError") or fields.get("is_error")),
            meta=value.meta,
        )
    part = to_wire(getattr(value, _FILES[name])() if name in _FILES else value)
    return msgspec.convert(part, _PARTS[part["type"]])


def is_langchain_tool(value: object) -> bool:
    bases = type(value).__mro__
    return any(
        (base.__module__, base.__name__) == ("langchain_core.tools.base", "BaseTool") for base in bases
    )
