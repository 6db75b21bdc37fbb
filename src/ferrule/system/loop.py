"""This module makes and runs Ferrule's event loop, and reaches it from other threads."""

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def run(main: Coroutine[Any, Any, T]) -> T:
    """Do as `asyncio.run` does, but let nothing that a tool left behind stop the loop or hold up the exit."""
    loop = new_loop()
    task = loop.create_task(main)
    try:
        while not task.done():
            try:
                loop.run_until_complete(task)
            except SystemExit:
                continue  # A tool's own task raised it, and the tool gets it as that task's error.
            except KeyboardInterrupt:
                task.cancel()
                loop.run_until_complete(asyncio.wait([task]))
                raise
        return task.result()
    finally:
        loop.run_until_complete(_cancel_other_tasks())
        loop.close()


async def _cancel_other_tasks() -> None:
    """Cancel the tasks that are left on a loop, and give them a moment to clean up."""
    leftover_tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for leftover in leftover_tasks:
        leftover.cancel()
    if leftover_tasks:
        await asyncio.wait(leftover_tasks, timeout=0.2)


class LoopHandle:
    """A LoopHandle reaches the loop on which it was made, from any thread."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()

    def is_current(self) -> bool:
        """Return whether the caller is running on this loop."""
        try:
            return asyncio.get_running_loop() is self.loop
        except RuntimeError:
            return False

    def call(self, function: Callable[..., object], *arguments: Any) -> None:
        """Call a function on the loop's thread: at once if this is that thread, and otherwise soon."""
        if self.is_current():
            function(*arguments)
        else:
            self.loop.call_soon_threadsafe(function, *arguments)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the loop from another thread, and wait for its result."""
        if self.is_current():
            coroutine.close()
            raise RuntimeError("Blocking calls need `with Runtime(...)`. In async code, use await.")
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        try:
            return future.result()
        finally:
            future.cancel()


class LoopThread:
    """A LoopThread runs an event loop in the background of a synchronous program."""

    def __init__(self) -> None:
        self._loop = new_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="ferrule-loop", daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def stop(self) -> None:
        self.run(_cancel_other_tasks())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
