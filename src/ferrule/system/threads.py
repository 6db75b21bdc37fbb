"""This module runs blocking functions in threads.

A thread cannot be stopped, so a fixed pool would fill with hung calls and hold up the exit. These
threads are made on demand, reused while there is work, and left behind at exit.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ferrule.system.tasks import resolve_future

T = TypeVar("T")
IDLE_SECONDS = 30

_idle: list[SimpleQueue[Any]] = []
"""These are the inboxes of the threads that wait for work."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # A forked child has none of its parent's threads.


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a thread, with the caller's context variables, and return its result."""
    future = asyncio.get_running_loop().create_future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_work, args=(inbox,), name="ferrule-tool", daemon=True).start()
    inbox.put((future, copy_context(), function, arguments))
    # A future cannot hold StopIteration or SystemExit, so errors come back as values.
    value, error = await future
    if error:
        raise error
    return value  # type: ignore[no-any-return]


def _work(inbox: SimpleQueue[Any]) -> None:
    while True:
        try:
            _run(inbox, *inbox.get(timeout=IDLE_SECONDS))
        except Empty:
            with suppress(ValueError):  # If the inbox is not idle any more, work is on its way.
                _idle.remove(inbox)
                return


def _run(
    inbox: SimpleQueue[Any], future: asyncio.Future[Any], context: Any, function: Any, arguments: Any
) -> None:
    try:
        outcome: tuple[Any, BaseException | None] = context.run(function, *arguments), None
    except BaseException as error:
        outcome = None, error
    _idle.append(inbox)
    with suppress(RuntimeError):  # The loop closed while the function ran.
        future.get_loop().call_soon_threadsafe(resolve_future, future, outcome)
