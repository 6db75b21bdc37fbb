"""Implement MCP's methods. Each only translates a request for the runtime, which makes every check."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import Any

from ferrule.core.data import Json, is_large
from ferrule.core.errors import NotFound, ToolError, UnknownTool
from ferrule.core.result import Result
from ferrule.core.skill import Entry
from ferrule.core.tool import Tool
from ferrule.mcp.protocol.messages import (
    INVALID_PARAMS,
    LEGACY,
    LEGACY_RESOURCE_NOT_FOUND,
    LIST_KINDS,
    LOG_LEVELS,
    MODERN,
    SUBSCRIPTION_KEY,
    ProtocolError,
    client_name,
    notification,
)
from ferrule.mcp.protocol.objects import prompt_object, resource_object
from ferrule.mcp.server.request import Method, Request
from ferrule.mcp.server.schemas import listed_tool
from ferrule.mcp.server.structured import with_data_as_text
from ferrule.mcp.server.subscriptions import Subscription
from ferrule.runtime.bounds import for_model
from ferrule.runtime.call import Call
from ferrule.runtime.upstreams import app_only_tools, name_for_page, wait_for_upstreams, with_page_addresses

PAGE_SIZE = 1000
MAX_COMPLETIONS = 100


async def discover(request: Request) -> Json:
    return cacheable(request, {"supportedVersions": [MODERN], **request.server.description()})


async def initialize(request: Request) -> Json:
    connection = request.connection
    wanted_version = request.param("protocolVersion", str)
    capabilities = request.param("capabilities", dict, {})
    if request.is_large and is_large(capabilities):  # They are kept for as long as the session.
        raise ProtocolError(INVALID_PARAMS, "The capabilities are too large.")
    connection.capabilities = capabilities
    connection.client_name = client_name(request.params.get("clientInfo"))
    connection.version = wanted_version if wanted_version in LEGACY else LEGACY[0]

    # The connection is set up before this wait, since a client may send its next request at once.
    catalog = request.session.runtime.catalog
    await wait_for_upstreams(catalog, "server/discover", {}, request.session.caller, connection.capabilities)

    def notify(method: str, params: Json) -> None:
        connection.send(notification(method, params))

    if connection.subscription is None:
        connection.subscription = Subscription(request.session, notify, LIST_KINDS)
    server = request.server
    return {"protocolVersion": connection.version, "serverInfo": server.info, **server.description()}


async def ping(request: Request) -> Json:
    return {}


async def set_log_level(request: Request) -> Json:
    request.connection.log_level = checked_log_level(request.params.get("level"))
    return {}


async def list_tools(request: Request) -> Json:
    session = request.session
    catalog = session.runtime.catalog
    tools = session.runtime.tools(session.caller)
    # Some hosts' models cannot follow a link to the rest of a long result.
    read_result = catalog.paging.tools["read_result"]
    is_listed = any(tool.name == read_result.name for tool in tools)
    if tools and not is_listed and catalog.offers(read_result, session.caller):
        tools = [*tools, read_result]
    tools += app_only_tools(catalog, session.caller, request.capabilities)
    return page(request, "tools", with_page_addresses(catalog, tools), listed_tool)


def call_tool(request: Request) -> Awaitable[Json]:
    call, error = route_call(request)
    return finish_call(request, call, error)


def route_call(request: Request) -> tuple[Call, ToolError | None]:
    """Return the call that a `tools/call` request makes, and the reason if it cannot be made."""
    session = request.session
    arguments = request.params.get("arguments")
    if arguments is None:
        arguments = {}
    name = name_for_page(session.runtime.catalog, request.param("name", str), request.capabilities)
    return session.runtime.dispatcher.route(
        name, arguments, session.conversation, request, large=request.is_large
    )


async def finish_call(request: Request, call: Call, error: ToolError | None) -> Json:
    """Make a call that `route_call` returned, and return its MCP result."""
    started = monotonic()
    result = await request.session.submit(call, error)
    if request.server.counts and not error:
        request.server.counts.add_call(call.name, result, monotonic() - started)
    if isinstance(error, UnknownTool):
        raise error  # MCP makes this a protocol error. Any other error is a result, which the model reads.
    if call.tool.imported:
        result = await with_imported_data(request, call.tool, result)
    return request.tool_result(call.tool, result)


async def with_imported_data(request: Request, tool: Tool, result: Result) -> Result:
    """Add an imported tool's structured content to its text, if the model would otherwise miss it."""
    if request.wants_data(tool):
        return result
    result_with_data = with_data_as_text(tool, result)
    if result_with_data is None:
        return result
    stored_results = request.session.conversation.records("result")
    return await for_model(result_with_data, stored_results, has_output_schema=True, as_link=True)


async def list_resources(request: Request) -> Json:
    resources = request.session.runtime.catalog.list_resources(request.session.caller)
    plain_resources = [resource for resource in resources if not resource.template]
    return page(request, "resources", plain_resources, resource_object)


