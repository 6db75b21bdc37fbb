"""Define the Streamable HTTP transport's ASGI app, which opens the server and routes each request."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from urllib.parse import quote

from ferrule.core.errors import SetupError
from ferrule.core.upstream import LOGIN_PATH
from ferrule.core.verdict import Caller
from ferrule.mcp.protocol.messages import ProtocolError
from ferrule.mcp.server.http.admission import Admission
from ferrule.mcp.server.http.endpoint import McpEndpoint
from ferrule.mcp.server.http.exchange import Exchange, HttpError, Receive, Scope, Transmit
from ferrule.mcp.server.http.host_check import HostCheck
from ferrule.mcp.server.http.login import Login, check_late_skill
from ferrule.mcp.server.http.paths import OPERATOR_PATHS, is_reserved_path
from ferrule.mcp.server.http.routes import OperatorRoutes
from ferrule.mcp.server.http.siblings import Siblings
from ferrule.mcp.server.metrics import Counts
from ferrule.mcp.server.server import OpenServer, Page, Server
from ferrule.runtime.errors import HIDES_EXCEPTIONS
from ferrule.runtime.runtime import BaseRuntime
from ferrule.runtime.upstreams import login_page
from ferrule.system.ticker import Ticker

_Identify = Callable[..., Awaitable[Caller]]


class _Elsewhere(Exception):
    """_Elsewhere ends a page's work on a request, once its caller is known to belong to another worker."""

    def __init__(self, worker: Path) -> None:
        self.worker = worker


