"""Relaying a retry that arrives at one replica to the replica where its call waits.

The retry is mailed through the shared store to the process that asked, which alone can check its
signature and use up its ticket. So however many replicas get the same answer, the call goes on once.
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
from ferrule.runtime.store.database import Unavailable, patiently
from ferrule.runtime.store.sql import SqlStore

POLL_SECONDS = 0.05
IDLE_POLL_SECONDS = 0.5
Receive = Callable[[Message, Connection, Session, ResponseStream], bool]
"""The server's `receive` method."""


class _Letter(msgspec.Struct):
    reply_to: str
    caller: Caller
    conversation: str
    retry: Message | None
    """None cancels the retry that was sent before."""


class _Outbox:
    """The response stream of a relayed retry. None in the queue ends it."""

    def __init__(self) -> None:
        self.headers: dict[bytes, bytes] = {}
        self.queue: asyncio.Queue[Json | None] = asyncio.Queue()

    def send(self, message: Json) -> None:
        self.queue.put_nowait(message)

    def finish(self, response: Json | None) -> None:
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
        return address != self.address and bool(re.fullmatch("[0-9a-f]{14}", address))

    async def forward(self, retry: Request, owner: str) -> None:
        """Send a retry to another process, and pass on its notifications and its response."""
        message = Message("2.0", retry.id, retry.method, retry.params)
        letter = _Letter(os.urandom(16).hex(), retry.session.caller, retry.session.id, message)
        owner_gone = asyncio.create_task(self._wait_until_gone(owner))
        try:
            await self._store.post(owner, msgspec.json.encode(letter))
            while retry.stream:
                had_gone = owner_gone.done()  # Before the mail is read, so that its last mail is not missed.
                for reply in map(msgspec.json.decode, await self._read_mail(letter.reply_to)):
                    if "method" not in reply:
                        retry.finish(reply)
                        return
                    retry.notify(reply["method"], reply["params"])
                if had_gone:
                    problem = "The server that asked has stopped, and its call too."
                    raise ProtocolError(INVALID_PARAMS, problem)
                await asyncio.sleep(POLL_SECONDS)
        except asyncio.CancelledError:
            letter.retry = None
            with suppress(Unavailable):
                await self._store.post(owner, msgspec.json.encode(letter))
            raise
        finally:
            owner_gone.cancel()

    async def _wait_until_gone(self, process: str) -> None:
        while not await patiently(self._store.database.has_gone, process):
            await asyncio.sleep(1)

    async def _read_mail(self, address: str) -> list[bytes]:
        with suppress(Unavailable):
            return await self._store.collect(address)
        return []

    async def _collect_retries(self) -> None:
        while True:
            for body in await self._read_mail(self.address):
                letter = msgspec.json.decode(body, type=_Letter)
                if letter.retry:
                    self._serving[letter.reply_to] = asyncio.create_task(self._serve(letter, letter.retry))
                elif letter.reply_to in self._serving:
                    self._serving[letter.reply_to].cancel()
            await asyncio.sleep(POLL_SECONDS if self._is_waiting() else IDLE_POLL_SECONDS)

    async def _serve(self, letter: _Letter, retry: Message) -> None:
        """Take a retry as if it had come here, and mail back its notifications and its response."""
        outbox = _Outbox()
        connection = Connection(outbox.send)
        session = self._runtime.session(caller=letter.caller, id=letter.conversation)
        self._receive(retry, connection, session, outbox)
        try:
            while message := await outbox.queue.get():
                await patiently(self._store.post, letter.reply_to, encode(message))
        finally:
            del self._serving[letter.reply_to]
            connection.close()
