"""Tools, resources, prompts and results as MCP spells them."""

from collections.abc import Iterable

from ferrule.core.data import Json, to_text
from ferrule.core.resource import Prompt, Resource
from ferrule.core.result import Result
from ferrule.core.tool import Tool

_BYTES_PER_TOKEN = 4
_ASSUMED = {"readOnlyHint": False, "destructiveHint": True, "idempotentHint": False, "openWorldHint": True}


def tool_object(tool: Tool) -> Json:
    # MCP has one hint for both directions: what a tool takes from the outside world, and what it sends.
    annotations = {
        "readOnlyHint": tool.read_only is True,
        "openWorldHint": bool(tool.open_world or tool.untrusted),
    }
    if tool.destructive is not None:
        annotations["destructiveHint"] = tool.destructive
    if tool.idempotent is not None:
        annotations["idempotentHint"] = tool.idempotent
    fields = _named(tool, {"inputSchema": tool.schema})
    if tool.output_schema:
        fields["outputSchema"] = tool.output_schema
    given = fields.get("annotations") or {}
    # An import's own hints stay as they came, unless config has since changed what they mean.
    if tool.imported and "annotations" in fields:
        annotations = {
            key: hint for key, hint in annotations.items() if hint != _ASSUMED[key] or key in given
        }
    return fields | {"annotations": given | annotations}


def estimated_tokens(tools: Iterable[Tool]) -> int:
    """Return roughly what the definitions of some tools cost in a model's context."""
    size = sum(len(to_text([tool.name, tool.description, tool.schema]).encode()) for tool in tools)
    return round(size / _BYTES_PER_TOKEN)


def resource_object(resource: Resource) -> Json:
    fields = {"uriTemplate" if resource.template else "uri": resource.uri}
    return _named(resource.tool, {**fields, "mimeType": resource.mime_type} if resource.mime_type else fields)


def prompt_object(prompt: Prompt) -> Json:
    schema = prompt.tool.schema
    arguments = [
        {"name": name, "required": name in schema.get("required", ())}
        | {key: each[key] for key in ("title", "description") if key in each}
        for name, each in schema.get("properties", {}).items()
    ]
    return _named(prompt.tool, {"arguments": arguments})


def result_object(result: Result) -> Json:
    fields: Json = {"content": result.content, "isError": result.is_error}
    if result.structured is not None:
        fields["structuredContent"] = result.structured
    if result.meta:
        fields["_meta"] = result.meta
    return fields


def _named(tool: Tool, fields: Json) -> Json:
    return {"name": tool.name, "description": tool.description, **fields, **(tool.extra or {})}
