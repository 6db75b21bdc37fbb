"""Tools, resources, prompts and results as the protocol spells them."""

from ferrule.core.data import Json
from ferrule.core.resource import Prompt, Resource
from ferrule.core.result import Result
from ferrule.core.tool import Tool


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
    fields = {"inputSchema": tool.schema, "annotations": annotations}
    return _named(tool, {**fields, "outputSchema": tool.output_schema} if tool.output_schema else fields)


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
