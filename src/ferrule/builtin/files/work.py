"""Run work on one file: in a thread if the file is large, and under a lock if the work changes it."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import TypeVar

from ferrule import ToolError
from ferrule.system.threads import in_thread
from ferrule.workspace.paths import Place

T = TypeVar("T")

SMALL_BYTES = 200_000
LOCK_SECONDS = 10
RETRY_SECONDS = 0.01
_windows_lock = threading.Lock()


async def run_sized(place: Place, work: Callable[[], T]) -> T:
    """Run `work` in a thread, unless the file is so small that switching threads would take longer."""
    try:
        is_small = os.lstat(place.path).st_size < SMALL_BYTES
    except OSError:
        is_small = False
    return work() if is_small else await in_thread(work)


@asynccontextmanager
async def locked(place: Place) -> AsyncIterator[None]:
    """Lock out other calls and processes, from the check of a file until its new fingerprint is stored."""
    for _ in range(round(LOCK_SECONDS / RETRY_SECONDS)):
        with ExitStack() as stack:
            if _try_lock(os.path.dirname(place.path), stack):
                yield
                return
        await asyncio.sleep(RETRY_SECONDS)
    raise ToolError(f"Another process holds a lock on the folder of {place.name}.")


def _try_lock(folder: str, stack: ExitStack) -> bool:
    """Try to lock a folder, and return whether to proceed.

    The lock is on the folder because the file itself is about to be replaced.
    """
    if sys.platform == "win32":
        is_acquired = _windows_lock.acquire(blocking=False)
        if is_acquired:
            stack.callback(_windows_lock.release)
        return is_acquired
    import fcntl

    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # There is nothing to wait for if the folder does not exist or the file system has no locks.
        return not isinstance(error, BlockingIOError)
    return True
