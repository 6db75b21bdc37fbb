"""A skill that is filled from a server in this process."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import Context as Variables
from contextvars import ContextVar
from functools import partial
from typing import Any

from ferrule.core.context import Context
from ferrule.core.data import Json
from ferrule.core.errors import Invalid, NotFound, SetupError, ToolError
from ferrule.core.resource import Resource
from ferrule.core.skill import Item, Skill
from ferrule.core.transform import with_options
from ferrule.core.verdict import Caller
from ferrule.mcp.client.results import MAX_PAGES, final_result
from ferrule.mcp.protocol import messages
from ferrule.mcp.protocol.messages import INVALID_PARAMS, LEGACY_RESOURCE_NOT_FOUND, ProtocolError
from ferrule.mcp.server.request import Method, Request
from ferrule.sources.hosted import libraries
from ferrule.sources.hosted.host import Host, Listener
from ferrule.sources.hosted.items import build_item
from ferrule.sources.hosted.origin import CURRENT_ORIGIN, Origin, origin_of_call, origin_of_request
from ferrule.sources.servers import objects

LISTS = {
    "tools/list": "tools",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
    "prompts/list": "prompts",
}
_OWNER = Origin(("", "owner"), "stdio")
"""The user who started the server, and who is shown everything."""
_LISTENER = Origin(("", ""), "stdio", {messages.VERSION_KEY: messages.MODERN, messages.CAPABILITIES_KEY: {}})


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
        self.source = os.path.abspath(sys.argv[0])  # The program, or the file that is being loaded.
        self.auth = getattr(server, "auth", None)
        if libraries.has_sdk_auth(server):
            self.stdio_only = "it has auth settings of its own, which Ferrule cannot apply"
        self.request_middleware = self._around_request
        self.lifespans.append(self._lifespan)
        self.on_conversation_end.append(self._disconnect)
        self._host: Host | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._definitions: dict[str, dict[str, Json]] = {kind: {} for kind in LISTS.values()}
        """What the server lists for its owner, by kind."""
        self._for_clients: dict[str, dict[str, Json]] = {kind: {} for kind in LISTS.values()}
        """What else it has listed for some client, such as a tool that one conversation has enabled."""
        self._shown: ContextVar[Mapping[str, Iterable[str]]] = ContextVar("shown")
        """What the server has listed for the current request, by kind."""

    @property
    def host(self) -> Host:
        if self._host is None:
            raise ToolError(f"The server {self.name!r} is not running.")
        return self._host

    @asynccontextmanager
    async def _lifespan(self) -> AsyncIterator[None]:
        if self._host:
            raise SetupError("it is already open in another runtime.")
        async with libraries.lifespan(self._server) as state:
            host = self._host = Host(self._low_level, state, self._notice)
            try:
                await self._refresh()
                changes = {f"{kind}ListChanged": True for kind in messages.LIST_KINDS}
                self._spawn(self._listen(changes, self._notice))
                yield
            finally:
                for task in self._tasks:
                    task.cancel()
                await asyncio.gather(*self._tasks, return_exceptions=True)
                self._host = None
                await host.close()

    async def _around_request(self, request: Request, method: Method) -> Json:
        """Let the server greet each client, and make each list for the client that asks."""
        if self._host is None:  # It has been removed from its runtime.
            return await method(request)
        if request.method == "initialize":
            await self.host.initialize(origin_of_request(request), request.params)
            return await method(request)
        origin = origin_of_request(request)
        CURRENT_ORIGIN.set(origin)
        if request.method in LISTS:
            is_alone = len(request.session.runtime.catalog.skills) == 1
            await self._show(origin, [request.method], may_fail=is_alone)
        elif _names_nothing_known(request):
            # It may be offered to this client alone. Nor may a search or a suggestion give away the rest.
            await self._show(origin, LISTS, may_fail=False)
        return await method(request)

    async def _show(self, origin: Origin, methods: Iterable[str], may_fail: bool) -> None:
        shown = {}
        for method in methods:
            try:
                shown[LISTS[method]] = await self._list(origin, method)
            except ProtocolError:
                if may_fail:
                    raise
                shown[LISTS[method]] = {}
        self._shown.set(shown)
        is_news = [self._note_for_client(kind, definitions) for kind, definitions in shown.items()]
        if any(is_news):
            self._publish([])

    def _note_for_client(self, kind: str, definitions: dict[str, Json]) -> bool:
        """Return whether any is new. A known one keeps its definition, which suits clients of both eras."""
        known = self._definitions[kind].keys() | self._for_clients[kind].keys()
        new = {key: definition for key, definition in definitions.items() if key not in known}
        self._for_clients[kind] |= new
        return bool(new)

    async def _refresh(self, client: Origin | None = None) -> None:
        """List everything again, with what a client has been given for itself."""
        problems = []
        for method, kind in LISTS.items():
            try:
                self._definitions[kind] = await self._list(_OWNER, method)
                if client:
                    self._note_for_client(kind, await self._list(client, method))
            except ProtocolError as error:
                problems.append(f"{method} is left for each client to ask, since it failed here: {error}")
        self._publish(problems)

    async def _list(self, origin: Origin, method: str) -> dict[str, Json]:
        definitions: dict[str, Json] = {}
        if self._low_level.get_request_handler(method) is None:
            return definitions
        params: Json = {}
        for _ in range(MAX_PAGES):
            page = await self.host.request(origin, None, method, params)
            for definition in page[LISTS[method]]:
                definitions[_key_of(definition)] = definition
            if not page.get("nextCursor"):
                break
            params = {"cursor": page["nextCursor"]}
        return definitions

    def _publish(self, problems: list[str]) -> None:
        if routes := libraries.custom_routes(self._server):
            problems.append(f"Its own HTTP routes are not served: {', '.join(routes)}.")
        items: list[Item] = []
        for kind in LISTS.values():
            definitions = self._for_clients[kind] | self._definitions[kind]
            items += objects.imported(
                list(definitions.values()), kind, "", partial(self._item, kind), problems
            )
        objects.fill(self, items, problems)
        self.problems = problems

    def _item(self, kind: str, definition: Json, name: str) -> Item:
        key = _key_of(definition)

        def is_shown() -> bool:
            shown = self._shown.get({})
            return kind not in shown or key in shown[kind]

        item = with_options(build_item(self._ask, kind, definition, name), enabled=is_shown)
        if isinstance(item, Resource):
            item.follow = self._follow
        return item

    async def _ask(self, method: str, params: Json, ctx: Context | None) -> Json:
        if method == "completion/complete" and self._low_level.get_request_handler(method) is None:
            return {"completion": {"values": []}}
        origin = origin_of_call(ctx) if ctx else CURRENT_ORIGIN.get() or Origin(("", ""))
        request = partial(self.host.request, origin, ctx, listener=partial(self._notice, client=origin))
        try:
            return await final_result(request, method, params, ctx)
        except ProtocolError as error:
            if method == "resources/read" and error.code in (INVALID_PARAMS, LEGACY_RESOURCE_NOT_FOUND):
                raise NotFound(str(error)) from None
            kind = Invalid if error.code == INVALID_PARAMS else ToolError
            raise kind(str(error)) from None

    async def _notice(self, method: str, params: Mapping[str, Any], client: Origin | None = None) -> None:
        if method == "notifications/resources/updated":
            self.updated(params["uri"])
        elif method.endswith("/list_changed"):
            # The handler waits, so that the call after its own finds the change.
            await asyncio.wait([self._spawn(self._refresh(client))])

    def _follow(self, uri: str, on_update: Callable[[], None]) -> Callable[[], Any]:
        async def listener(method: str, params: Mapping[str, Any]) -> None:
            if method == "notifications/resources/updated":
                on_update()

        return self._spawn(self._listen({"resourceSubscriptions": [uri]}, listener)).cancel

    async def _listen(self, wanted: Json, listener: Listener) -> None:
        if self._low_level.get_request_handler("subscriptions/listen"):
            with suppress(ProtocolError):
                params = {"notifications": wanted}
                await self.host.request(_LISTENER, None, "subscriptions/listen", params, listener)

    def _disconnect(self, caller: Caller, conversation: str) -> None:
        if self._host:
            self._spawn(self._host.disconnect((caller.id, conversation)))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run something while the skill is open, apart from the request that led to it."""
        task = asyncio.create_task(work, context=Variables())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _names_nothing_known(request: Request) -> bool:
    catalog = request.session.runtime.catalog
    if request.method == "tools/call":
        return str(request.params.get("name")) not in catalog.tools
    if request.method == "prompts/get":
        return str(request.params.get("name")) not in catalog.prompts
    return False


def _key_of(definition: Json) -> str:
    return str(definition.get("uri") or definition.get("uriTemplate") or definition["name"])