async def list_resource_templates(request: Request) -> Json:
    resources = request.session.runtime.catalog.list_resources(request.session.caller)
    templates = [resource for resource in resources if resource.template]
    return page(request, "resourceTemplates", templates, resource_object)


async def read_resource(request: Request) -> Json:
    uri = request.param("uri", str)
    try:
        return cacheable(request, {"contents": await request.session.read(uri, request)})
    except NotFound as error:
        code = INVALID_PARAMS if request.modern else LEGACY_RESOURCE_NOT_FOUND
        raise ProtocolError(code, str(error), {"uri": uri}) from None


async def subscribe(request: Request) -> Json:
    if request.connection.subscription:
        await request.connection.subscription.watch([request.param("uri", str)])
    return {}


async def unsubscribe(request: Request) -> Json:
    if request.connection.subscription:
        request.connection.subscription.unwatch(request.param("uri", str))
    return {}


async def listen(request: Request) -> Json:
    """Stream changes to a modern client, until it cancels the request or the server stops."""
    wanted = request.param("notifications", dict, {})
    kinds = [kind for kind in LIST_KINDS if wanted.get(f"{kind}ListChanged") is True]
    uris = wanted.get("resourceSubscriptions") or []
    meta = {"_meta": {SUBSCRIPTION_KEY: request.id}}

    def notify(method: str, params: Json) -> None:
        request.notify(method, params | meta)

    subscription = Subscription(request.session, notify, kinds)
    request.connection.listen_count += 1
    try:
        await subscription.watch(uris if isinstance(uris, list) else [uris])
        agreed: Json = {f"{kind}ListChanged": True for kind in kinds}
        if uris:
            agreed["resourceSubscriptions"] = sorted(subscription.uris)
        notify("notifications/subscriptions/acknowledged", {"notifications": agreed})
        await asyncio.shield(request.server.stopping)
    finally:
        request.connection.listen_count -= 1
        subscription.close()
    return dict(meta)


async def list_prompts(request: Request) -> Json:
    prompts = request.session.runtime.catalog.list_prompts(request.session.caller)
    return page(request, "prompts", prompts, prompt_object)


async def get_prompt(request: Request) -> Json:
    name = request.param("name", str)
    arguments = request.param("arguments", dict, {})
    return {"messages": await request.session.prompt(name, arguments, request)}


async def complete(request: Request) -> Json:
    session = request.session
    reference = request.param("ref", dict)
    argument = request.param("argument", dict)
    entry: Entry[Any]
    if reference.get("type") == "ref/prompt":
        entry = session.runtime.catalog.prompt(str(reference.get("name")), session.caller)
    else:
        entry = session.runtime.catalog.addresses.named(str(reference.get("uri")))
    other_arguments = request.param("context", dict, {}).get("arguments") or {}
    typed_text = str(argument.get("value", ""))
    values = await session.complete(entry, str(argument.get("name")), typed_text, other_arguments)
    has_more = len(values) > MAX_COMPLETIONS
    return {"completion": {"values": values[:MAX_COMPLETIONS], "total": len(values), "hasMore": has_more}}


def checked_log_level(level: Any) -> str:
    if level not in LOG_LEVELS:
        raise ProtocolError(INVALID_PARAMS, f"The log level must be one of {', '.join(LOG_LEVELS)}.")
    return str(level)


def cacheable(request: Request, result: Json) -> Json:
    """Add the modern era's cache hints. Nothing may be cached, since it can change at any time."""
    if request.modern:
        return result | {"ttlMs": 0, "cacheScope": "private"}
    return result


def page(request: Request, key: str, items: Sequence[Any], to_object: Callable[[Any], Json]) -> Json:
    """Return the page of a list that the request's cursor asks for."""
    cursor = request.param("cursor", str, "0") or "0"
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) < 10):
        raise ProtocolError(INVALID_PARAMS, "The cursor is not one that this server gave.")
    start = int(cursor)
    end = start + PAGE_SIZE
    result: Json = {key: [to_object(item) for item in items[start:end]]}
    if end < len(items):
        result["nextCursor"] = str(end)
    return cacheable(request, result)


_COMMON_METHODS: dict[str, Method] = {
    "tools/list": list_tools,
    "tools/call": call_tool,
    "resources/list": list_resources,
    "resources/templates/list": list_resource_templates,
    "resources/read": read_resource,
    "prompts/list": list_prompts,
    "prompts/get": get_prompt,
    "completion/complete": complete,
}
MODERN_METHODS: dict[str, Method] = {
    **_COMMON_METHODS,
    "server/discover": discover,
    "subscriptions/listen": listen,
}
LEGACY_METHODS: dict[str, Method] = {
    **_COMMON_METHODS,
    "initialize": initialize,
    "ping": ping,
    "logging/setLevel": set_log_level,
    "resources/subscribe": subscribe,
    "resources/unsubscribe": unsubscribe,
}
