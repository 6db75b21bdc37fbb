"""What is remembered about each conversation, in one process."""

import time
from collections import OrderedDict
from typing import TYPE_CHECKING

from ferrule.policy.taint import Marks, with_marks
from ferrule.runtime.scheduler import FairLock, Lock

if TYPE_CHECKING:
    from ferrule.runtime.store.database import Database
    from ferrule.runtime.store.journal import Journal

DAY = 24 * 3600
IDLE_SECONDS = 30 * DAY
MAX_RECORD_CHARACTERS = 64_000_000
_RECORD_OVERHEAD = 500


class State:
    """Conversations' marks and records, in this process's memory.

    Records (grants, stored results, files read) may be forgotten, which costs at most a prompt or a
    second read. Forgetting marks would open the gate, so they go only when their conversation is long idle.
    """

    url: str | None = None
    """The database that replicas share, if there is one."""
    database: "Database | None" = None
    _journal: "Journal | None" = None

    def __init__(self) -> None:
        self._marks: OrderedDict[str, tuple[Marks, float]] = OrderedDict()
        self._records: OrderedDict[tuple[str, str], str] = OrderedDict()
        self._size = 0

    async def open(self) -> None:
        pass

    async def close(self) -> None:
        if self._journal:
            self._journal.close()

    def outlast_restarts(self, server: str) -> None:
        """Take up the marks that an earlier process of a server left, and leave them for the next."""
        from ferrule.runtime.store.journal import Journal

        self._journal = Journal(server)
        # The journal's times lag by up to a day.
        for conversation, mark, used in self._journal.read(time.time() - IDLE_SECONDS - DAY):
            earlier, _ = self._marks.pop(conversation, ((), used))
            self._marks[conversation] = with_marks(earlier, (mark,)), min(used + DAY, time.time())

    def new_lock(self, conversation: str, name: str) -> Lock:
        """A lock that reaches as far as the state does."""
        return self.database.new_lock(conversation, name) if self.database else FairLock()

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


class Records:
    """One kind of record, for one conversation."""

    def __init__(self, state: State, conversation: str, kind: str) -> None:
        self._state, self._conversation, self._kind = state, conversation, kind

    async def get(self, key: str) -> str | None:
        return await self._state.get(self._conversation, f"{self._kind}:{key}")

    async def put(self, key: str, value: str) -> None:
        await self._state.put(self._conversation, f"{self._kind}:{key}", value)
