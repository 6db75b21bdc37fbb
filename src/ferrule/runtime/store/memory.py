"""This module stores what is remembered about each conversation in the memory of one process."""

import time
from collections import OrderedDict
from contextlib import suppress
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from ferrule.core.errors import ToolError
from ferrule.core.taint import Taint
from ferrule.policy.taint import merge_taint
from ferrule.runtime.locks import FairLock, Lock
from ferrule.runtime.store.protocol import DAY, IDLE_SECONDS, caller_of

if TYPE_CHECKING:
    from ferrule.runtime.store.journal import Journal

MAX_RECORD_CHARACTERS = 64_000_000
MAX_CONVERSATIONS = 20_000
"""With a journal, memory holds the taint of this many conversations. The others' is read back when needed."""
_JOURNAL_SECONDS = IDLE_SECONDS + DAY  # The journal's times lag by up to a day.
_RECORD_OVERHEAD = 500


class _Share:
    """A _Share holds one caller's records, by conversation and key, least recently used first."""

    def __init__(self) -> None:
        self.records: OrderedDict[tuple[str, str], str] = OrderedDict()
        self.size = 0


class MemoryStore:
    """A MemoryStore is the `Store` of a single process."""

    url: str | None = None
    _journal: "Journal | None" = None
    _assumed_taint: Taint = ()
    """This is the taint of an unknown conversation. It is empty unless the journal is unreadable."""

    def __init__(self) -> None:
        self._taint: OrderedDict[str, tuple[Taint, float]] = OrderedDict()
        self._has_overflowed = False
        """This is true once the taint of some conversation is only in the journal."""
        self._shares: dict[str, _Share] = {}
        self._size = 0
        self._locks: WeakValueDictionary[tuple[str, str], Lock] = WeakValueDictionary()

    async def open(self) -> None:
        pass

    async def close(self) -> None:
        if self._journal:
            self._journal.close()

    def keep_taint_across_restarts(self, server: str) -> None:
        from ferrule.runtime.store.journal import UNKNOWN_TAINT, Journal

        self._journal = Journal(server)
        rows = self._journal.read(time.time() - _JOURNAL_SECONDS)
        if rows is None:
            self._assumed_taint = UNKNOWN_TAINT
            return
        for conversation, label, used in rows:
            earlier, _ = self._taint.pop(conversation, ((), used))
            self._taint[conversation] = merge_taint(earlier, (label,)), min(used + DAY, time.time())
        self._make_room()

    def lock(self, conversation: str, name: str) -> Lock:
        return self._locks.setdefault((conversation, name), FairLock())

    async def taint(self, conversation: str) -> Taint:
        if conversation not in self._taint and not self._has_overflowed:
            return self._assumed_taint
        return self._touch(conversation, ())

    async def add_taint(self, conversation: str, taint: Taint) -> None:
        self._touch(conversation, taint)

    async def get(self, conversation: str, key: str) -> str | None:
        share = self._shares.get(caller_of(conversation))
        if share is None or (conversation, key) not in share.records:
            return None
        share.records.move_to_end((conversation, key))
        return share.records[conversation, key]

    async def put(self, conversation: str, key: str, value: str) -> None:
        """Store a record. Room is made at the cost of whichever caller holds the most."""
        caller = caller_of(conversation)
        self._drop(caller, (conversation, key))
        while self._size > MAX_RECORD_CHARACTERS:
            largest = max(self._shares, key=lambda owner: self._shares[owner].size)
            self._drop(largest, next(iter(self._shares[largest].records)))
        size = len(value) + _RECORD_OVERHEAD
        share = self._shares.setdefault(caller, _Share())
        share.records[conversation, key] = value
        share.size += size
        self._size += size

    async def forget(self, conversation: str) -> None:
        was_in_memory = self._taint.pop(conversation, None) is not None
        if self._journal and (was_in_memory or self._has_overflowed):
            self._journal.forget(conversation)
        if self._assumed_taint:
            self._taint[conversation] = (), time.time()
        caller = caller_of(conversation)
        if caller in self._shares:
            for key in [key for key in self._shares[caller].records if key[0] == conversation]:
                self._drop(caller, key)

    def _touch(self, conversation: str, new: Taint) -> Taint:
        """Add labels to a conversation's taint, note that it is in use, and return all of its taint."""
        now = time.time()
        self._expire(now - IDLE_SECONDS)
        earlier, used = self._taint.get(conversation) or self._read_back(conversation, now)
        taint = merge_taint(earlier, new)
        if self._journal and len(taint) > len(earlier):
            self._journal.write(conversation, taint)
        elif self._journal and used // DAY != now // DAY:
            with suppress(ToolError):  # The taint is on disk already, and this only renews it.
                self._journal.write(conversation, taint)
        if taint:
            self._taint[conversation] = taint, now
            self._taint.move_to_end(conversation)
            self._make_room()
        return taint

    def _read_back(self, conversation: str, now: float) -> tuple[Taint, float]:
        """Return the taint of a conversation that is not in memory, and the time of its last use."""
        if not (self._journal and self._has_overflowed):
            return self._assumed_taint, now
        stored = self._journal.taint_of(conversation, now - _JOURNAL_SECONDS)
        return merge_taint(self._assumed_taint, stored), 0  # With this time, the journal's is renewed.

    def _make_room(self) -> None:
        """Leave to the journal the taint of the conversations that have been idle for longest."""
        while self._journal and len(self._taint) > MAX_CONVERSATIONS:
            self._taint.popitem(last=False)
            self._has_overflowed = True

    def _expire(self, cutoff: float) -> None:
        """Drop the taint of the conversations that were last used before a time."""
        while self._taint:
            _, used = next(iter(self._taint.values()))
            if used >= cutoff:
                return
            self._taint.popitem(last=False)

    def _drop(self, caller: str, key: tuple[str, str]) -> None:
        share = self._shares.get(caller)
        if share is None or key not in share.records:
            return
        size = len(share.records.pop(key)) + _RECORD_OVERHEAD
        share.size -= size
        self._size -= size
        if not share.records:
            del self._shares[caller]
