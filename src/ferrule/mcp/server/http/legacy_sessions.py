"""The sessions that legacy clients open over HTTP."""

import asyncio
import os
import time
from collections import OrderedDict

from ferrule.core.data import Json
from ferrule.core.verdict import Caller
from ferrule.mcp.server.http.exchange import Exchange, HttpError
from ferrule.mcp.server.request import Peer
from ferrule.runtime.session import Session

MAX_SESSIONS = 10_000
IDLE_SECONDS = 24 * 3600
INHERIT_SECONDS = 15 * 60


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
            spare = next(own, None)
            if spare is None:
                session.close()
                raise HttpError(503, f"The server already has {MAX_SESSIONS} sessions.")
            self.remove(spare)
        self.all[session.id] = session

    def find(self, id: str, caller: Caller) -> LegacySession | None:
        session = self.all.get(id)
        if session is None or session.owner != caller.id or self._has_expired(session):
            return None
        session.used = time.monotonic()
        self.all.move_to_end(id)
        return session

    def remove(self, session: LegacySession) -> None:
        self.all.pop(session.id).close()

    def _has_expired(self, session: LegacySession) -> bool:
        return time.monotonic() - session.used > IDLE_SECONDS and not session.is_busy


async def bequeath(ended: Session, estate: Session) -> None:
    """Leave the marks of a session that its client has just found gone, after a restart or a long pause.

    That client starts another, while its model still has what was read. Nothing says which of the
    caller's next sessions that is, so for a while they all inherit.
    """
    if marks := await ended.marks():
        if not await _is_open(estate):
            await estate.reset()
        await estate.runtime.state.add_marks(estate.key, marks)
        await estate.records("estate").put("opened", str(time.time()))


async def inherit(new: Session, estate: Session) -> None:
    if await _is_open(estate):
        await new.runtime.state.add_marks(new.key, await estate.marks())


async def _is_open(estate: Session) -> bool:
    opened = await estate.records("estate").get("opened")
    return opened is not None and time.time() - float(opened) < INHERIT_SECONDS
