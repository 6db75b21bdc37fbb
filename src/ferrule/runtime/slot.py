"""This module defines `Slot`, which holds a running call's lock and keeps the clock for its timeout."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, Self

from ferrule.runtime.locks import FairLock, Lock

WIND_DOWN_SECONDS = 1
"""A writer that was cancelled or timed out keeps its lock for at most this long, while it cleans up."""
SECOND_LOCK_SECONDS = 0.25
"""A call that holds one lock waits this long for a second, where a longer wait could be a deadlock."""


class Slot:
    """A Slot is one call's permission to run now. Enter it with `async with`.

    Args:
        lock: The skill's lock, or None if the call waits for no other.
        shared: If true, the call may overlap with other calls that share the lock.
        parent: The slot of the call that made this one.
        wait: The scheduler's function that acquires the slot when its lock is busy.
    """

    def __init__(
        self,
        lock: Lock | None,
        shared: bool,
        parent: "Slot | None",
        wait: Callable[["Slot"], Awaitable[None]],
    ) -> None:
        self.shared = shared
        self.parent = parent
        self._skill_lock = lock
        self._lock = lock
        if parent and lock:
            self._lock = parent._lock_for_child(lock, shared)
        self._wait = wait
        self.has_waited = False
        self._is_held = False
        self._has_ended = False
        self._has_paused_parent = False
        self._stopping_handlers = 0
        self._pauses = 0
        self._paused_at = 0.0
        self._paused_seconds = 0.0
        self._inner_lock: FairLock | None = None
        self._children_waiting: asyncio.Lock | None = None

    async def __aenter__(self) -> Self:
        if self._lock is None:
            return self
        self._is_held = self._lock.acquire_nowait(self.shared)
        if not self._is_held:
            self.has_waited = True
            try:
                await self._wait(self)
            except BaseException:
                await self.__aexit__()
                raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._has_ended = True
        if not self._stopping_handlers:
            self._release()
        if self._has_paused_parent and self.parent:
            await self.parent._resume()

    def clock(self) -> float:
        """Return a time in seconds, which stands still while the slot is paused."""
        now = self._paused_at if self._pauses else time.monotonic()
        return now - self._paused_seconds

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """Release the locks of this call and of those above it, and stop their clocks, for a long wait."""
        self._pause()
        try:
            yield
        finally:
            await self._resume()

    def hold_until_done(self, handler: asyncio.Future[Any]) -> None:
        """Keep the lock until a cancelled writer has ended, or for `WIND_DOWN_SECONDS` if it hangs."""
        if self.shared:
            return
        slots = [slot for slot in self._chain() if slot._skill_lock is self._skill_lock]
        for slot in slots:
            slot._stopping_handlers += 1

        def stop_holding(_: object) -> None:
            while slots:
                slot = slots.pop()
                slot._stopping_handlers -= 1
                if slot._has_ended and not slot._stopping_handlers:
                    slot._release()

        handler.add_done_callback(stop_holding)
        handler.get_loop().call_later(WIND_DOWN_SECONDS, stop_holding, None)

    async def acquire(self) -> None:
        """Wait for the lock, while the calls above this one keep theirs."""
        assert self._lock
        await self._lock.acquire(self.shared)
        if self._is_held or self._has_ended or self._pauses:  # Another task changed it during the wait.
            self._lock.release()
        else:
            self._is_held = True

    async def acquire_nested(self, nested_wait_lock: Lock) -> None:
        """Wait for the lock of a nested call without ever causing a deadlock.

        A deadlock needs two calls that each hold a lock while they wait for another. So only the holder
        of the conversation's `nested_wait_lock` may do that. Any other call pauses those above it.
        """
        parent = self.parent
        assert parent
        if self._lock is parent._inner_lock or not any(slot._is_held for slot in parent._chain()):
            return await self.acquire()
        if not any(slot._lock is self._lock for slot in parent._chain()):
            # Siblings wait under the same locks, so they queue here and count as one waiter.
            parent._children_waiting = parent._children_waiting or asyncio.Lock()
            async with parent._children_waiting:
                if await _acquires_in_time(nested_wait_lock.acquire(shared=False)):
                    try:
                        return await self.acquire()
                    finally:
                        nested_wait_lock.release()
        parent._pause()
        self._has_paused_parent = True
        return await self.acquire()

    def _lock_for_child(self, lock: Lock, shared: bool) -> Lock:
        """Return the lock for a nested call. If a call above it holds `lock`, it waits only for siblings."""
        for slot in reversed(self._chain()):
            if slot._skill_lock is lock and slot._lock and not slot._has_ended:
                if slot.shared and not shared:
                    return slot._lock
                slot._inner_lock = slot._inner_lock or FairLock()
                return slot._inner_lock
        return lock

    def _chain(self) -> list["Slot"]:
        """Return the slots from the outermost call down to this one."""
        if self.parent is None:
            return [self]
        return [*self.parent._chain(), self]

    def _pause(self) -> None:
        for slot in self._chain():
            if not slot._pauses:
                slot._paused_at = time.monotonic()
                slot._release()
            slot._pauses += 1

    async def _resume(self) -> None:
        chain = self._chain()
        for slot in chain:
            slot._pauses -= 1
            if not slot._pauses:
                slot._paused_seconds += time.monotonic() - slot._paused_at
        await _acquire_all(chain)

    def _needs_lock(self) -> bool:
        return self._lock is not None and not (self._is_held or self._has_ended or self._pauses)

    def _release(self) -> None:
        if self._is_held and self._lock:
            self._is_held = False
            self._lock.release()


async def _acquire_all(chain: list[Slot]) -> None:
    """Take back the locks of a paused chain. Holding one while waiting long for another could deadlock."""
    while slots := [slot for slot in chain if slot._needs_lock()]:
        await slots[0].acquire()
        for slot in slots[1:]:
            if not await _acquires_in_time(slot.acquire()):
                for held in slots:
                    held._release()
                break


async def _acquires_in_time(acquiring: Awaitable[None]) -> bool:
    """Wait at most `SECOND_LOCK_SECONDS` for a lock, and return whether it was acquired."""
    with suppress(TimeoutError):
        async with asyncio.timeout(SECOND_LOCK_SECONDS):
            await acquiring
        return True
    return False
