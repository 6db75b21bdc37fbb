"""Running the HTTP app on uvicorn."""

import asyncio
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ferrule.mcp.server.http.app import App

STOP_SECONDS = 120


class _BufferedTransport:
    """A transport that sends what was written in one step of the loop with one system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._pieces: list[bytes] = []
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._pieces:
            self._loop.call_soon(self.flush)
        self._pieces.append(data)

    def flush(self) -> None:
        if self._pieces:
            pieces, self._pieces = self._pieces, []
            if not self._transport.is_closing():
                self._transport.write(b"".join(pieces))

    def close(self) -> None:
        self.flush()
        self._transport.close()


class HttpProtocol(HttpToolsProtocol):
    """uvicorn writes a response's head and its body separately, which costs as much as a whole call."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._buffered = _BufferedTransport(transport)
        super().connection_made(self._buffered)  # type: ignore[arg-type]

    def on_response_complete(self) -> None:
        self._buffered.flush()
        super().on_response_complete()


class HttpServer(uvicorn.Server):
    def __init__(self, app: App, announce: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            http=HttpProtocol,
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
