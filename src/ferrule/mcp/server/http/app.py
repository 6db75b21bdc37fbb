"""The Streamable HTTP transport as an ASGI app: both eras on one endpoint."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path

from ferrule.core.data import digest
from ferrule.core.errors import Refused, SetupError, ToolError
from ferrule.core.tool import Tool
from ferrule.core.upstream import LOGIN_PATH
from ferrule.core.verdict import Caller
from ferrule.mcp.protocol import headers
from ferrule.mcp.protocol.messages import (
    CONVERSATION_KEY,
    INVALID_PARAMS,
    LEGACY,
    VERSION_KEY,
    Message,
    ProtocolError,
    client_name,
    decode,
)
from ferrule.mcp.server.connection import Connection
from ferrule.mcp.server.http.auth import Rejected
from ferrule.mcp.server.http.exchange import Exchange, HttpError, Receive, Scope, Transmit
from ferrule.mcp.server.http.gate import Gate, is_network_address
from ferrule.mcp.server.http.legacy_sessions import (
    LegacySession,
    LegacySessions,
    TaintRecord,
)
from ferrule.mcp.server.http.login import Login, bearer_token, check_late_skill
from ferrule.mcp.server.http.routes import OperatorRoutes
from ferrule.mcp.server.http.shares import RequestShares
from ferrule.mcp.server.http.siblings import Siblings
from ferrule.mcp.server.metrics import Counts
from ferrule.mcp.server.server import OpenServer, Page, Server
from ferrule.runtime.catalog import placeholder_route
from ferrule.runtime.errors import HIDES_EXCEPTIONS
from ferrule.runtime.runtime import BaseRuntime
from ferrule.runtime.session import Session
from ferrule.runtime.upstreams import login_page, set_public_url
from ferrule.system.ticker import Ticker

_PREFLIGHT = b"access-control-request-headers"
_ANONYMOUS = Caller()
_NOBODY = Caller("")
_LEGACY_HEADERS = {None, *(version.encode() for version in LEGACY)}


class App:
    """Answers at `/mcp`, and at `/` so that it can be mounted at `/mcp`. `/health` needs no token."""

    def __init__(
        self,
        runtime: BaseRuntime,
        open_server: OpenServer,
        login: Login | None,
        hosts: Iterable[str],
        origins: Iterable[str],
    ) -> None:
        self.runtime = runtime
        runtime.check_added_skills(check_late_skill)
        self._open_server = open_server
        self._exit_stack = AsyncExitStack()
        self.siblings: Siblings | None = None
        """The other workers, if this process is one of several."""
        self.has_login = login is not None
        self._login = login
        self._counts = Counts()
        self._gate = Gate(self.has_login, hosts, origins)
        self._legacy = LegacySessions()
        self._shares = RequestShares()
        self._server: Server | None = None
        self._opening = asyncio.Lock()
        self._has_been_reached = False
        self._told_upstreams: object = None
        self._session = lru_cache(maxsize=1024)(self._new_session)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """For the app that mounts this one: `Starlette(lifespan=mcp.lifespan)`. It closes the skills."""
        await self._open()
        try:
            yield
        finally:
            self.stop_streams()
            self._server = None
            for session in [*self._legacy.all.values()]:
                self._legacy.remove(session)
            await self._exit_stack.aclose()

    def set_login(self, login: Login | None) -> None:
        """Take up a reload, which has already changed the runtime's skills."""
        self._login = login
        if self._server:
            self._server.follow_skills()

    def stop_streams(self) -> None:
        """End the responses that would never end, so that a graceful stop waits only for calls."""
        if self._server:
            self._server.stop()
        for session in self._legacy.all.values():
            session.end_stream()

    async def __call__(self, scope: Scope, receive: Receive, transmit: Transmit) -> None:
        if scope["type"] != "http":
            return await self._live(receive, transmit) if scope["type"] == "lifespan" else None
        server = self._server or await self._open()
        exchange = Exchange(scope, receive, transmit, self._ticker)
        hiding = HIDES_EXCEPTIONS.set(True)
        try:
            await self._route(scope, exchange, server)
        except HttpError as error:
            await exchange.respond(error.status, error.response(), error.headers)
        except ProtocolError as error:
            await exchange.respond(400, error.response())
        finally:
            HIDES_EXCEPTIONS.reset(hiding)
        return None

    async def _live(self, receive: Receive, transmit: Transmit) -> None:
        await receive()
        try:
            async with self.lifespan():
                await transmit({"type": "lifespan.startup.complete"})
                await receive()
        except SetupError as error:
            return await transmit({"type": "lifespan.startup.failed", "message": str(error)})
        return await transmit({"type": "lifespan.shutdown.complete"})

    async def _open(self) -> Server:
        async with self._opening:  # A mounted app gets no lifespan events, so the first request opens it.
            if self._server is None:
                self._ticker = Ticker()
                self._server = await self._exit_stack.enter_async_context(self._open_server())
                self._server.counts = self._counts
                self._routes = OperatorRoutes(self._server, self.siblings, self._admit, self._count)
            return self._server

    async def _route(self, scope: Scope, exchange: Exchange, server: Server) -> None:
        path, method, given = scope["path"], scope["method"], exchange.headers
        if not path.startswith("/.well-known/"):  # Those start at the root, wherever the app is mounted.
            path = path.removeprefix(scope.get("root_path", "")).rstrip("/")
        if asyncio.get_running_loop() is not self._ticker.loop:
            raise HttpError(
                500, "The app has moved to another event loop. Give its `lifespan` to the outer app."
            )
        if path != "/mcp" and (page := server.pages.get(path[1:].partition("/")[0])):
            return await self._serve_page(page, scope, exchange)
        if b"origin" in given and (cors := self._gate.cors(given[b"origin"], given.get(_PREFLIGHT, b""))):
            exchange.always_send(cors)
            if method == "OPTIONS":
                return await exchange.respond(200)
        if method == "GET" and path.removeprefix("/mcp").startswith(LOGIN_PATH):
            query = scope["query_string"].decode("latin-1")
            return await exchange.respond_with_text(*await login_page(self.runtime.catalog, path, query))
        if path not in ("/mcp", ""):
            return await self._side_route(path, exchange)
        caller = await self._admit(exchange)
        if self._login and self._told_upstreams is not self.runtime.catalog.upstreams:
            self._told_upstreams = self.runtime.catalog.upstreams
            set_public_url(
                self.runtime.catalog, self._login.public_url or _loopback_url(scope, self.siblings)
            )
        if self.siblings and (owner := self._owner_of(self.siblings, given, caller)):
            body = await exchange.read_body()
            return await self.siblings.forward(owner, method, exchange, body)
        if method == "POST":
            size = exchange.expected_bytes()
            self._shares.enter(caller.id, size)
            try:
                return await self._post(exchange, server, caller)
            finally:
                self._shares.leave(caller.id, size)
        if method not in ("GET", "DELETE") or b"mcp-session-id" not in given:
            raise HttpError(405, "MCP messages are sent with POST.", [(b"allow", b"POST")])
        legacy = await self._find_legacy(given, caller)
        if method == "GET" and not server.stopping.done():
            await legacy.stream(exchange)
            if not legacy.is_busy:  # The TypeScript client leaves without ending its session.
                await self._hand_over_taint(legacy, caller)
            return None
        if method == "DELETE":
            await self._hand_over_taint(legacy, caller)
            self._legacy.remove(legacy)
            with suppress(ToolError):  # With the database down, what the session left expires instead.
                await self._session(caller, f"session:{legacy.id}").reset()
        return await exchange.respond(200 if method == "DELETE" else 503)

    async def _admit(self, exchange: Exchange) -> Caller:
        """Return the caller of a request that may reach the server. Raises `HttpError`."""
        address, port = exchange.scope.get("server") or ("", None)
        self._gate.check(exchange.headers.get(b"host", b""), exchange.headers.get(b"origin"), address)
        if not self._has_been_reached:
            self._recall_taint(address, port)
        return await self._identify(bearer_token(exchange), exchange) if self._login else _ANONYMOUS

    async def _identify(self, token: str | None, exchange: Exchange) -> Caller:
        assert self._login
        try:
            return await self._login.identify(token, exchange)
        except Rejected as error:
            if token:  # Asking without one is how a client finds out where to log in.
                await self._report_failed_login(error, exchange)
            raise

    async def _report_failed_login(self, error: Rejected, exchange: Exchange) -> None:
        """Show it to the audit, and to any other observer, as a call that was refused."""
        self._counts.failed_logins += 1
        address, _ = exchange.scope.get("client") or ("", None)
        session = self._session(_NOBODY, "")
        route = placeholder_route({"address": address, "reason": str(error)})
        dispatcher = self.runtime.dispatcher
        call = dispatcher.new_call(route, session.conversation, session.client, name="ferrule/login")
        await dispatcher.report(call, Refused(str(error)))

    def _owner_of(self, siblings: Siblings, given: dict[bytes, bytes], caller: Caller) -> Path | None:
        """Return the socket of the worker that must serve a request, unless any may, or it is this one."""
        if b"mcp-session-id" in given:
            return siblings.owner(given[b"mcp-session-id"])
        if self._login and self.runtime.catalog.upstreams:  # The caller's own instances live in one worker.
            return siblings.home_of(caller.id)
        return None

    def _count(self) -> Counts:
        counts = self._counts
        counts.running_requests = self._shares.total()
        counts.legacy_sessions = len(self._legacy.all)
        counts.sources_up = {name: not skill.failure for name, skill in self.runtime.skills.items()}
        return counts

    async def _serve_page(self, page: Page, scope: Scope, exchange: Exchange) -> None:
        """A page has a login of its own, and gets no CORS headers."""
        address, _ = scope.get("server") or ("", None)
        self._gate.check(exchange.headers.get(b"host", b""), None, address)
        await page(scope, exchange, partial(self._identify, exchange=exchange) if self._login else None)

    def _recall_taint(self, address: str, port: int | None) -> None:
        """Clients know a server by its port, which a mounted app learns only from its first request."""
        self._has_been_reached = True
        # A test client's address is a made-up name, and one test must not mark the next.
        if self.siblings:  # The first request may have come from another worker, by another address.
            _, port = self.siblings.address
        if is_network_address(address) or address.startswith("/"):
            self.runtime.store.keep_taint_across_restarts(digest([str(self.runtime.root), port or address]))

    async def _side_route(self, path: str, exchange: Exchange) -> None:
        if path in OperatorRoutes.PATHS:
            await self._routes.serve(path, exchange)
        elif not (self._login and await self._login.serve(exchange)):
            raise HttpError(404, "The MCP endpoint is /mcp.")

    async def _post(self, exchange: Exchange, server: Server, caller: Caller) -> None:
        given = exchange.headers
        _check_media_types(given.get(b"content-type", b""), given.get(b"accept", b"*/*"))
        message = decode(await exchange.read_body())
        params = message.params or {}
        meta = params["_meta"] if isinstance(params.get("_meta"), dict) else {}
        conversation = f"host:{meta[CONVERSATION_KEY]}"[:300] if CONVERSATION_KEY in meta else ""
        try:
            if VERSION_KEY in meta:
                exchange.modern = True
                self._check_headers(given, message)
                connection = Connection(exchange.send)
            elif message.method == "initialize":
                return await self._initialize(exchange, server, caller, message)
            elif given.get(b"mcp-protocol-version") not in _LEGACY_HEADERS:
                if message.id is None and b"mcp-session-id" not in given:
                    return await exchange.respond(202)
                raise ProtocolError(
                    INVALID_PARAMS, f"Send {VERSION_KEY} in `_meta`, or speak one of {LEGACY}."
                )
            else:
                connection = legacy = await self._find_legacy(given, caller)
                conversation = conversation or f"session:{legacy.id}"
        except ProtocolError as error:
            error.id = message.id
            raise
        if not server.receive(message, connection, self._session(caller, conversation), exchange):
            return await exchange.respond(202)
        try:
            return await exchange.deliver()
        finally:
            if not exchange.has_response and message.id in connection.running:  # The client has gone.
                connection.running[message.id].cancel()

    async def _initialize(self, exchange: Exchange, server: Server, caller: Caller, message: Message) -> None:
        legacy = LegacySession(caller, self.siblings.prefix if self.siblings else "")
        session = self._session(caller, f"session:{legacy.id}")
        name = client_name((message.params or {}).get("clientInfo"))
        session.conversation.client_name = name
        with _needing_state():
            handed_over = await TaintRecord(self.runtime, caller, name).taint()
            if taint := (*handed_over, *await TaintRecord(self.runtime, caller).taint()):
                await session.conversation.inherit_taint(taint)
        legacy.has_inherited = bool(handed_over)
        if not server.receive(message, legacy, session, exchange):
            return await exchange.respond(202)
        response = await exchange.wait_for_response()
        if not legacy.version:
            return await exchange.respond(200, response)
        legacy.on_close = session.close
        self._legacy.add(legacy)
        return await exchange.respond(200, response, [(b"mcp-session-id", legacy.id.encode())])

    async def _hand_over_taint(self, legacy: LegacySession, caller: Caller) -> None:
        """Leave the marks of a session that has made a single call to its client's next. See handover.py."""
        if legacy.call_count != 1 or legacy.id not in self._legacy.all:
            return
        conversation = self._session(caller, f"session:{legacy.id}").conversation
        conversation.client_name = legacy.client_name
        await self.runtime.dispatcher.pipeline.approvals.hand_over(conversation)
        record = TaintRecord(self.runtime, caller, legacy.client_name)
        with suppress(ToolError):  # Without its state, the server starts no session either.
            if taint := await conversation.taint():
                await record.add(taint)
            elif legacy.has_inherited:  # A person has chosen to start a new conversation.
                await record.clear()

    async def _find_legacy(self, given: dict[bytes, bytes], caller: Caller) -> LegacySession:
        if b"mcp-session-id" not in given:
            raise HttpError(400, "Send the Mcp-Session-Id header that `initialize` gave.")
        id = given[b"mcp-session-id"].decode("latin-1")
        if legacy := self._legacy.find(id, caller):
            return legacy
        with _needing_state():
            await TaintRecord(self.runtime, caller).add(await self._session(caller, f"session:{id}").taint())
        raise HttpError(404, "The session has ended. Start another with `initialize`.")

    def _check_headers(self, given: dict[bytes, bytes], message: Message) -> None:
        params = message.params or {}
        if message.id is not None:
            headers.check(given, message, params)
        is_call = message.method == "tools/call"
        entry = self.runtime.catalog.tools.get(str(params.get("name"))) if is_call else None
        for name, path in _mirrored(entry.item) if entry else ():
            headers.expect(given, name, headers.value_at(params.get("arguments"), path))

    def _new_session(self, caller: Caller, conversation: str) -> Session:
        # Requests that name no conversation may come from any number of clients, so they never take turns.
        return self.runtime.session(caller=caller, id=conversation, ordered=bool(conversation))


@contextmanager
def _needing_state() -> Iterator[None]:
    try:
        yield
    except ToolError as error:
        raise HttpError(503, str(error)) from None


def _loopback_url(scope: Scope, siblings: Siblings | None) -> str | None:
    """Return where a browser on this machine reaches the app. The Host header is only a caller's word."""
    address, port = siblings.address if siblings else scope.get("server") or ("", None)
    if address == "127.0.0.1":
        return f"http://{address}:{port}{scope.get('root_path', '')}"
    return None


@lru_cache(maxsize=64)
def _check_media_types(content_type: bytes, accept: bytes) -> None:
    if content_type.partition(b";")[0].strip().lower() != b"application/json":
        raise HttpError(415, "The Content-Type must be application/json.")
    if not any(each in accept.lower() for each in (b"application/json", b"text/event-stream", b"*/*")):
        raise HttpError(406, "The client must accept application/json and text/event-stream.")


@lru_cache(maxsize=4096)
def _mirrored(tool: Tool) -> list[tuple[bytes, tuple[str, ...]]]:
    return [(f"mcp-param-{name}".lower().encode(), path) for name, path in headers.mirrored(tool.schema)]
