"""What a hosted server lists, as tools, resources and prompts whose handlers make requests of it."""

from collections.abc import Awaitable, Callable
from functools import partial

from ferrule.core.context import Context
from ferrule.core.data import Json
from ferrule.core.resource import Completer, Prompt, Resource
from ferrule.core.result import Result
from ferrule.core.skill import Item
from ferrule.core.tool import Tool
from ferrule.core.transform import with_options
from ferrule.sources.hosted.flags import own_flags
from ferrule.sources.servers import objects

Ask = Callable[[str, Json, Context | None], Awaitable[Json]]
"""An Ask takes a method, its params and the call's context, and returns the server's result."""


def build_item(ask: Ask, kind: str, definition: Json, name: str) -> Item:
    if kind == "tools":
        tool = _tool(ask, definition, name)
        return with_options(tool, **own_flags(tool))
    reader = _prompt(ask, definition, name) if kind == "prompts" else _resource(ask, definition, name)
    return with_options(reader, imported=False, open_world=False, untrusted=False)


def _tool(ask: Ask, definition: Json, name: str) -> Tool:
    output_schema = definition.get("outputSchema") or {}
    wraps_output = list(output_schema.get("properties", ())) == output_schema.get("required") == ["result"]

    async def call(arguments: Json, ctx: Context) -> Result:
        params = {"name": definition["name"], "arguments": arguments}
        result = objects.result_from(await ask("tools/call", params, ctx))
        if wraps_output and result.structured is not None and not result.is_error:
            # The schema is the legacy era's. In the modern one a server may send the value bare.
            if not (isinstance(result.structured, dict) and "result" in result.structured):
                result.structured = {"result": result.structured}
            result.value = result.structured["result"]
        return result

    return objects.tool_from(definition, name, call, wraps_output=wraps_output)


def _resource(ask: Ask, definition: Json, name: str) -> Resource:
    async def read(arguments: Json, ctx: Context) -> Result:
        return objects.contents_from(await ask("resources/read", arguments, ctx))

    uri = definition.get("uri") or definition["uriTemplate"]
    tool = objects.reader_from(definition, name, read, {"properties": {"uri": {"type": "string"}}})
    resource = Resource(uri, tool, definition.get("mimeType"), pass_uri=True)
    if resource.template:
        variables = resource.template.in_path + resource.template.in_query
        resource.complete = _completers(ask, {"type": "ref/resource", "uri": uri}, variables)
    return resource


def _prompt(ask: Ask, definition: Json, name: str) -> Prompt:
    async def get(arguments: Json, ctx: Context) -> Result:
        params = {"name": definition["name"], "arguments": arguments}
        return objects.messages_from(await ask("prompts/get", params, ctx))

    schema = objects.prompt_schema(definition)
    reference = {"type": "ref/prompt", "name": definition["name"]}
    completers = _completers(ask, reference, list(schema["properties"]))
    return Prompt(objects.reader_from(definition, name, get, schema), completers)


def _completers(ask: Ask, reference: Json, names: list[str]) -> dict[str, Completer]:
    async def complete(name: str, typed: str, others: Json) -> list[str]:
        params = {"ref": reference, "argument": {"name": name, "value": typed}}
        result = await ask("completion/complete", params | {"context": {"arguments": others}}, None)
        return objects.completions_from(result)

    return {name: partial(complete, name) for name in names}
