"""Relay a retry that arrives at one replica to the replica where its call waits.

The retry goes through a mailbox in the shared store to the process that asked the question. Only that process
can check its signature and use up its ticket, so the call continues once, however many replicas get a retry.
"""

import asyncio
import os
import re
from collections.abc import Callable
from contextlib import suppress

import msgspec

from ferrule.core.data import Json
from ferrule.core.verdict import Caller
from ferrule.mcp.protocol.messages import INVALID_PARAMS, Message, ProtocolError, encode
from ferrule.mcp.server.connection import Connection, ResponseStream
from ferrule.mcp.server.request import Request
from ferrule.runtime.runtime import BaseRuntime
from ferrule.runtime.session import Session
from ferrule.runtime.store.database import Unavailable, retry_until_available
from ferrule.runtime.store.sql import SqlStore

POLL_SECONDS = 0.05
IDLE_POLL_SECONDS = 0.5
Receive = Callable[[Message, Connection, Session, ResponseStream], bool]
"""This is the type of `Server.receive`."""


class _RelayedRetry(msgspec.Struct):
    reply_to: str
    """This is the mailbox for the notifications and the response."""
    caller: Caller
    conversation: str
    retry: Message | None
    """None cancels the retry that was sent before."""


class _QueuedStream:
    """A _QueuedStream is the response stream of a relayed retry. None in the queue ends it."""

    def __init__(self) -> None:
        self.headers: dict[bytes, bytes] = {}
        self.queue: asyncio.Queue[Json | None] = asyncio.Queue()

    def send(self, message: Json) -> None:
        self.queue.put_nowait(message)

    def finish(self, response: Json | list[Json] | None) -> None:
        assert not isinstance(response, list), "A retry is never part of a batch."
        self.queue.put_nowait(response)
        self.queue.put_nowait(None)


class Relay:
    """A Relay forwards retries to other processes, and serves those that they forward to this one."""

    def __init__(
        self, runtime: BaseRuntime, store: SqlStore, receive: Receive, is_waiting: Callable[[], bool]
    ) -> None:
        self.address = store.database.process
        self._runtime = runtime
        self._store = store
        self._receive = receive
        self._is_waiting = is_waiting
        self._serving: dict[str, asyncio.Task[None]] = {}
        self._collector = asyncio.create_task(self._collect_retries())

    def close(self) -> None:
        self._collector.cancel()

    def is_elsewhere(self, address: str) -> bool:
        """Return whether an address is that of another process."""
        return address != self.address and bool(re.fullmatch("[0-9a-f]{14}", address))

    async def forward(self, retry: Request, process: str) -> None:
        """Send a retry to another process, and pass on its notifications and its response."""
        message = Message("2.0", retry.id, retry.method, retry.params)
        relayed = _RelayedRetry(os.urandom(16).hex(), retry.session.caller, retry.session.id, message)
        process_ended = asyncio.create_task(self._wait_until_gone(process))
        try:
            await self._store.post(process, msgspec.json.encode(relayed))
            while retry.stream:
                # This is checked before the mailbox is read, so that a last reply is not missed.
                had_ended = process_ended.done()
                for reply in map(msgspec.json.decode, await self._read_mailbox(relayed.reply_to)):
                    if "method" not in reply:
                        retry.finish(reply)
                        return
                    retry.notify(reply["method"], reply["params"])
                if had_ended:
                    problem = "The server that asked has stopped, and its call too."
                    raise ProtocolError(INVALID_PARAMS, problem)
                await asyncio.sleep(POLL_SECONDS)
        except asyncio.CancelledError:
            relayed.retry = None
            with suppress(Unavailable):
                await self._store.post(process, msgspec.json.encode(relayed))
            raise
        finally:
            process_ended.cancel()

    async def _wait_until_gone(self, process: str) -> None:
        while not await retry_until_available(self._store.database.has_gone, process):
            await asyncio.sleep(1)

    async def _read_mailbox(self, address: str) -> list[bytes]:
        with suppress(Unavailable):
            return await self._store.collect(address)
        return []

    async def _collect_retries(self) -> None:
        while True:
            for body in await self._read_mailbox(self.address):
                relayed = msgspec.json.decode(body, type=_RelayedRetry)
                if relayed.retry:
                    self._serving[relayed.reply_to] = asyncio.create_task(self._serve(relayed, relayed.retry))
                elif relayed.reply_to in self._serving:
                    self._serving[relayed.reply_to].cancel()
            await asyncio.sleep(POLL_SECONDS if self._is_waiting() else IDLE_POLL_SECONDS)

    async def _serve(self, relayed: _RelayedRetry, retry: Message) -> None:
        """Serve a retry as if it had arrived here, and send back its notifications and its response."""
        stream = _QueuedStream()
        connection = Connection(stream.send)
        session = self._runtime.session(caller=relayed.caller, id=relayed.conversation)
        self._receive(retry, connection, session, stream)
        try:
            while message := await stream.queue.get():
                await retry_until_available(self._store.post, relayed.reply_to, encode(message))
        finally:
            del self._serving[relayed.reply_to]
            connection.close()
