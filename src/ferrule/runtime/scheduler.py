"""Which calls run together: read-only, concurrency-safe neighbours. Any other call runs alone."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from itertools import groupby
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
MAX_TOGETHER = 64
LINGER_SECONDS = 1


def batches(items: Iterable[T], is_shared: Callable[[T], bool]) -> Iterator[list[T]]:
    """What runs together, in order. Nothing behind an item that runs alone is read until that is done."""
    for together, neighbours in groupby(items, is_shared):
        if together:
            yield [*neighbours]
        else:
            yield from ([each] for each in neighbours)


class Lock(Protocol):
    """A reader-writer lock. Those that reach other processes have a `FairLock` inside."""

    def take(self, shared: bool) -> bool:
        """Take the lock if that needs no wait."""

    async def wait(self, shared: bool) -> None: ...

    def release(self) -> None: ...


class FairLock:
    """A lock that serves in order of arrival, so a read never overtakes a write."""

    def __init__(self) -> None:
        self._holders = 0
        self._shared = False
        self._queue: deque[tuple[bool, asyncio.Future[None]]] = deque()

    def take(self, shared: bool) -> bool:
        return not self._queue and self._admit(shared)

    async def wait(self, shared: bool) -> None:
        if self.take(shared):
            return
        ticket = asyncio.get_running_loop().create_future()
        self._queue.append((shared, ticket))
        try:
            await ticket
        except asyncio.CancelledError:
            self._holders -= not ticket.cancelled()
            self._wake()
            raise

    def release(self) -> None:
        self._holders -= 1
        if self._queue:
            self._wake()

    def _admit(self, shared: bool) -> bool:
        if self._holders and not (shared and self._shared and self._holders < MAX_TOGETHER):
            return False
        self._holders += 1
        self._shared = shared
        return True

    def _wake(self) -> None:
        while self._queue:
            shared, ticket = self._queue[0]
            if not ticket.cancelled():
                if not self._admit(shared):
                    return
                ticket.set_result(None)
            self._queue.popleft()


class Locks(dict[str, Lock]):
    """One conversation's locks, by name."""

    def __init__(self, conversation: str, new_lock: Callable[[str, str], Lock]) -> None:
        self.nested_waits: set[Turn] = set()
        self._conversation, self._new_lock = conversation, new_lock

    def __missing__(self, name: str) -> Lock:
        return self.setdefault(name, self._new_lock(self._conversation, name))


class Turn:
    """One call's hold on a lock, and the clock that its timeout runs on."""

    _held = False
    _over = False
    _away = 0
    _stopped_at = 0.0
    _excused = 0.0
    _inner: FairLock | None = None

    def __init__(self, lock: Lock, shared: bool, parent: "Turn | None" = None) -> None:
        self._lock = self._skill_lock = lock
        self._shared = shared
        self._parent = parent

    def take(self) -> bool:
        if self._parent:
            self._lock = self._parent._lend(self._skill_lock, self._shared)
        self._held = self._lock.take(self._shared)
        return self._held

    def could_deadlock(self, nested_waits: set["Turn"]) -> bool:
        """Whether a nested call cannot safely wait while those above it keep their locks."""
        return bool(nested_waits) or any(each._lock is self._lock for each in self._chain()[:-1])

    async def wait(self, nested_waits: set["Turn"]) -> None:
        if self._parent:
            nested_waits.add(self)
        try:
            await self._acquire()
        finally:
            nested_waits.discard(self)

    def end(self) -> None:
        self._over = True
        self._release()

    def linger(self, handler: asyncio.Future[Any]) -> None:
        """Keep the lock for a writer that was given up on while it winds down, but not for one that hangs."""
        if self._held and not self._shared:
            self._held = False
            remnant = Turn(self._lock, shared=False)
            remnant._held = True
            handler.add_done_callback(lambda _: remnant.end())
            handler.get_loop().call_later(LINGER_SECONDS, remnant.end)

    def clock(self) -> float:
        """Seconds, which stand still while the call is aside."""
        return (self._stopped_at if self._away else time.monotonic()) - self._excused

    @asynccontextmanager
    async def aside(self) -> AsyncIterator[None]:
        """Let others run, and stop the clock, while this call and those above it wait for a person."""
        chain = self._chain()
        for turn in chain:
            if not turn._away:
                turn._stopped_at = time.monotonic()
                turn._release()
            turn._away += 1
        try:
            yield
        finally:
            for turn in chain:
                turn._away -= 1
                if not turn._away:
                    turn._excused += time.monotonic() - turn._stopped_at
            for turn in chain:
                if not (turn._away or turn._over):
                    await turn._acquire()

    def _chain(self) -> list["Turn"]:
        return [*self._parent._chain(), self] if self._parent else [self]

    def _lend(self, lock: Lock, shared: bool) -> Lock:
        """The lock for a nested call. Under a hold that covers it, it takes turns only with its siblings."""
        for turn in reversed(self._chain()):
            if turn._skill_lock is lock and not turn._over:
                if turn._shared and not shared:
                    return turn._lock
                turn._inner = turn._inner or FairLock()
                return turn._inner
        return lock

    async def _acquire(self) -> None:
        await self._lock.wait(self._shared)
        if self._held or self._over or self._away:
            self._lock.release()
        else:
            self._held = True

    def _release(self) -> None:
        if self._held:
            self._held = False
            self._lock.release()
