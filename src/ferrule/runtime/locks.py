"""This module defines the reader-writer locks that put a conversation's calls in order."""

import asyncio
from collections import deque
from typing import Protocol


class Lock(Protocol):
    """A Lock is held by any number of shared holders, or by one exclusive holder."""

    def acquire_nowait(self, shared: bool) -> bool:
        """Take the lock if that needs no wait, and return whether it was taken."""

    async def acquire(self, shared: bool) -> None: ...

    def release(self) -> None: ...


class FairLock:
    """A FairLock serves the calls of one process in order of arrival, so a read never overtakes a write."""

    def __init__(self) -> None:
        self._holders = 0
        self._is_shared = False
        self._waiters: deque[tuple[bool, asyncio.Future[None]]] = deque()

    def acquire_nowait(self, shared: bool) -> bool:
        return not self._waiters and self._admit(shared)

    async def acquire(self, shared: bool) -> None:
        if self.acquire_nowait(shared):
            return
        admitted = asyncio.get_running_loop().create_future()
        self._waiters.append((shared, admitted))
        try:
            await admitted
        except asyncio.CancelledError:
            if not admitted.cancelled():  # The lock was handed over just before the cancellation.
                self._holders -= 1
            self._wake_waiters()
            raise

    def release(self) -> None:
        self._holders -= 1
        if self._waiters:
            self._wake_waiters()

    def _admit(self, shared: bool) -> bool:
        if self._holders and not (shared and self._is_shared):
            return False
        self._holders += 1
        self._is_shared = shared
        return True

    def _wake_waiters(self) -> None:
        while self._waiters:
            shared, admitted = self._waiters[0]
            if not admitted.cancelled():
                if not self._admit(shared):
                    return
                admitted.set_result(None)
            self._waiters.popleft()
