"""Run the HTTP app on uvicorn."""

import asyncio
import signal
import socket
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ferrule.mcp.server.http.app import App

STOP_SECONDS = 120
REQUEST_SECONDS = 10
UNREAD_SECONDS = 20
TICKS_PER_SWEEP = 5
"""uvicorn ticks ten times a second. A sweep looks for stalled connections."""
Reloading = Callable[[], AbstractAsyncContextManager[None]]


class _BufferedTransport:
    """A _BufferedTransport sends all that was written in one step of the loop with one system call."""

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
            data = b"".join(self._pieces)
            self._pieces = []
            if not self._transport.is_closing():
                self._transport.write(data)

    def close(self) -> None:
        self.flush()
        self._transport.close()


class HttpProtocol(HttpToolsProtocol):
    """An HttpProtocol is uvicorn's protocol, with buffered writes and a check for stalled clients.

    uvicorn writes a response's head and its body separately, which costs as much as a whole call.
    """

    _stall: object = None
    """This describes what the server last waited for. It changes whenever the client makes progress."""
    _stalled_at = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._buffered = _BufferedTransport(transport)
        super().connection_made(self._buffered)  # type: ignore[arg-type]

    def on_response_complete(self) -> None:
        self._buffered.flush()
        super().on_response_complete()

    def abort_if_stalled(self, now: float) -> None:
        """End a connection that sends no request or reads no answer. A sweep costs less than timers would."""
        stall: object
        unread_bytes = self.transport.get_write_buffer_size()
        if unread_bytes:
            stall = (self.cycle, unread_bytes)
            seconds = UNREAD_SECONDS
        elif self.timeout_keep_alive_task is None and (self.cycle is None or self.cycle.response_complete):
            stall = (self.cycle, "request")
            seconds = REQUEST_SECONDS
        else:  # A request is being served, or the connection is idle and uvicorn's own timer runs.
            self._stall = None
            return
        if stall != self._stall:
            self._stall = stall
            self._stalled_at = now
        elif now - self._stalled_at >= seconds:
            self.transport.abort()


class HttpServer(uvicorn.Server):
    """An HttpServer runs an `App` in this process, and is inside `reloading` while it serves."""

    def __init__(self, app: App, announce: Callable[[], None], reloading: Reloading | None) -> None:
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
            timeout_keep_alive=75,  # This is longer than proxies wait, so they close first.
            timeout_graceful_shutdown=STOP_SECONDS,
        )
        super().__init__(config)
        self._app = app
        self._announce = announce
        self._reloading = reloading

    async def run_app(self, listener: socket.socket) -> None:
        """Open the skills, serve until a signal, and close them."""
        async with AsyncExitStack() as stack:
            # uvicorn handles SIGTERM only while it serves, and raises it again before the skills have closed.
            with suppress(ValueError):  # Only the main thread can handle signals.
                earlier_handler = signal.signal(signal.SIGTERM, self._stop_on_signal)
                stack.callback(signal.signal, signal.SIGTERM, earlier_handler)
            await stack.enter_async_context(self._app.lifespan())
            if self._reloading:
                await stack.enter_async_context(self._reloading())
            self._announce()
            await self.serve([listener])

    def _stop_on_signal(self, *_: object) -> None:
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        if counter % TICKS_PER_SWEEP == 0:
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                if isinstance(connection, HttpProtocol):
                    connection.abort_if_stalled(now)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.stop_streams()
        await super().shutdown(sockets)
