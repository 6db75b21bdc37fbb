"""Starting and waiting for asyncio tasks at low cost."""

import asyncio
import inspect
import sys
from collections.abc import Coroutine
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")


def start_task(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> asyncio.Task[T]:
    """Start a task. From Python 3.12 on it runs at once, and one that never waits is done on return."""
    if sys.version_info >= (3, 12):
        return asyncio.Task(coroutine, loop=loop, eager_start=True)
    return asyncio.Task(coroutine, loop=loop)


def settle(future: asyncio.Future[T], value: T) -> None:
    """Give a future its result, unless it is done or whoever waited for it has gone."""
    if not future.done():
        future.set_result(value)


async def wait_until_done(future: asyncio.Future[Any], seconds: float | None) -> None:
    """Wait for one future or a timeout, and cancel nothing. This is a lighter `asyncio.wait`."""
    loop = future.get_loop()
    waiter = loop.create_future()
    wake = partial(settle, waiter)
    future.add_done_callback(wake)
    timer = None if seconds is None else loop.call_later(seconds, wake, None)
    try:
        await waiter
    finally:
        future.remove_done_callback(wake)
        if timer:
            timer.cancel()


async def maybe_await(value: Any) -> Any:
    """Return what a user's function returned, whether that function is async or not."""
    if inspect.isawaitable(value):
        return await value
    return value
