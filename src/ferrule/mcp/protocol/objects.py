"""Convert tools, resources, prompts and results to MCP's JSON objects."""

from collections.abc import Iterable

from ferrule.core.data import Json, to_text
from ferrule.core.resource import Prompt, Resource
from ferrule.core.result import Result
from ferrule.core.tool import Tool

_BYTES_PER_TOKEN = 4
_DEFAULT_HINTS = {
    "readOnlyHint": False,
    "destructiveHint": True,
    "idempotentHint": False,
    "openWorldHint": True,
}


def tool_object(tool: Tool) -> Json:
    fields = _with_common_fields(tool, {"inputSchema": tool.schema})
    if tool.output_schema:
        fields["outputSchema"] = tool.output_schema
    keeps_own_hints = tool.imported and "annotations" in fields
    annotations = dict(fields.get("annotations") or {})
    for name, hint in _hints(tool).items():
        # A default that an imported tool left out stays out, so that its definition passes on unchanged.
        if not keeps_own_hints or name in annotations or hint != _DEFAULT_HINTS[name]:
            annotations[name] = hint
    fields["annotations"] = annotations
    return fields


def estimated_tokens(tools: Iterable[Tool]) -> int:
    """Return roughly what the definitions of some tools cost in a model's context."""
    size = sum(len(to_text([tool.name, tool.description, tool.schema]).encode()) for tool in tools)
    return round(size / _BYTES_PER_TOKEN)


def resource_object(resource: Resource) -> Json:
    uri_key = "uriTemplate" if resource.template else "uri"
    fields = {uri_key: resource.uri}
    if resource.mime_type:
        fields["mimeType"] = resource.mime_type
    return _with_common_fields(resource.tool, fields)


def prompt_object(prompt: Prompt) -> Json:
    schema = prompt.tool.schema
    arguments = []
    for name, subschema in schema.get("properties", {}).items():
        argument = {"name": name, "required": name in schema.get("required", ())}
        for key in ("title", "description"):
            if key in subschema:
                argument[key] = subschema[key]
        arguments.append(argument)
    return _with_common_fields(prompt.tool, {"arguments": arguments})


def result_object(result: Result) -> Json:
    fields: Json = {"content": result.content, "isError": result.is_error}
    if result.structured is not None:
        fields["structuredContent"] = result.structured
    if result.meta:
        fields["_meta"] = result.meta
    return fields


def _hints(tool: Tool) -> dict[str, bool]:
    # MCP has one hint for both directions: what a tool takes from the outside world, and what it sends.
    hints = {"readOnlyHint": tool.read_only is True, "openWorldHint": bool(tool.open_world or tool.untrusted)}
    if tool.destructive is not None:
        hints["destructiveHint"] = tool.destructive
    if tool.idempotent is not None:
        hints["idempotentHint"] = tool.idempotent
    return hints


def _with_common_fields(tool: Tool, fields: Json) -> Json:
    return {"name": tool.name, "description": tool.description, **fields, **(tool.extra or {})}
