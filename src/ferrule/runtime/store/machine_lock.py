"""This module defines the scheduler's lock across the processes of one POSIX machine."""

import asyncio
import fcntl
from time import monotonic
from typing import BinaryIO

from ferrule.runtime.locks import FairLock
from ferrule.runtime.store.database import back_off


class MachineLock:
    """A MachineLock orders calls within this process, and then locks one byte of a shared file.

    A process that waits locks the next byte, the turnstile, so a stream of reads cannot starve a write.
    The system frees both bytes if the process dies.
    """

    def __init__(self, file: BinaryIO, byte: int) -> None:
        self._local = FairLock()
        self._file = file
        self._byte = byte
        self._turnstile = byte + 1
        self._holders = 0

    def acquire_nowait(self, shared: bool) -> bool:
        if not self._local.acquire_nowait(shared):
            return False
        if self._try_file_lock(shared):
            return True
        self._give_up()
        return False

    async def acquire(self, shared: bool) -> None:
        await self._local.acquire(shared)
        since = monotonic()
        try:
            while not self._try_file_lock(shared):
                await back_off(since)
        except asyncio.CancelledError:
            self._give_up()
            raise

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._set(fcntl.LOCK_UN, self._byte)
        self._local.release()

    def _try_file_lock(self, shared: bool) -> bool:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        if not (self._set(fcntl.LOCK_EX, self._turnstile) and self._set(mode, self._byte)):
            return False
        self._set(fcntl.LOCK_UN, self._turnstile)
        self._holders += 1
        return True

    def _give_up(self) -> None:
        self._set(fcntl.LOCK_UN, self._turnstile)
        self._local.release()

    def _set(self, mode: int, byte: int) -> bool:
        """Lock or unlock a byte without waiting, and return whether that succeeded."""
        if self._file.closed:  # The process is stopping, and has no lock left.
            return False
        if mode != fcntl.LOCK_UN:
            mode |= fcntl.LOCK_NB
        try:
            fcntl.lockf(self._file, mode, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True
