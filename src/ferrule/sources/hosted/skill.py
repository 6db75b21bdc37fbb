"""This module defines the skill whose items come from a server in this process."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import Context as ContextVariables
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from ferrule.core.context import Context
from ferrule.core.data import Json
from ferrule.core.errors import Invalid, NotFound, SetupError, ToolError
from ferrule.core.resource import Resource
from ferrule.core.skill import Item, Skill
from ferrule.core.tool import Tool
from ferrule.core.transform import with_options
from ferrule.core.verdict import Caller
from ferrule.mcp.client.results import MAX_PAGES, final_result
from ferrule.mcp.protocol import messages
from ferrule.mcp.protocol.messages import INVALID_PARAMS, LEGACY_RESOURCE_NOT_FOUND, ProtocolError
from ferrule.mcp.server.request import Method, Request
from ferrule.sources.hosted import libraries
from ferrule.sources.hosted.items import build_item
from ferrule.sources.hosted.origin import (
    CURRENT_ORIGIN,
    Origin,
    origin_of_call,
    origin_of_listing,
    origin_of_request,
)
from ferrule.sources.hosted.routes import CustomRoutes
from ferrule.sources.hosted.shown import ShownTools
from ferrule.sources.hosted.transport import InProcessTransport, Listener
from ferrule.sources.servers import objects

T = TypeVar("T")

LISTS = {
    "tools/list": "tools",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
    "prompts/list": "prompts",
}
_OWNER = Origin(("", "owner"), "stdio")
"""This is the user who started the server, who is shown everything."""
_SUBSCRIBER = Origin(
    ("", ""), "stdio", {messages.VERSION_KEY: messages.MODERN, messages.CAPABILITIES_KEY: {}}
)


class HostedSkill(Skill):
    """A HostedSkill has everything that its server offers anyone. The server decides who is shown what."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self._low_level = libraries.low_level_server(server)
        info = self._low_level.server_info.model_dump(mode="json", by_alias=True, exclude_none=True)
        super().__init__(
            info["name"],
            self._low_level.instructions or "",
            concurrency_safe=True,
            version=info.get("version"),
            icons=info.get("icons", ()),
        )
        self.source = os.path.abspath(sys.argv[0])  # This is the program, or the file that is being loaded.
        self.auth = getattr(server, "auth", None)
        if libraries.has_sdk_auth(server):
            self.stdio_only = "it has auth settings of its own, which Ferrule cannot apply"
        self.request_middleware = self._request_middleware
        self.tool_lister = self
        self._routes = CustomRoutes(server)
        self.find_page = self._routes.find_page
        self.lifespans.append(self._lifespan)
        self.on_conversation_end.append(self._disconnect)
        self._transport: InProcessTransport | None = None
        self._tasks: set[asyncio.Task[Any]] = set()
        self._definitions: dict[str, dict[str, Json]] = {kind: {} for kind in LISTS.values()}
        """These are the definitions that the server lists for its owner, by kind."""
        self._client_definitions: dict[str, dict[str, Json]] = {kind: {} for kind in LISTS.values()}
        """These were listed only for some client, such as a tool that one conversation has enabled."""
        self._listed_for_request: ContextVar[Mapping[str, Iterable[str]]] = ContextVar("shown")
        """This holds the names that the server has listed for the current request, by kind."""
        self._shown_tools = ShownTools()

    @property
    def transport(self) -> InProcessTransport:
        if self._transport is None:
            raise ToolError(f"The server {self.name!r} is not running.")
        return self._transport

    @asynccontextmanager
    async def _lifespan(self) -> AsyncIterator[None]:
        if self._transport:
            raise SetupError("it is already open in another runtime.")
        async with libraries.lifespan(self._server) as state:
            transport = InProcessTransport(self._low_level, state, self._on_notification)
            self._transport = transport
            try:
                await self._refresh()
                changes = {f"{kind}ListChanged": True for kind in messages.LIST_KINDS}
                self._spawn(self._listen(changes, self._on_notification))
                yield
            finally:
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)
                self._transport = None
                self._shown_tools = ShownTools()
                await transport.close()

    async def _request_middleware(self, request: Request, method: Method) -> Json:
        """Pass each handshake to the server, and let it make each list for the client that asks."""
        if self._transport is None:  # It has been removed from its runtime.
            return await method(request)
        if request.method == "initialize":
            await self.transport.initialize(origin_of_request(request), request.params)
            return await method(request)
        origin = origin_of_request(request)
        CURRENT_ORIGIN.set(origin)
        if request.method in LISTS:
            is_alone = len(request.session.runtime.catalog.skills) == 1
            await self._list_for_request(origin, [request.method], may_fail=is_alone)
        elif _names_unknown_item(request):
            # The item may exist only for this client, and a suggestion must not name hidden ones.
            await self._list_for_request(origin, LISTS, may_fail=False)
        return await method(request)

    async def _list_for_request(self, origin: Origin, methods: Iterable[str], may_fail: bool) -> None:
        """Record what the server lists for one client. Unless `may_fail`, a list that fails is empty."""
        shown = {}
        for method in methods:
            try:
                shown[LISTS[method]] = await self._list(origin, method)
            except ProtocolError:
                if may_fail:
                    raise
                shown[LISTS[method]] = {}
        self._listed_for_request.set(shown)
        added = [self._add_client_definitions(kind, definitions) for kind, definitions in shown.items()]
        if any(added):
            self._publish([])

    def _add_client_definitions(self, kind: str, definitions: dict[str, Json]) -> bool:
        """Add the definitions that are new, and return whether there were any.

        A known one is kept as it was listed for the owner, since that form suits clients of both eras.
        """
        known = self._definitions[kind].keys() | self._client_definitions[kind].keys()
        new = {key: definition for key, definition in definitions.items() if key not in known}
        self._client_definitions[kind] |= new
        return bool(new)

    async def refresh_tools(self, caller: Caller) -> None:
        if self._transport and not self._request_decides(caller):
            # A request sets the server's context variables, which must not stay in the caller's task.
            await asyncio.wait([self._spawn(self._refresh_tools(caller))])

    def may_show_more(self, caller: Caller) -> bool:
        if caller == Caller() or self._shown_tools.knows(caller) or self._request_decides(caller):
            return False
        return any(name not in self._shown_tools.public for name in self._definitions["tools"])

    async def _refresh_tools(self, caller: Caller) -> None:
        """Record a caller's list. A tool that one of its conversations has enabled stays shown."""
        listed = await self._tools_for(origin_of_listing(caller))
        self._shown_tools.record(caller, shown=listed, hidden=self._definitions["tools"].keys() - listed)
        if self._add_client_definitions("tools", listed):
            self._publish([])

    async def _tools_for(self, origin: Origin) -> dict[str, Json]:
        try:
            return await self._list(origin, "tools/list")
        except ProtocolError:  # This is how a server's middleware turns a caller away.
            return {}

    def _request_decides(self, caller: Caller) -> bool:
        """Return whether this is the caller's own MCP request, and what it is shown is already settled."""
        origin = CURRENT_ORIGIN.get()
        if origin is None or origin.conversation[0] != caller.id:
            return False
        return origin.transport == "stdio" or "tools" in self._listed_for_request.get({})

    def _is_shown_to(self, name: str, caller: Caller) -> bool:
        return self._request_decides(caller) or self._shown_tools.includes(name, caller)

    async def _is_shown_now(self, name: str, ctx: Context) -> bool:
        return name in await self._spawn(self._tools_for(origin_of_call(ctx)))

    async def _refresh(self, client: Origin | None = None, caller: Caller | None = None) -> None:
        """List everything again, with what a client has been given for itself."""
        problems = []
        for method, kind in LISTS.items():
            try:
                self._definitions[kind] = await self._list(_OWNER, method)
                if client:
                    listed = await self._list(client, method)
                    self._add_client_definitions(kind, listed)
                    # What an MCP client is shown may depend on its headers, so it is not kept for its caller.
                    if kind == "tools" and caller and client.transport is None:
                        self._shown_tools.record(caller, shown=listed)
            except ProtocolError as error:
                problems.append(f"{method} is left for each client to ask, since it failed here: {error}")
        self._shown_tools.public = set(await self._tools_for(origin_of_listing(Caller())))
        self._publish(problems)

    async def _list(self, origin: Origin, method: str) -> dict[str, Json]:
        definitions: dict[str, Json] = {}
        if self._low_level.get_request_handler(method) is None:
            return definitions
        params: Json = {}
        for _ in range(MAX_PAGES):
            page = await self.transport.request(origin, None, method, params)
            for definition in page[LISTS[method]]:
                definitions[_key_of(definition)] = definition
            if not page.get("nextCursor"):
                break
            params = {"cursor": page["nextCursor"]}
        return definitions

    def _publish(self, problems: list[str]) -> None:
        problems += self._routes.warnings()
        items: list[Item] = []
        for kind in LISTS.values():
            definitions = self._client_definitions[kind] | self._definitions[kind]
            items += objects.import_items(
                list(definitions.values()), kind, "", partial(self._item, kind), problems
            )
        objects.replace_items(self, items, problems)
        self.problems = problems

    def _item(self, kind: str, definition: Json, name: str) -> Item:
        key = _key_of(definition)

        def is_shown() -> bool:
            shown = self._listed_for_request.get({})
            return kind not in shown or key in shown[kind]

        item = with_options(build_item(self._send, kind, definition, name), enabled=is_shown)
        if isinstance(item, Tool):
            item.shown_to = partial(self._is_shown_to, key)
            item.shown_now = partial(self._is_shown_now, key)
        if isinstance(item, Resource):
            item.follow = self._follow
        return item

    async def _send(self, method: str, params: Json, ctx: Context | None) -> Json:
        if method == "completion/complete" and self._low_level.get_request_handler(method) is None:
            return {"completion": {"values": []}}
        origin = origin_of_call(ctx) if ctx else CURRENT_ORIGIN.get()
        if origin is None:
            origin = Origin(("", ""))
        listener = partial(self._on_notification, client=origin, ctx=ctx)
        request = partial(self.transport.request, origin, ctx, listener=listener)
        try:
            return await final_result(request, method, params, ctx)
        except ProtocolError as error:
            if method == "resources/read" and error.code in (INVALID_PARAMS, LEGACY_RESOURCE_NOT_FOUND):
                raise NotFound(str(error)) from None
            kind = Invalid if error.code == INVALID_PARAMS else ToolError
            raise kind(str(error)) from None

    async def _on_notification(
        self, method: str, params: Mapping[str, Any], client: Origin | None = None, ctx: Context | None = None
    ) -> None:
        if method == "notifications/resources/updated":
            self.updated(params["uri"])
        elif method.endswith("/list_changed"):
            # The handler waits, so that the call after its own finds the change.
            await asyncio.wait([self._spawn(self._refresh(client, ctx.caller if ctx else None))])

    def _follow(self, uri: str, on_update: Callable[[], None], caller: Caller) -> Callable[[], Any]:
        async def listener(method: str, params: Mapping[str, Any]) -> None:
            if method == "notifications/resources/updated":
                on_update()

        return self._spawn(self._listen({"resourceSubscriptions": [uri]}, listener)).cancel

    async def _listen(self, wanted: Json, listener: Listener) -> None:
        if self._low_level.get_request_handler("subscriptions/listen"):
            with suppress(ProtocolError):
                params = {"notifications": wanted}
                await self.transport.request(_SUBSCRIBER, None, "subscriptions/listen", params, listener)

    def _disconnect(self, caller: Caller, conversation: str) -> None:
        if self._transport:
            self._spawn(self._transport.disconnect((caller.id, conversation)))

    def _spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run a task until the skill closes, without the context variables of the current request."""
        task = asyncio.create_task(work, context=ContextVariables())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _names_unknown_item(request: Request) -> bool:
    catalog = request.session.runtime.catalog
    if request.method == "tools/call":
        return str(request.params.get("name")) not in catalog.tools
    if request.method == "prompts/get":
        return str(request.params.get("name")) not in catalog.prompts
    return False


def _key_of(definition: Json) -> str:
    return str(definition.get("uri") or definition.get("uriTemplate") or definition["name"])
