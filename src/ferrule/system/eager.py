"""Starting a coroutine at once, and paying for a task only if it has to wait.

Python 3.12's eager tasks do this, but 3.11 lacks them, and they build a task for every call. Here a
spare task lends its identity to each coroutine's first step, so `asyncio.timeout` and cancel scopes
work as usual. It is used up only by a coroutine that suspends, which it then carries to the end.
"""

import asyncio
from asyncio import _enter_task, _leave_task
from collections.abc import Callable, Coroutine, Generator
from contextvars import Context, copy_context
from typing import Any, TypeVar

T = TypeVar("T")


class Started(asyncio.Task[T]):
    """A coroutine that `Starter.start` could not finish at once."""


class Starter:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._spares: list[_Carrier] = []

    def is_here(self) -> bool:
        """Whether the caller is running on this loop."""
        return asyncio._get_running_loop() is self.loop

    def soon(self, function: Callable[..., object], *arguments: Any) -> None:
        """Have the loop's thread call a function, from any thread."""
        if self.is_here():
            function(*arguments)
        else:
            self.loop.call_soon_threadsafe(function, *arguments)

    def start(self, coroutine: Coroutine[Any, Any, T]) -> T | Started[T]:
        """Run a coroutine until it returns, raises or first suspends, in a context of its own."""
        loop, context = self.loop, copy_context()
        carrier = self._spares.pop() if self._spares else _Carrier(loop)
        while carrier.task.cancelling():
            carrier = _Carrier(loop)
        outer = asyncio.current_task(loop)
        if outer:
            _leave_task(loop, outer)
        _enter_task(loop, carrier.task)
        try:
            awaited = context.run(coroutine.send, None)
        except StopIteration as finished:
            self._spares.append(carrier)
            return finished.value  # type: ignore[no-any-return]
        except BaseException:
            self._spares.append(carrier)
            raise
        finally:
            _leave_task(loop, carrier.task)
            if outer:
                _enter_task(loop, outer)
        return carrier.take(coroutine, context, awaited)

    async def close(self) -> None:
        spares, self._spares = [carrier.task for carrier in self._spares], []
        for task in spares:
            task.cancel()
        await asyncio.gather(*spares, return_exceptions=True)


class _Carrier(Coroutine[Any, Any, Any]):
    """The body of a spare task. It idles until it is handed a coroutine that has taken its first step."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._coroutine: Coroutine[Any, Any, Any] | None = None
        self._awaited: Any = loop.create_future()
        self.task: Started[Any] = Started(self, loop=loop)

    def take(self, coroutine: Coroutine[Any, Any, Any], context: Context, awaited: Any) -> Started[Any]:
        if awaited is not None:
            awaited._asyncio_future_blocking = False  # As a task does with each future that it is given.
        idle, self._awaited = self._awaited, awaited
        self._coroutine, self._context = coroutine, context
        if not idle.done():
            idle.set_result(None)
        task = self.task
        del self.task  # As a cycle, the two would keep each result until the garbage collector ran.
        return task

    def send(self, value: Any) -> Any:
        if self._awaited is not None and not self._awaited.done():
            return self._hand_over()
        self._awaited = None
        return self._context.run(self._coroutine.send, value)  # type: ignore[union-attr]

    def throw(self, error: Any, *_: Any) -> Any:
        if self._coroutine is None:
            raise error
        if self._awaited is not None and self._awaited.cancel() and not self._awaited.done():
            return self._hand_over()  # It waits for a task, which now has to wind down.
        self._awaited = None
        return self._context.run(self._coroutine.throw, error)

    def _hand_over(self) -> Any:
        awaited = self._awaited
        awaited._asyncio_future_blocking = True
        if self._coroutine is not None:
            self._awaited = None
        return awaited

    def close(self) -> None:
        if self._coroutine:
            self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        raise TypeError("Only its task runs it.")
