"""The sessions that legacy clients open over HTTP."""

import os
import time
from collections import OrderedDict
from collections.abc import Callable

from ferrule.core.data import Json
from ferrule.core.verdict import Caller
from ferrule.mcp.server.connection import Connection
from ferrule.mcp.server.http.exchange import Exchange, HttpError
from ferrule.runtime.session import Session

MAX_SESSIONS = 10_000
IDLE_SECONDS = 24 * 3600
INHERIT_SECONDS = 15 * 60


class LegacySession(Connection):
    on_close: Callable[[], None] | None = None

    def __init__(self, caller: Caller, prefix: str = "") -> None:
        super().__init__(self._to_stream)
        self.id = prefix + os.urandom(16).hex()
        self.owner = caller.id
        self.used = time.monotonic()
        self._stream: Exchange | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self._stream)

    async def stream(self, exchange: Exchange) -> None:
        """Carry changes on a GET. A newer one replaces it, since each message goes on one stream only."""
        self.end_stream()
        self._stream = exchange
        try:
            await exchange.deliver(as_stream=True)
        finally:
            self.used = time.monotonic()
            if self._stream is exchange:
                self._stream = None

    def end_stream(self) -> None:
        if self._stream:
            self._stream.finish(None)

    def close(self) -> None:
        self.end_stream()
        super().close()
        if self.on_close:
            self.on_close()

    def _to_stream(self, message: Json) -> None:
        if self._stream:
            self._stream.send(message)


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


async def carry_over_taint(ended: Session, caller_record: Session) -> None:
    """Keep the marks of a session that its client has just found gone, after a restart or a long pause.

    That client starts another, while its model still has what was read. Nothing says which of the
    caller's next sessions that is, so for a while they all inherit the marks.
    """
    if marks := await ended.marks():
        if not await _is_recent(caller_record):
            await caller_record.reset()
        await caller_record.conversation.add_marks(marks)
        await caller_record.conversation.records("estate").put("opened", str(time.time()))


async def inherit_taint(new: Session, caller_record: Session) -> None:
    if await _is_recent(caller_record):
        await new.conversation.add_marks(await caller_record.marks())


async def _is_recent(caller_record: Session) -> bool:
    carried_at = await caller_record.conversation.records("estate").get("opened")
    return carried_at is not None and time.time() - float(carried_at) < INHERIT_SECONDS
