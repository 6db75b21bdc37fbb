"""The sessions that legacy clients open over HTTP."""

import asyncio
import os
import time
from collections import OrderedDict

from ferrule.core.data import Json
from ferrule.core.verdict import Caller
from ferrule.mcp.http.exchange import Exchange, HttpError
from ferrule.mcp.request import Peer
from ferrule.runtime.state import memory as state

MAX_SESSIONS = 10_000
IDLE_SECONDS = 24 * 3600


class LegacySession(Peer):
    def __init__(self, caller: Caller, prefix: str = "") -> None:
        super().__init__(self._to_stream)
        self.id = prefix + os.urandom(16).hex()
        self.owner = caller.id
        self.used = time.monotonic()
        self._stream: tuple[Exchange, asyncio.Future[Json]] | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self._stream)

    async def stream(self, exchange: Exchange) -> None:
        """Carry changes on a GET. A newer one replaces it, since each message goes on one stream only."""
        self.end_stream()
        self._stream = stream = exchange, asyncio.get_running_loop().create_future()
        try:
            await exchange.follow(stream[1], streaming=True)
        finally:
            self.used = time.monotonic()
            self._stream = None if self._stream is stream else self._stream

    def end_stream(self) -> None:
        if self._stream:
            self._stream[1].cancel()

    def close(self) -> None:
        self.end_stream()
        super().close()

    def _to_stream(self, message: Json) -> None:
        if self._stream:
            self._stream[0].send(message)


class LegacySessions:
    def __init__(self) -> None:
        self.all: OrderedDict[str, LegacySession] = OrderedDict()

    def add(self, session: LegacySession) -> None:
        while self.all and self._has_expired(oldest := next(iter(self.all.values()))):
            self.remove(oldest)
        if len(self.all) >= MAX_SESSIONS:
            # Clients seldom end their sessions. Room is made among the caller's own, never another's.
            own = (each for each in self.all.values() if each.owner == session.owner and not each.is_busy)
            spare = min(own, key=lambda each: each.is_marked, default=None)
            if spare is None:
                session.close()
                raise HttpError(503, f"The server already has {MAX_SESSIONS} sessions.")
            self.remove(spare)
        self.all[session.id] = session

    def find(self, id: bytes | None, caller: Caller) -> LegacySession:
        if id is None:
            raise HttpError(400, "Send the Mcp-Session-Id header that `initialize` gave.")
        session = self.all.get(id.decode("latin-1"))
        if session is None or session.owner != caller.id or self._has_expired(session):
            raise HttpError(404, "The session has ended. Start another with `initialize`.")
        session.used = time.monotonic()
        self.all.move_to_end(session.id)
        return session

    def remove(self, session: LegacySession) -> None:
        self.all.pop(session.id).close()

    def _has_expired(self, session: LegacySession) -> bool:
        # Its client would start another, with no marks, while the model still has what was read.
        limit = state.IDLE_SECONDS if session.is_marked else IDLE_SECONDS
        return time.monotonic() - session.used > limit and not session.is_busy
