"""Run work on one file: in a thread if the file is large, and under a lock if the work changes it."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import TypeVar

from ferrule import ToolError
from ferrule.workspace.paths import Place

T = TypeVar("T")

SMALL_BYTES = 200_000
LOCK_SECONDS = 10
_changing = threading.Lock()


async def run_sized(place: Place, work: Callable[[], T]) -> T:
    """Run `work` in a thread, unless the file is so small that switching threads would take longer."""
    try:
        is_small = os.lstat(place.path).st_size < SMALL_BYTES
    except OSError:
        is_small = False
    return work() if is_small else await asyncio.to_thread(work)


@asynccontextmanager
async def locked(place: Place) -> AsyncIterator[None]:
    """Lock out other calls and processes, from the check of a file until its new fingerprint is stored."""
    for _ in range(LOCK_SECONDS * 100):
        with ExitStack() as stack:
            if _lock(os.path.dirname(place.path), stack):
                yield
                return
        await asyncio.sleep(0.01)
    raise ToolError(f"Another process holds a lock on the folder of {place.name}.")


def _lock(folder: str, stack: ExitStack) -> bool:
    """Try to lock a folder, and return whether to proceed.

    The lock is on the folder because the file itself is about to be replaced.
    """
    if sys.platform == "win32":
        return _changing.acquire(blocking=False) and bool(stack.callback(_changing.release))
    import fcntl

    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # There is nothing to wait for if the folder does not exist or the file system has no locks.
        return not isinstance(error, BlockingIOError)
    return True
