"""An answer that arrives at one replica, for a call that waits at another.

The retry is mailed through the shared state to the process that asked, which alone can open its seal
and use up its ticket. So however many replicas get the same answer, the call goes on once.
"""

import asyncio
import os
import re
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from ferrule.core.data import Json
from ferrule.core.verdict import Caller
from ferrule.mcp.protocol.messages import INVALID_PARAMS, Message, ProtocolError, encode
from ferrule.mcp.server.request import Peer, Request
from ferrule.runtime.store.database import Unavailable, patiently
from ferrule.runtime.store.shared import SharedState

if TYPE_CHECKING:
    from ferrule.mcp.server.server import Server

POLL_SECONDS = 0.05
IDLE_POLL_SECONDS = 0.5


class _Letter(msgspec.Struct):
    reply_to: str
    caller: Caller
    conversation: str
    retry: Message | None
    """None cancels the retry that was sent before."""


class Relay:
    def __init__(self, server: "Server") -> None:
        state = server.runtime.state
        assert isinstance(state, SharedState)
        self.address = state.database.process
        self._server, self._state = server, state
        self._serving: dict[str, asyncio.Task[None]] = {}
        self._pump = asyncio.create_task(self._collect())
        # Kept among the runtime's work, so that it lasts until the runtime closes.
        server.runtime.running[self._pump] = None
        self._pump.add_done_callback(server.runtime.running.pop)

    def is_elsewhere(self, address: str) -> bool:
        return address != self.address and bool(re.fullmatch("[0-9a-f]{14}", address))

    async def forward(self, retry: Request, owner: str) -> Json:
        """The other process's response to a retry."""
        message = Message("2.0", retry.id, retry.method, retry.params)
        letter = _Letter(os.urandom(16).hex(), retry.session.caller, retry.session.id, message)
        gone = asyncio.create_task(self._until_gone(owner))
        try:
            await self._state.post(owner, msgspec.json.encode(letter))
            while True:
                had_gone = gone.done()  # Before the mail is read, so that its last words are not missed.
                for each in map(msgspec.json.decode, await self._mail(letter.reply_to)):
                    if "method" not in each:
                        return each  # type: ignore[no-any-return]
                    retry.send(each)
                if had_gone:
                    raise ProtocolError(
                        INVALID_PARAMS, "The server that asked has stopped, and its call too."
                    )
                await asyncio.sleep(POLL_SECONDS)
        except asyncio.CancelledError:
            letter.retry = None
            with suppress(Unavailable):
                await self._state.post(owner, msgspec.json.encode(letter))
            raise
        except Exception as error:
            return retry.error_response(error)
        finally:
            gone.cancel()

    async def _until_gone(self, process: str) -> None:
        while not await patiently(self._state.database.has_gone, process):
            await asyncio.sleep(1)

    async def _mail(self, address: str) -> list[bytes]:
        with suppress(Unavailable):
            return await self._state.collect(address)
        return []

    async def _collect(self) -> None:
        while True:
            for body in await self._mail(self.address):
                letter = msgspec.json.decode(body, type=_Letter)
                if letter.retry:
                    self._serving[letter.reply_to] = asyncio.create_task(self._serve(letter, letter.retry))
                elif letter.reply_to in self._serving:
                    self._serving[letter.reply_to].cancel()
            await asyncio.sleep(POLL_SECONDS if self._server.suspended.is_waiting else IDLE_POLL_SECONDS)

    async def _serve(self, letter: _Letter, retry: Message) -> None:
        """Take a retry as if it had come here, and mail back its notifications and its response."""
        outbox: asyncio.Queue[Json | None] = asyncio.Queue()
        send = outbox.put_nowait
        session = self._server.runtime.session(caller=letter.caller, id=letter.conversation)
        reply = self._server.receive(retry, Peer(send), session, send)
        if isinstance(reply, asyncio.Future):
            reply.add_done_callback(lambda done: send(None if done.cancelled() else done.result()))
        else:
            send(reply)
        try:
            while message := await outbox.get():
                await patiently(self._state.post, letter.reply_to, encode(message))
                if "method" not in message:
                    break
        finally:
            del self._serving[letter.reply_to]
            if isinstance(reply, asyncio.Future):
                reply.cancel()
