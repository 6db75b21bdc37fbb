"""Serve one client on stdio. It has one conversation, and sends one message on each line."""

import asyncio
import os
import signal
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ferrule.core.data import Json, as_table
from ferrule.core.errors import ToolError
from ferrule.mcp.protocol.messages import (
    CALL_METHODS,
    CLIENT_KEY,
    Lines,
    Message,
    ProtocolError,
    UnexpectedBatchError,
    client_name,
    decode,
    encode,
    split_batch,
)
from ferrule.mcp.server import streams
from ferrule.mcp.server.connection import Connection
from ferrule.mcp.server.handover import StdioHandover
from ferrule.mcp.server.server import OpenServer, Server
from ferrule.system.tasks import ARE_TASKS_EAGER, resolve_future

MAX_UNSENT_BYTES = 8 * 2**20
BURST_REQUESTS = 256
"""The reader starts requests in bursts, and pauses once this many of a burst are still running."""
BURST_PAUSE_SECONDS = 0.05
FLUSH_SECONDS = 0.001
GRACE_SECONDS = 1.5
_DROPPABLE_METHODS = ("notifications/progress", "notifications/message")


async def serve_stdio(open_server: OpenServer) -> None:
    streams.claim()
    async with open_server() as server:
        handlers = server.runtime.dispatcher.pipeline.handlers
        reader = _Reader(server)
        await streams.connect(reader, reader.writer)
        with suppress(NotImplementedError, RuntimeError, ValueError):  # Windows, or not the main thread.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, resolve_future, reader.ended, None)
        await reader.run_until_client_leaves()
    if handlers.has_abandoned_calls:
        from ferrule.system.process import kill_descendants

        kill_descendants(os.getpid())  # A thread cannot be stopped, but the program that it waits for can.


class _Writer(asyncio.Protocol):
    """A _Writer is the response stream of every request. It joins ready responses into one write."""

    def __init__(self, on_finish: Callable[[], None], ended: asyncio.Future[None]) -> None:
        self.headers: dict[bytes, bytes] = {}
        self.is_blocked = False
        self._loop = asyncio.get_running_loop()
        self.closed = self._loop.create_future()
        self._on_finish = on_finish
        self._ended = ended
        self._lines: list[bytes] = []
        self._size = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.WriteTransport = transport  # type: ignore[assignment]
        self._transport.set_write_buffer_limits(MAX_UNSENT_BYTES)

    def connection_lost(self, exc: Exception | None) -> None:
        resolve_future(self.closed, None)
        resolve_future(self._ended, None)

    def pause_writing(self) -> None:
        self.is_blocked = True

    def resume_writing(self) -> None:
        self.is_blocked = False
        self._loop.call_soon(self._on_finish)

    def send(self, message: Json) -> None:
        """Write a message at once, since its tool may block the loop. A slow client misses notifications."""
        if not self.is_blocked or message.get("method") not in _DROPPABLE_METHODS:
            self._add(message)
            self.flush()

    def finish(self, response: Json | list[Json] | None) -> None:
        if response is not None:
            self._add(response)
        self._on_finish()

    def flush(self) -> None:
        lines = self._lines
        self._lines = []
        self._size = 0
        if lines and not self._transport.is_closing():
            lines.append(b"")  # This ends the last line without copying it.
            self._transport.write(b"\n".join(lines))

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def _add(self, message: Json | list[Json]) -> None:
        line = encode(message)
        self._lines.append(line)
        self._size += len(line)
        if self._size > streams.CHUNK_BYTES:
            self.flush()


