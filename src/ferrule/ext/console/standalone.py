"""Serve the console by itself on a local port, with no MCP endpoint beside it."""

import socket
from collections.abc import Callable

import uvicorn

from ferrule.ext.console.app import PATH, Console
from ferrule.mcp.server.http.exchange import Exchange, Receive, Scope, Transmit
from ferrule.runtime.runtime import BaseRuntime
from ferrule.system.ticker import Ticker


async def serve_console(
    runtime: BaseRuntime, audit_path: str | None, listener: socket.socket, announce: Callable[[str], None]
) -> None:
    """Serve the console of an open runtime until a signal. `announce` gets the first login link."""
    console = Console(runtime, audit_path)
    ticker = Ticker()

    async def app(scope: Scope, receive: Receive, transmit: Transmit) -> None:
        exchange = Exchange(scope, receive, transmit, ticker)
        if scope["path"].startswith(PATH):
            await console.handle(scope, exchange)
        else:
            await exchange.respond(307, headers=[(b"location", PATH.encode())])

    host, port = listener.getsockname()
    announce(await console.logins.new_link(f"http://{host}:{port}{PATH}"))
    config = uvicorn.Config(
        app, ws="none", lifespan="off", log_config=None, access_log=False, timeout_graceful_shutdown=1
    )
    await uvicorn.Server(config).serve([listener])
