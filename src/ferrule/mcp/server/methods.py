"""The protocol's methods. Each only translates: the checks are the runtime's."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from ferrule.core.data import Json
from ferrule.core.errors import NotFound, ToolError
from ferrule.mcp.protocol.messages import (
    INVALID_PARAMS,
    LEGACY,
    LEGACY_RESOURCE_NOT_FOUND,
    MODERN,
    ProtocolError,
    notification,
)
from ferrule.mcp.protocol.objects import prompt_object, resource_object, tool_object
from ferrule.mcp.server import subscriptions
from ferrule.mcp.server.request import LOG_LEVELS, Request
from ferrule.runtime.handler import failure
from ferrule.runtime.pipeline import for_model

Method = Callable[[Request], Coroutine[Any, Any, Json]]
PAGE_SIZE = 1000
MAX_COMPLETIONS = 100


async def discover(request: Request) -> Json:
    return cacheable(request, {"supportedVersions": [MODERN], **request.server.description()})


async def initialize(request: Request) -> Json:
    peer, wanted = request.peer, request.param("protocolVersion", str)
    peer.capabilities = request.param("capabilities", dict, {})
    peer.version = wanted if wanted in LEGACY else LEGACY[0]
    peer.subscription = peer.subscription or subscriptions.Subscription(
        request.session,
        lambda method, params: peer.send(notification(method, params)),
        subscriptions.KINDS,
    )
    return {
        "protocolVersion": peer.version,
        "serverInfo": request.server.info,
        **request.server.description(),
    }


async def ping(request: Request) -> Json:
    return {}


async def set_log_level(request: Request) -> Json:
    request.peer.log_level = checked_log_level(request.params.get("level"))
    return {}


async def list_tools(request: Request) -> Json:
    return page(request, "tools", request.session.runtime.tools(request.session.caller), tool_object)


async def call_tool(request: Request) -> Json:
    name, arguments = request.param("name", str), request.params.get("arguments")
    try:
        call = request.session.begin(name, {} if arguments is None else arguments, request)
    except NotFound:
        raise  # An unknown tool is an error of the request. The rest is for the model to read.
    except ToolError as error:
        return request.tool_result(failure(error))
    if call.tool.task and (queue := call.session.runtime.tasks):
        from ferrule.ext.tasks import tasks

        if tasks.is_wanted(queue, request, call):
            return await tasks.start(queue, request, call)
    return request.tool_result(await for_model(call))


async def list_resources(request: Request) -> Json:
    resources = [each for each in _offered(request, "resources") if not each.template]
    return page(request, "resources", resources, resource_object)


async def list_templates(request: Request) -> Json:
    templates = [each for each in _offered(request, "resources") if each.template]
    return page(request, "resourceTemplates", templates, resource_object)


async def read_resource(request: Request) -> Json:
    uri = request.param("uri", str)
    try:
        return cacheable(request, {"contents": await request.session.read(uri, request)})
    except NotFound as error:
        code = INVALID_PARAMS if request.modern else LEGACY_RESOURCE_NOT_FOUND
        raise ProtocolError(code, str(error), {"uri": uri}) from None


async def list_prompts(request: Request) -> Json:
    return page(request, "prompts", _offered(request, "prompts"), prompt_object)


async def get_prompt(request: Request) -> Json:
    name, arguments = request.param("name", str), request.param("arguments", dict, {})
    return {"messages": await request.session.prompt(name, arguments, request)}


async def complete(request: Request) -> Json:
    session, catalog = request.session, request.session.runtime.catalog
    reference, argument = request.param("ref", dict), request.param("argument", dict)
    if reference.get("type") == "ref/prompt":
        entry: Any = catalog.prompt(str(reference.get("name")), session.caller)
    else:
        entry = catalog.addresses.named(str(reference.get("uri")))
    others = request.param("context", dict, {}).get("arguments") or {}
    values = await session.complete(entry, str(argument.get("name")), str(argument.get("value", "")), others)
    more = len(values) > MAX_COMPLETIONS
    return {"completion": {"values": values[:MAX_COMPLETIONS], "total": len(values), "hasMore": more}}


def checked_log_level(level: Any) -> str:
    if level not in LOG_LEVELS:
        raise ProtocolError(INVALID_PARAMS, f"A log level is one of {', '.join(LOG_LEVELS)}.")
    return str(level)


def cacheable(request: Request, result: Json) -> Json:
    # What is offered depends on the caller, and can change at any time.
    return result | {"ttlMs": 0, "cacheScope": "private"} if request.modern else result


def page(request: Request, key: str, items: Sequence[Any], to_object: Callable[[Any], Json]) -> Json:
    cursor = request.param("cursor", str, "0") or "0"
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) < 10):
        raise ProtocolError(INVALID_PARAMS, "The cursor is not one that this server gave.")
    end = int(cursor) + PAGE_SIZE
    result: Json = {key: [*map(to_object, items[int(cursor) : end])]}
    return cacheable(request, result | {"nextCursor": str(end)} if end < len(items) else result)


def _offered(request: Request, kind: str) -> list[Any]:
    return request.session.runtime.catalog.offered(kind, request.session.caller)


_SHARED: dict[str, Method] = {
    "tools/list": list_tools,
    "tools/call": call_tool,
    "resources/list": list_resources,
    "resources/templates/list": list_templates,
    "resources/read": read_resource,
    "prompts/list": list_prompts,
    "prompts/get": get_prompt,
    "completion/complete": complete,
}
MODERN_METHODS: dict[str, Method] = {
    **_SHARED,
    "server/discover": discover,
    "subscriptions/listen": subscriptions.listen,
}
LEGACY_METHODS: dict[str, Method] = {
    **_SHARED,
    "initialize": initialize,
    "ping": ping,
    "logging/setLevel": set_log_level,
    "resources/subscribe": subscriptions.subscribe,
    "resources/unsubscribe": subscriptions.unsubscribe,
}
