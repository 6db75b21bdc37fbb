"""The stdio transport: one client, one conversation, a message a line."""

import asyncio
import os
import signal
from collections import deque
from contextlib import suppress

from ferrule.core.data import Json
from ferrule.mcp.protocol.messages import Lines, ProtocolError, decode, encode
from ferrule.mcp.server import streams
from ferrule.mcp.server.request import Peer
from ferrule.mcp.server.server import Server
from ferrule.runtime.runtime import Runtime
from ferrule.system.threads import settle

MAX_UNSENT_BYTES = 8 * 2**20
BUSY_CALLS = 256
GRACE_SECONDS = 1.5
_DISPENSABLE = ("notifications/progress", "notifications/message")


async def serve_stdio(runtime: Runtime) -> None:
    streams.claim()
    runtime.is_served = True
    async with runtime:
        connection = _Connection(Server(runtime))
        await streams.connect(connection, connection.output)
        with suppress(NotImplementedError, RuntimeError, ValueError):  # Windows, or not the main thread.
            runtime.starter.loop.add_signal_handler(signal.SIGTERM, settle, connection.ended, None)
        await connection.finish()
    if runtime.has_cut_calls:
        from ferrule.system.process import kill_descendants

        kill_descendants(os.getpid())  # A thread cannot be stopped, but the program that it waits for can.


class _Output(asyncio.Protocol):
    """Gathers the answers to a burst into one write."""

    def __init__(self, connection: "_Connection") -> None:
        self.blocked = False
        self.closed = connection.loop.create_future()
        self._connection = connection
        self._lines: list[bytes] = []
        self._size = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.WriteTransport = transport  # type: ignore[assignment]
        self._transport.set_write_buffer_limits(MAX_UNSENT_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        settle(self.closed, None)
        settle(self._connection.ended, None)

    def pause_writing(self) -> None:
        self.blocked = True

    def resume_writing(self) -> None:
        self.blocked = False
        self._connection.loop.call_soon(self._connection.work)

    def add(self, message: Json) -> None:
        line = encode(message)
        self._lines.append(line)
        self._size += len(line)
        if self._size > streams.CHUNK:
            self.flush()

    def send(self, message: Json) -> None:
        """Write at once, since the tool may keep the loop busy. A client that is behind misses progress."""
        if not self.blocked or message.get("method") not in _DISPENSABLE:
            self.add(message)
            self.flush()

    def flush(self) -> None:
        lines, self._lines, self._size = self._lines, [], 0
        if lines and not self._transport.is_closing():
            self._transport.write(b"\n".join([*lines, b""]))

    def close(self) -> None:
        self._transport.close()


class _Connection(asyncio.Protocol):
    def __init__(self, server: Server) -> None:
        self.loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self.loop.create_future()
        self.output = _Output(self)
        self._server = server
        self._session = server.runtime.session()
        self._peer = Peer(self.output.send)
        self._lines = Lines()
        self._backlog: deque[bytes | ProtocolError] = deque()
        self._throttle: asyncio.TimerHandle | None = None
        self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.ReadTransport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self._backlog += self._lines.feed(data)
        self.work()

    def connection_lost(self, exc: Exception | None) -> None:
        self.data_received(b"\n")
        settle(self.ended, None)

    def work(self) -> None:
        """Take on requests while the client reads its answers, and stop reading when it does not."""
        backlog, output, peer, receive = self._backlog, self.output, self._peer, self._server.receive
        busy = len(peer.running) + BUSY_CALLS
        while backlog and not output.blocked and len(peer.running) < busy:
            line = backlog.popleft()
            try:
                if isinstance(line, ProtocolError):
                    raise line
                reply = receive(decode(line), peer, self._session, peer.send) if line.strip() else None
            except ProtocolError as error:
                reply = error.response()
            if isinstance(reply, dict):
                output.add(reply)
            elif reply:
                reply.add_done_callback(self._answer)
        output.flush()
        if backlog and not output.blocked and not self._throttle:
            # Slowed and not stopped: the backlog may hold the cancellations that running calls wait for.
            self._throttle = self.loop.call_later(0.05, self._go_on)
        self._pause(bool(backlog) or output.blocked)

    def _go_on(self) -> None:
        if self._throttle:
            self._throttle.cancel()
            self._throttle = None
            self.work()

    def _pause(self, paused: bool) -> None:
        if paused != self._paused and not self._transport.is_closing():
            self._paused = paused
            (self._transport.pause_reading if paused else self._transport.resume_reading)()

    def _answer(self, reply: asyncio.Future[Json]) -> None:
        if not reply.cancelled():
            self.output.send(reply.result())
        if len(self._peer.running) < BUSY_CALLS:
            self._go_on()

    async def finish(self) -> None:
        """Wait for the client to leave, and give its calls a moment to end."""
        try:
            await self.ended
            self._server.stop()
            if self._peer.running:
                await asyncio.wait(self._peer.running.values(), timeout=GRACE_SECONDS)
        finally:
            self._peer.close()
            await asyncio.sleep(0)
            self.output.close()
        await asyncio.wait([self.output.closed], timeout=GRACE_SECONDS / 3)
