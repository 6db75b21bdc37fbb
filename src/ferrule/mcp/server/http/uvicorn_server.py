"""Running the HTTP app on uvicorn."""

import signal
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from ferrule.mcp.server.http.app import App

STOP_SECONDS = 120


class HttpServer(uvicorn.Server):
    def __init__(self, app: App, announce: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=75,  # Longer than proxies keep theirs, so that they do the closing.
            timeout_graceful_shutdown=STOP_SECONDS,
        )
        super().__init__(config)
        self._app, self._announce = app, announce

    async def live(self, listener: socket.socket) -> None:
        """Open the skills, serve until a signal, and close them."""
        # uvicorn raises the signal again once it has stopped, before the skills close.
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, lambda *_: None)
        async with self._app.lifespan():
            self._announce()
            await self.serve([listener])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.stop_streams()
        await super().shutdown(sockets)