class _Reader(asyncio.Protocol):
    """A _Reader passes each line to the server. It pauses while the client is not reading responses."""

    def __init__(self, server: Server) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self.writer = _Writer(self._on_finish, self.ended)
        self._server = server
        self._session = server.runtime.session()
        self._connection = Connection(self.writer.send)
        self._handover: StdioHandover | None = None
        self._lines = Lines()
        self._backlog: deque[bytes | ProtocolError] = deque()
        self._next_burst: asyncio.Handle | None = None
        self._next_flush: asyncio.TimerHandle | None = None
        self._is_in_burst = False
        self._is_paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.ReadTransport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self._backlog += self._lines.feed(data)
        self._start_burst()

    def connection_lost(self, exc: Exception | None) -> None:
        self.data_received(b"\n")
        resolve_future(self.ended, None)

    async def run_until_client_leaves(self) -> None:
        """Wait for the client to leave, and give its calls a moment to end."""
        try:
            await self.ended
            await self._hand_over_taint()  # This comes first, since the client may soon kill this process.
            self._server.stop()
            deadline = self._loop.time() + GRACE_SECONDS
            while (self._backlog or self._connection.running) and self._loop.time() < deadline:
                await asyncio.sleep(0.01)
            await self._hand_over_taint()
        finally:
            self._connection.close()
            await asyncio.sleep(0)
            self.writer.close()
        await asyncio.wait([self.writer.closed], timeout=GRACE_SECONDS / 3)

    def _start_burst(self) -> None:
        if self._next_burst:
            self._next_burst.cancel()
        self._is_in_burst = True
        self._continue_burst(limit=len(self._connection.running) + BURST_REQUESTS)

    def _continue_burst(self, limit: int) -> None:
        while self._backlog and not self.writer.is_blocked and len(self._connection.running) < limit:
            self._receive(self._backlog.popleft())
            if self._backlog and not ARE_TASKS_EAGER:
                # This request runs before the next starts, or even instant calls would queue for a lock.
                self._next_burst = self._loop.call_soon(self._continue_burst, limit)
                self._set_paused(True)
                return
        self._is_in_burst = False
        self._next_burst = None
        self.writer.flush()
        if self._backlog and not self.writer.is_blocked:
            # Reading only slows down, since the backlog may hold cancellations of the running calls.
            self._next_burst = self._loop.call_later(BURST_PAUSE_SECONDS, self._start_burst)
        self._set_paused(bool(self._backlog) or self.writer.is_blocked)

    def _receive(self, line: bytes | ProtocolError) -> None:
        if isinstance(line, ProtocolError):
            self.writer.finish(line.response())
            return
        if not line or line.isspace():
            return
        try:
            message = decode(line)
        except UnexpectedBatchError:
            self._receive_batch(line)
        except ProtocolError as error:
            self.writer.finish(error.response())
        else:
            if self._handover is None and message.method in CALL_METHODS:
                self._inherit_taint(self._client_name(message))
            self._server.receive(message, self._connection, self._session, self.writer)

    def _receive_batch(self, line: bytes) -> None:
        try:
            items = split_batch(line)
        except ProtocolError as error:
            self.writer.finish(error.response())
            return
        if self._handover is None and self._connection.version:
            self._inherit_taint(self._connection.client_name)
        self._server.receive_batch(items, self._connection, self._session, self.writer)

    def _client_name(self, message: Message) -> str:
        meta = as_table(as_table(message.params).get("_meta"))
        return self._connection.client_name or client_name(meta.get(CLIENT_KEY))

    def _inherit_taint(self, name: str) -> None:
        """Before the first call, add the taint that a client of this name left. See handover.py."""
        self._handover = StdioHandover(self._server.runtime, name)
        self._session.conversation.client_name = name
        if taint := self._handover.read():
            inheriting = self._session.conversation.inherit_taint(taint)
            self._connection.inheriting_taint = asyncio.create_task(inheriting)

    async def _hand_over_taint(self) -> None:
        """If the client made only one call, leave the taint and the grants for its next process."""
        if self._handover and self._connection.call_count == 1:
            with suppress(ToolError):  # If the database is down, the call has added no taint.
                if self._connection.inheriting_taint:
                    await self._connection.inheriting_taint
                self._handover.write(await self._session.taint())
            await self._server.runtime.dispatcher.pipeline.approvals.hand_over(self._session.conversation)

    def _on_finish(self) -> None:
        """Flush at once if no other request is running. Otherwise wait briefly, for more responses."""
        if self._is_in_burst:
            return
        if not self._connection.is_working and not self._is_paused:
            self.writer.flush()
        elif self._next_flush is None:
            self._next_flush = self._loop.call_later(FLUSH_SECONDS, self._flush_and_read_on)

    def _flush_and_read_on(self) -> None:
        self._next_flush = None
        self.writer.flush()
        has_room = self._next_burst is None or len(self._connection.running) < BURST_REQUESTS
        if self._is_paused and has_room and not self._is_in_burst:
            self._start_burst()

    def _set_paused(self, is_paused: bool) -> None:
        if is_paused == self._is_paused or self._transport.is_closing():
            return
        self._is_paused = is_paused
        if is_paused:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()
