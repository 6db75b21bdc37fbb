"""The routes beside the MCP endpoint, for whoever runs the server."""

from collections.abc import Awaitable, Callable

import msgspec

from ferrule.core.data import digest
from ferrule.core.errors import SetupError
from ferrule.core.verdict import Caller
from ferrule.mcp.server.http.exchange import Exchange, HttpError
from ferrule.mcp.server.http.readiness import Readiness
from ferrule.mcp.server.http.siblings import Siblings
from ferrule.mcp.server.metrics import CONTENT_TYPE, Counts, exposition
from ferrule.mcp.server.server import Server

_OWN_COUNTS = "/metrics/worker"


class OperatorRoutes:
    """OperatorRoutes are `/health`, `/ready`, `/caller` and `/metrics`.

    Args:
        admit: Returns the caller of a request, as the MCP endpoint would. It raises `HttpError`.
        count: Returns this process's figures.
    """

    PATHS = ("/health", "/ready", "/caller", "/metrics", _OWN_COUNTS)

    def __init__(
        self,
        server: Server,
        siblings: Siblings | None,
        admit: Callable[[Exchange], Awaitable[Caller]],
        count: Callable[[], Counts],
    ) -> None:
        self._server = server
        self._siblings = siblings
        self._admit = admit
        self._count = count
        self._readiness = Readiness(server.runtime)

    async def serve(self, path: str, exchange: Exchange) -> None:
        if path == "/caller":
            await self._name_caller(exchange)
        elif path.startswith("/metrics"):
            await self._give_metrics(path, exchange)
        elif self._server.stopping.done():
            await exchange.respond(503, {"status": "stopping"})
        elif path == "/ready":
            await self._report_readiness(exchange)
        else:
            await exchange.respond(200, {"status": "ok"})

    async def _report_readiness(self, exchange: Exchange) -> None:
        report = await self._readiness.report()
        if await self._caller_of(exchange) is None:
            report = {"status": report["status"]}
        await exchange.respond(503 if report["status"] == "unready" else 200, report)

    async def _name_caller(self, exchange: Exchange) -> None:
        """Give a load balancer a key that stays the same when a caller's token is renewed."""
        caller = await self._caller_of(exchange)
        key = digest(caller.id if caller else None)[:16]
        await exchange.respond(200, headers=[(b"ferrule-caller", key.encode())])

    async def _give_metrics(self, path: str, exchange: Exchange) -> None:
        await self._admit(exchange)
        if path == _OWN_COUNTS:
            await exchange.respond(200, msgspec.to_builtins(self._count()))
            return
        processes = [self._count()]
        if self._siblings:
            bodies = await self._siblings.ask_all(_OWN_COUNTS, exchange)
            processes += [msgspec.json.decode(body, type=Counts) for body in bodies]
        try:
            text = exposition(processes)
        except SetupError as error:
            raise HttpError(404, str(error)) from None
        headers = [(b"content-type", CONTENT_TYPE), (b"content-length", b"%d" % len(text))]
        await exchange.transmit({"type": "http.response.start", "status": 200, "headers": headers})
        await exchange.transmit({"type": "http.response.body", "body": text})

    async def _caller_of(self, exchange: Exchange) -> Caller | None:
        try:
            return await self._admit(exchange)
        except HttpError:
            return None
