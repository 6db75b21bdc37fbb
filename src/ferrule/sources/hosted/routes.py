"""This module serves a hosted server's custom HTTP routes, through the library's own app."""

from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any

from starlette.routing import Match

from ferrule.mcp.server.http.exchange import Exchange, Scope
from ferrule.mcp.server.http.paths import is_reserved_path
from ferrule.mcp.server.server import Page
from ferrule.sources.hosted import libraries

Identify = Callable[[str | None], Awaitable[object]]


class CustomRoutes:
    """CustomRoutes are the routes that a server, or one that is mounted in it, adds with `custom_route`."""

    def __init__(self, server: Any) -> None:
        self._server = server

    def warnings(self) -> list[str]:
        paths = [path for path in libraries.custom_paths(self._server) if is_reserved_path(path)]
        if not paths:
            return []
        return [f"Ferrule uses these paths itself, so their routes are not served: {', '.join(paths)}."]

    def find_page(self, scope: Scope) -> Page | None:
        """Return the page for a request whose path has a route, with or without a slash at its end.

        The app itself refuses a wrong method, and redirects to the route's own spelling.
        """
        path = scope["path"].rstrip("/")
        for route in libraries.custom_routes(self._server):
            for spelling in (path, f"{path}/"):
                match, _ = route.matches({**scope, "path": spelling})
                if match is not Match.NONE:
                    return self._serve
        return None

    async def _serve(self, scope: Scope, exchange: Exchange, identify: Identify | None) -> None:
        # A server with no login of its own may rely on being local. The login that lets others reach it
        # has to cover its routes too.
        if identify and getattr(self._server, "auth", None) is None:
            from ferrule.mcp.server.http.login import bearer_token

            await identify(bearer_token(exchange))
        await self._app(scope, exchange.receive, exchange.transmit)

    @cached_property
    def _app(self) -> Any:
        if libraries.is_a(self._server, libraries.FASTMCP):
            # This app has the auth provider's middleware. Its MCP endpoint is at a path that it is never
            # given, and could not answer, since the app's lifespan does not run.
            return self._server.http_app(path="/mcp")
        from starlette.applications import Starlette

        return Starlette(routes=libraries.custom_routes(self._server))
