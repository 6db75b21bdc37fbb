"""Serve the routes beside the MCP endpoint, which are for whoever operates the server."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from ferrule.core.data import digest
from ferrule.core.errors import SetupError
from ferrule.core.verdict import Caller
from ferrule.mcp.server.http.exchange import Exchange, HttpError
from ferrule.mcp.server.http.paths import WORKER_COUNTS_PATH
from ferrule.mcp.server.http.readiness import Readiness
from ferrule.mcp.server.http.siblings import Siblings
from ferrule.mcp.server.metrics import CONTENT_TYPE, Counts, exposition
from ferrule.mcp.server.server import Server


class OperatorRoutes:
    """OperatorRoutes are `/health`, `/ready`, `/caller` and `/metrics`.

    Args:
        admit: Returns the caller of a request, as the MCP endpoint would. It raises `HttpError`.
        count: Returns this process's figures.
    """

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
            await self._send_caller_key(exchange)
        elif path.startswith("/metrics"):
            await self._send_metrics(path, exchange)
        elif self._server.stopping.done():
            await exchange.respond(503, {"status": "stopping"})
        elif path == "/ready":
            await self._report_readiness(exchange)
        else:
            await exchange.respond(200, {"status": "ok"})

    async def _report_readiness(self, exchange: Exchange) -> None:
        report = await self._readiness.report()
        caller = await self._caller_of(exchange)
        if caller is None:
            report = {"status": report["status"]}
        else:
            await self._refresh_tools(caller)
            report = report | {"sources": _without(report["sources"], self._hidden_sources(caller))}
        await exchange.respond(503 if report["status"] == "unready" else 200, report)

    async def _send_caller_key(self, exchange: Exchange) -> None:
        """Give a load balancer a key that stays the same when a caller's token is renewed."""
        caller = await self._caller_of(exchange)
        key = digest(caller.id if caller else None)[:16]
        await exchange.respond(200, headers=[(b"ferrule-caller", key.encode())])

    async def _send_metrics(self, path: str, exchange: Exchange) -> None:
        caller = await self._admit(exchange)
        await self._refresh_tools(caller)
        counts = self._counts_for(caller)
        if path == WORKER_COUNTS_PATH:
            await exchange.respond(200, msgspec.to_builtins(counts))
            return
        processes = [counts]
        if self._siblings:
            bodies = await self._siblings.ask_all(WORKER_COUNTS_PATH, exchange)
            processes += [msgspec.json.decode(body, type=Counts) for body in bodies]
        try:
            text = exposition(processes)
        except SetupError as error:
            raise HttpError(404, str(error)) from None
        await exchange.respond_with_bytes(200, text, [(b"content-type", CONTENT_TYPE)])

    async def _refresh_tools(self, caller: Caller) -> None:
        """Ask hosted servers what a caller can see, but only once, since their middleware sees each list."""
        for skill in list(self._server.runtime.skills.values()):
            if skill.tool_lister and skill.tool_lister.may_show_more(caller):
                await skill.tool_lister.refresh_tools(caller)

    def _counts_for(self, caller: Caller) -> Counts:
        """Return this process's counts, without the tools and sources that a caller cannot see."""
        counts = self._count()
        tools = _without(counts.tools, self._hidden_tools(caller))
        return replace(
            counts, tools=tools, sources_up=_without(counts.sources_up, self._hidden_sources(caller))
        )

    def _hidden_tools(self, caller: Caller) -> set[str]:
        catalog = self._server.runtime.catalog
        return {name for name, entry in catalog.tools.items() if not catalog.offers(entry.item, caller)}

    def _hidden_sources(self, caller: Caller) -> set[str]:
        """Return the names of the skills whose every tool the rules hide from a caller."""
        hidden = self._hidden_tools(caller)
        skills = self._server.runtime.skills.values()
        return {skill.name for skill in skills if skill.tools and skill.tools.keys() <= hidden}

    async def _caller_of(self, exchange: Exchange) -> Caller | None:
        try:
            return await self._admit(exchange)
        except HttpError:
            return None


def _without(table: dict[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name not in names}