class App:
    """An App serves MCP at `/mcp`, and also at `/` so that it can be mounted at `/mcp`."""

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
        self.siblings: Siblings | None = None
        """These are the other workers, if this process is one of several."""
        self.has_login = login is not None
        self._open_server = open_server
        self._exit_stack = AsyncExitStack()
        self._counts = Counts()
        self._host_check = HostCheck(self.has_login, hosts, origins)
        self._admission = Admission(runtime, login, self._host_check, self._counts)
        self._server: Server | None = None
        self._opening = asyncio.Lock()

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Open and close the skills. An app that mounts this one uses `Starlette(lifespan=mcp.lifespan)`."""
        await self._open()
        try:
            yield
        finally:
            self.stop_streams()
            self._server = None
            await self._exit_stack.aclose()

    def finish_reload(self, login: Login | None) -> None:
        """Use the login of a new config, whose skills the runtime already has."""
        self._admission.login = login
        if self._server:
            self._server.rebuild_middleware()

    def stop_streams(self) -> None:
        """End the responses that would never end, so that a graceful stop waits only for calls."""
        if self._server:
            self._server.stop()
            self._endpoint.legacy.end_streams()

    async def __call__(self, scope: Scope, receive: Receive, transmit: Transmit) -> None:
        if scope["type"] == "lifespan":
            await self._run_lifespan(receive, transmit)
        if scope["type"] != "http":
            return
        server = self._server or await self._open()
        exchange = Exchange(scope, receive, transmit, self._ticker)
        context_token = HIDES_EXCEPTIONS.set(True)
        try:
            await self._route(exchange, server)
        except HttpError as error:
            await exchange.respond(error.status, error.response(), error.headers)
        except ProtocolError as error:
            await exchange.respond(400, error.response())
        finally:
            HIDES_EXCEPTIONS.reset(context_token)

    async def _run_lifespan(self, receive: Receive, transmit: Transmit) -> None:
        await receive()  # The event is lifespan.startup.
        try:
            async with self.lifespan():
                await transmit({"type": "lifespan.startup.complete"})
                await receive()  # The event is lifespan.shutdown.
        except SetupError as error:
            await transmit({"type": "lifespan.startup.failed", "message": str(error)})
        else:
            await transmit({"type": "lifespan.shutdown.complete"})

    async def _open(self) -> Server:
        async with self._opening:  # A mounted app gets no lifespan events, so the first request opens it.
            if self._server is None:
                self._ticker = Ticker()
                server = await self._exit_stack.enter_async_context(self._open_server())
                server.counts = self._counts
                if self.siblings:
                    _, self._admission.port = self.siblings.address
                self._endpoint = McpEndpoint(server, self._admission, self.siblings)
                self._exit_stack.callback(self._endpoint.legacy.close)
                self._routes = OperatorRoutes(server, self.siblings, self._admission.admit, self._count)
                self._server = server
            return self._server

    async def _route(self, exchange: Exchange, server: Server) -> None:
        if asyncio.get_running_loop() is not self._ticker.loop:
            problem = "The app has moved to another event loop. Give its `lifespan` to the outer app."
            raise HttpError(500, problem)
        scope = exchange.scope
        path = scope["path"]
        if not path.startswith("/.well-known/"):  # Those start at the root, wherever the app is mounted.
            path = path.removeprefix(scope.get("root_path", "")).rstrip("/")
        if path != "/mcp" and (page := server.pages.get(path[1:].partition("/")[0])):
            await self._serve_console(page, exchange)
        elif b"origin" in exchange.headers and self._allow_origin(exchange) and scope["method"] == "OPTIONS":
            await exchange.respond(200)
        elif path in ("/mcp", ""):
            await self._endpoint.serve(exchange)
        else:
            await self._serve_other_path(path, exchange)

    def _allow_origin(self, exchange: Exchange) -> bool:
        """Add CORS headers to the response if the request's origin is listed, and return whether it is."""
        headers = self._host_check.cors_headers(exchange.headers)
        if headers:
            exchange.always_send(headers)
        return bool(headers)

    async def _serve_console(self, page: Page, exchange: Exchange) -> None:
        """Serve one of the server's own pages, in the worker that has its caller's upstream servers."""
        siblings = self.siblings

        async def identify(token: str | None, exchange: Exchange) -> Caller:
            caller = await self._admission.identify(token, exchange)
            if (
                siblings
                and self.runtime.catalog.upstreams
                and (worker := siblings.worker_of_caller(caller.id))
            ):
                raise _Elsewhere(worker)
            return caller

        try:
            await self._serve_page(page, exchange, identify)
        except _Elsewhere as elsewhere:
            assert siblings
            scope = exchange.scope
            path = f"{quote(scope['path'])}?{quote(scope['query_string'], safe='%&=+')}"
            await siblings.forward(
                elsewhere.worker, scope["method"], exchange, await exchange.read_body(), path
            )

    async def _serve_page(
        self, page: Page, exchange: Exchange, identify: _Identify, origin: bytes | None = None
    ) -> None:
        """Serve a page, which decides for itself who needs a token. The console checks its own origin."""
        address, _ = exchange.server_address
        self._host_check.check(exchange.headers.get(b"host", b""), origin, address)
        await page(exchange.scope, exchange, partial(identify, exchange=exchange) if self.has_login else None)

    async def _serve_other_path(self, path: str, exchange: Exchange) -> None:
        login = self._admission.login
        if exchange.scope["method"] == "GET" and path.removeprefix("/mcp").startswith(LOGIN_PATH):
            query = exchange.scope["query_string"].decode("latin-1")
            status, text = await login_page(self.runtime.catalog, path, query)
            await exchange.respond_with_text(status, text)
        elif path in OPERATOR_PATHS:
            await self._routes.serve(path, exchange)
        elif page := self._page_of_a_skill(path, exchange.scope):
            await self._serve_page(page, exchange, self._admission.identify, exchange.headers.get(b"origin"))
        elif login is None or not await login.serve(exchange):
            raise HttpError(404, "The MCP endpoint is /mcp.")

    def _page_of_a_skill(self, path: str, scope: Scope) -> Page | None:
        """Return the first skill's page for a request, unless the server or its login has that path."""
        login = self._admission.login
        if is_reserved_path(path) or (login and login.has_route(scope)):
            return None
        for skill in self.runtime.skills.values():
            if skill.find_page and (page := skill.find_page(scope)):
                return page
        return None

    def _count(self) -> Counts:
        """Return this process's counts, with the gauges brought up to date."""
        counts = self._counts
        counts.running_requests = self._endpoint.limits.total()
        counts.legacy_sessions = len(self._endpoint.legacy.sessions.all)
        counts.sources_up = {name: not skill.failure for name, skill in self.runtime.skills.items()}
        return counts
