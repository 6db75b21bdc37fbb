"""This module turns a hosted server's definitions into tools, resources and prompts that call it."""

from collections.abc import Awaitable, Callable
from functools import partial

from ferrule.core.context import Context
from ferrule.core.data import Json
from ferrule.core.resource import Completer, Prompt, Resource
from ferrule.core.result import Result
from ferrule.core.skill import Item
from ferrule.core.tool import Tool
from ferrule.core.transform import with_options
from ferrule.sources.servers import objects

SendRequest = Callable[[str, Json, Context | None], Awaitable[Json]]
"""A SendRequest takes a method, its params and the call's context, and returns the server's result."""


def build_item(send: SendRequest, kind: str, definition: Json, name: str) -> Item:
    """Return the item for a definition. It is the user's own code, so it is trusted as a function is."""
    if kind == "tools":
        tool = _tool(send, definition, name)
        return with_options(tool, **own_flags(tool))
    reader = _prompt(send, definition, name) if kind == "prompts" else _resource(send, definition, name)
    return with_options(reader, imported=False, open_world=False, untrusted=False)


def own_flags(tool: Tool) -> Json:
    """Return the options that make an imported tool the user's own. Only a hint that is given counts."""
    hints = (tool.extra or {}).get("annotations", {})
    is_open = hints.get("openWorldHint") is True
    return {"imported": False, "private": False, "open_world": is_open, "untrusted": is_open}


def _tool(send: SendRequest, definition: Json, name: str) -> Tool:
    async def call(arguments: Json, ctx: Context) -> Result:
        response = await send("tools/call", {"name": definition["name"], "arguments": arguments}, ctx)
        if not tool.wraps_output:
            return objects.result_from(response)
        result = objects.wrapped_result_from(response)
        result.value = objects.unwrapped_value(result)
        return result

    tool = objects.tool_from(definition, name, call)
    return tool


def _resource(send: SendRequest, definition: Json, name: str) -> Resource:
    async def read(arguments: Json, ctx: Context) -> Result:
        return objects.contents_from(await send("resources/read", arguments, ctx))

    uri = definition.get("uri") or definition["uriTemplate"]
    tool = objects.reader_from(definition, name, read, {"properties": {"uri": {"type": "string"}}})
    resource = Resource(uri, tool, definition.get("mimeType"), pass_uri=True)
    if resource.template:
        variables = resource.template.in_path + resource.template.in_query
        resource.complete = _completers(send, {"type": "ref/resource", "uri": uri}, variables)
    return resource


def _prompt(send: SendRequest, definition: Json, name: str) -> Prompt:
    async def get(arguments: Json, ctx: Context) -> Result:
        params = {"name": definition["name"], "arguments": arguments}
        return objects.messages_from(await send("prompts/get", params, ctx))

    schema = objects.prompt_schema(definition)
    reference = {"type": "ref/prompt", "name": definition["name"]}
    completers = _completers(send, reference, list(schema["properties"]))
    return Prompt(objects.reader_from(definition, name, get, schema), completers)


def _completers(send: SendRequest, reference: Json, names: list[str]) -> dict[str, Completer]:
    async def complete(name: str, typed: str, others: Json) -> list[str]:
        params = {"ref": reference, "argument": {"name": name, "value": typed}}
        result = await send("completion/complete", params | {"context": {"arguments": others}}, None)
        return objects.completions_from(result)

    return {name: partial(complete, name) for name in names}
