"""What is remembered about each conversation, in one process."""

import time
from collections import OrderedDict
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from ferrule.core.marks import Marks
from ferrule.policy.taint import with_marks
from ferrule.runtime.locks import FairLock, Lock
from ferrule.runtime.store.protocol import DAY, IDLE_SECONDS

if TYPE_CHECKING:
    from ferrule.runtime.store.journal import Journal

MAX_RECORD_CHARACTERS = 64_000_000
_RECORD_OVERHEAD = 500


class MemoryStore:
    """A MemoryStore is the `Store` of a single process."""

    url: str | None = None
    _journal: "Journal | None" = None

    def __init__(self) -> None:
        self._marks: OrderedDict[str, tuple[Marks, float]] = OrderedDict()
        self._records: OrderedDict[tuple[str, str], str] = OrderedDict()
        self._size = 0
        self._locks: WeakValueDictionary[tuple[str, str], Lock] = WeakValueDictionary()

    async def open(self) -> None:
        pass

    async def close(self) -> None:
        if self._journal:
            self._journal.close()

    def keep_marks_across_restarts(self, server: str) -> None:
        from ferrule.runtime.store.journal import Journal

        self._journal = Journal(server)
        # The journal's times lag by up to a day.
        for conversation, mark, used in self._journal.read(time.time() - IDLE_SECONDS - DAY):
            earlier, _ = self._marks.pop(conversation, ((), used))
            self._marks[conversation] = with_marks(earlier, (mark,)), min(used + DAY, time.time())

    def lock(self, conversation: str, name: str) -> Lock:
        return self._locks.setdefault((conversation, name), FairLock())

    async def marks(self, conversation: str) -> Marks:
        return self._touch(conversation, ()) if conversation in self._marks else ()

    async def add_marks(self, conversation: str, marks: Marks) -> None:
        self._touch(conversation, marks)

    async def get(self, conversation: str, key: str) -> str | None:
        value = self._records.get((conversation, key))
        if value is not None:
            self._records.move_to_end((conversation, key))
        return value

    async def put(self, conversation: str, key: str, value: str) -> None:
        self._drop((conversation, key))
        while self._records and self._size + len(value) > MAX_RECORD_CHARACTERS:
            self._drop(next(iter(self._records)))
        self._records[conversation, key] = value
        self._size += len(value) + _RECORD_OVERHEAD

    async def forget(self, conversation: str) -> None:
        if self._marks.pop(conversation, None) and self._journal:
            self._journal.forget(conversation)
        for key in [key for key in self._records if key[0] == conversation]:
            self._drop(key)

    def _touch(self, conversation: str, new: Marks) -> Marks:
        now = time.time()
        while self._marks and next(iter(self._marks.values()))[1] < now - IDLE_SECONDS:
            self._marks.popitem(last=False)
        earlier, used = self._marks.pop(conversation, ((), now))
        marks = with_marks(earlier, new)
        if marks:
            self._marks[conversation] = marks, now
        if self._journal and (marks is not earlier or used // DAY != now // DAY):
            self._journal.write(conversation, marks)
        return marks

    def _drop(self, key: tuple[str, str]) -> None:
        if key in self._records:
            self._size -= len(self._records.pop(key)) + _RECORD_OVERHEAD
