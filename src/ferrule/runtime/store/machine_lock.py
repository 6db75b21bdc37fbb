"""The scheduler's lock, held across the processes of one machine. POSIX only."""

import asyncio
import fcntl
from time import monotonic
from typing import BinaryIO

from ferrule.runtime.locks import FairLock
from ferrule.runtime.store.database import pause


class MachineLock:
    """Takes turns within this process, and then locks one byte of a file that all the processes have.

    A process that waits holds the next byte, the gate, so a stream of reads cannot starve a write.
    The system frees both if the process dies.
    """

    def __init__(self, file: BinaryIO, byte: int) -> None:
        self._local = FairLock()
        self._file, self._byte = file, byte
        self._inside = 0

    def acquire_nowait(self, shared: bool) -> bool:
        if not self._local.acquire_nowait(shared):
            return False
        if self._enter(shared):
            return True
        self._give_up()
        return False

    async def acquire(self, shared: bool) -> None:
        await self._local.acquire(shared)
        since = monotonic()
        try:
            while not self._enter(shared):
                await pause(since)
        except asyncio.CancelledError:
            self._give_up()
            raise

    def release(self) -> None:
        self._inside -= 1
        if not self._inside:
            self._set(fcntl.LOCK_UN, self._byte)
        self._local.release()

    def _enter(self, shared: bool) -> bool:
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        if not (self._set(fcntl.LOCK_EX, self._byte + 1) and self._set(mode, self._byte)):
            return False
        self._set(fcntl.LOCK_UN, self._byte + 1)
        self._inside += 1
        return True

    def _give_up(self) -> None:
        self._set(fcntl.LOCK_UN, self._byte + 1)
        self._local.release()

    def _set(self, mode: int, byte: int) -> bool:
        if self._file.closed:  # The process is stopping, and has no lock left.
            return False
        try:
            fcntl.lockf(self._file, mode if mode == fcntl.LOCK_UN else mode | fcntl.LOCK_NB, 1, byte)
        except (BlockingIOError, PermissionError):
            return False
        return True
