"""Keep the table of the sessions that legacy clients have opened over HTTP."""

import os
import time
from collections import OrderedDict
from collections.abc import Callable

from ferrule.core.data import Json
from ferrule.core.verdict import Caller
from ferrule.mcp.server.connection import Connection
from ferrule.mcp.server.http.exchange import Exchange, HttpError

MAX_SESSIONS = 10_000
IDLE_SECONDS = 24 * 3600


def conversation_id_of(session_id: str) -> str:
    return f"session:{session_id}"


class LegacySession(Connection):
    """A LegacySession is the connection of a legacy client, which lasts over many HTTP requests."""

    on_close: Callable[[], None] | None = None
    has_inherited_taint = False
    """This is true if the session started with the taint of its client's last session."""

    def __init__(self, caller: Caller, prefix: str = "") -> None:
        super().__init__(self._send_on_stream)
        self.id = prefix + os.urandom(16).hex()
        self.conversation_id = conversation_id_of(self.id)
        self.owner = caller.id
        self.last_used = time.monotonic()
        self._stream: Exchange | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self.running or self._stream)

    async def stream(self, exchange: Exchange) -> None:
        """Send notifications in response to a GET. A newer GET ends it, as MCP sends each on one stream."""
        self.end_stream()
        self._stream = exchange
        try:
            await exchange.deliver(as_stream=True)
        finally:
            self.last_used = time.monotonic()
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

    def _send_on_stream(self, message: Json) -> None:
        if self._stream:
            self._stream.send(message)


class LegacySessions:
    """LegacySessions are kept in the order of their last use, both overall and for each caller."""

    def __init__(self) -> None:
        self.all: OrderedDict[str, LegacySession] = OrderedDict()
        self._by_owner: dict[str, OrderedDict[str, LegacySession]] = {}

    def add(self, session: LegacySession) -> None:
        self._remove_expired()
        if len(self.all) >= MAX_SESSIONS:  # Clients seldom end their sessions.
            evicted = self._session_to_evict(session.owner)
            if evicted is None:
                session.close()
                raise HttpError(503, f"The server already has {MAX_SESSIONS} sessions.")
            self.remove(evicted)
        self.all[session.id] = session
        self._by_owner.setdefault(session.owner, OrderedDict())[session.id] = session

    def find(self, id: str, caller: Caller) -> LegacySession | None:
        session = self.all.get(id)
        if session is None or session.owner != caller.id or self._has_expired(session):
            return None
        session.last_used = time.monotonic()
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

    def _remove_expired(self) -> None:
        while self.all:
            oldest = next(iter(self.all.values()))
            if not self._has_expired(oldest):
                return
            self.remove(oldest)

    def _session_to_evict(self, owner: str) -> LegacySession | None:
        """Return a session to end, so that a caller can start one. It comes from whoever has the most."""
        own_sessions = self._by_owner.get(owner, OrderedDict())
        largest_group = max(self._by_owner.values(), key=len)
        other_has_more = len(largest_group) > len(own_sessions) + 1
        candidates = largest_group if other_has_more else own_sessions
        for session in candidates.values():
            if not session.is_busy:
                return session
        if other_has_more:  # A busy session is ended only to make room for a caller who has fewer.
            return next(iter(largest_group.values()))
        return None

    def _has_expired(self, session: LegacySession) -> bool:
        return time.monotonic() - session.last_used > IDLE_SECONDS and not session.is_busy
