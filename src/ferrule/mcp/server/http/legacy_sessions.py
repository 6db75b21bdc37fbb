"""The sessions that legacy clients open over HTTP."""

import os
import time
from collections import OrderedDict
from collections.abc import Callable

from ferrule.core.data import Json
from ferrule.core.taint import Taint
from ferrule.core.verdict import Caller
from ferrule.mcp.server.connection import Connection
from ferrule.mcp.server.handover import HANDOVER_SECONDS
from ferrule.mcp.server.http.exchange import Exchange, HttpError
from ferrule.runtime.runtime import BaseRuntime

MAX_SESSIONS = 10_000
IDLE_SECONDS = 24 * 3600
INHERIT_SECONDS = 15 * 60


class LegacySession(Connection):
    on_close: Callable[[], None] | None = None
    has_inherited = False
    """It started with the marks of its client's last session."""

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
    """LegacySessions are kept in the order of their last use, both in all and for each caller."""

    def __init__(self) -> None:
        self.all: OrderedDict[str, LegacySession] = OrderedDict()
        self._by_owner: dict[str, OrderedDict[str, LegacySession]] = {}

    def add(self, session: LegacySession) -> None:
        while self.all and self._has_expired(oldest := next(iter(self.all.values()))):
            self.remove(oldest)
        if len(self.all) >= MAX_SESSIONS:  # Clients seldom end their sessions.
            spare = self._spare_for(session.owner)
            if spare is None:
                session.close()
                raise HttpError(503, f"The server already has {MAX_SESSIONS} sessions.")
            self.remove(spare)
        self.all[session.id] = session
        self._by_owner.setdefault(session.owner, OrderedDict())[session.id] = session

    def find(self, id: str, caller: Caller) -> LegacySession | None:
        session = self.all.get(id)
        if session is None or session.owner != caller.id or self._has_expired(session):
            return None
        session.used = time.monotonic()
        self.all.move_to_end(id)
        self._by_owner[session.owner].move_to_end(id)
        return session

    def remove(self, session: LegacySession) -> None:
        if self.all.pop(session.id, None) is None:
            return
        del self._by_owner[session.owner][session.id]
        if not self._by_owner[session.owner]:
            del self._by_owner[session.owner]
        session.close()

    def _spare_for(self, owner: str) -> LegacySession | None:
        """Return a session of whoever has the most. A busy one goes only for a caller who has far fewer."""
        own = self._by_owner.get(owner, OrderedDict())
        largest = max(self._by_owner.values(), key=len)
        is_unfair = len(largest) > len(own) + 1
        for session in (largest if is_unfair else own).values():
            if not session.is_busy:
                return session
        return next(iter(largest.values())) if is_unfair else None

    def _has_expired(self, session: LegacySession) -> bool:
        return time.monotonic() - session.used > IDLE_SECONDS and not session.is_busy


class TaintRecord:
    """A TaintRecord holds for a while the marks of sessions that have ended, for those that follow them."""

    def __init__(self, runtime: BaseRuntime, caller: Caller, client_name: str | None = None) -> None:
        """Without a client's name, it is for all of the caller's next sessions.

        A client that finds its session gone, after a restart or a long pause, starts another while its model
        still has what was read. Nothing says which of the caller's next sessions that is.
        """
        id = "estate" if client_name is None else f"handover:{client_name}"
        self._conversation = runtime.session(caller=caller, id=id).conversation
        self._seconds = INHERIT_SECONDS if client_name is None else HANDOVER_SECONDS

    async def add(self, taint: Taint) -> None:
        if taint:
            if not await self._is_recent():
                await self.clear()
            await self._conversation.inherit_taint(taint)
            await self._conversation.records("estate").put("opened", str(time.time()))

    async def taint(self) -> Taint:
        return await self._conversation.taint() if await self._is_recent() else ()

    async def clear(self) -> None:
        await self._conversation.forget()

    async def _is_recent(self) -> bool:
        added_at = await self._conversation.records("estate").get("opened")
        return added_at is not None and time.time() - float(added_at) < self._seconds
