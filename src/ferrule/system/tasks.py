"""This module has small helpers for asyncio's tasks and futures."""

import asyncio
import inspect
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
ARE_TASKS_EAGER = sys.version_info >= (3, 12)


def start_task(coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> asyncio.Task[T]:
    """Start a task. From Python 3.12 on it runs at once, and one that never waits is done on return."""
    if sys.version_info >= (3, 12):
        return asyncio.Task(coroutine, loop=loop, eager_start=True)
    return asyncio.Task(coroutine, loop=loop)


def resolve_future(future: asyncio.Future[T], value: T) -> None:
    """Give a future its result, unless it is done or whoever waited for it has gone."""
    if not future.done():
        future.set_result(value)


async def maybe_await(value: Any) -> Any:
    """Return what a user's function returned, whether that function is async or not."""
    if inspect.isawaitable(value):
        return await value
    return value
