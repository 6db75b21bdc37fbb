"""Manage the process in which a script runs, and the thread that talks to it.

This uses pydantic-monty's blocking interface. The async one is slower, and its own threads can abort the
server as Python exits.
"""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import pydantic_monty as monty

from ferrule.core.errors import ToolError
from ferrule.ext.code.limits import MAX_SCRIPTS, ScriptLimits
from ferrule.system.tasks import resolve_future
from ferrule.system.threads import in_thread

T = TypeVar("T")
WAIT_FOR_PROCESS_SECONDS = 30
QUICK_JOB_SECONDS = 0.001
"""The event loop blocks for at most this long on one job."""
YIELD_SECONDS = 0.002
"""A script whose jobs are all quick lets the event loop run other tasks this often."""
_MAX_SUSPENSIONS = 1_000_000


class ScriptError(ToolError):
    """A ScriptError means that a script has failed and cannot continue."""


class Pool:
    """A Pool holds the interpreter's processes. None is started until the first script runs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._monty: monty.Monty | None = None
        self._threads: set[asyncio.Task[None]] = set()

    def start_thread(self, function: Callable[[], None]) -> asyncio.Task[None]:
        """Run a function that checks out a process, in a thread that `close` waits for."""
        thread = asyncio.create_task(in_thread(function))
        self._threads.add(thread)
        thread.add_done_callback(self._threads.discard)
        return thread

    def checkout(self, limits: ScriptLimits) -> monty.MontySession:
        with self._lock:
            if self._monty is None:
                pool = monty.Monty(max_processes=MAX_SCRIPTS, checkout_timeout=WAIT_FOR_PROCESS_SECONDS)
                self._monty = pool.__enter__()
            return self._monty.checkout(
                limits={
                    "max_feed_duration_secs": limits.compute_seconds,
                    "max_memory": limits.memory,
                    "max_suspensions": _MAX_SUSPENSIONS + 4 * limits.calls,
                }
            )

    async def close(self) -> None:
        """End the processes. One that a stopped script has not given back yet would outlive the pool."""
        if self._threads:
            await asyncio.wait(self._threads, timeout=WAIT_FOR_PROCESS_SECONDS)
        await in_thread(self._end_processes)

    def _end_processes(self) -> None:
        with self._lock:
            if self._monty:
                self._monty.__exit__(None, None, None)
            self._monty = None


class _Job(Generic[T]):
    """A _Job is a function that a worker's thread runs. The event loop can block on it, or await it."""

    _value: T

    def __init__(self, function: Callable[[], T]) -> None:
        self.seconds = 0.0
        self._function = function
        self._error: Exception | None = None
        self._unfinished = threading.Lock()
        self._unfinished.acquire()
        self._waiter: asyncio.Future[None] | None = None

    def run(self) -> None:
        started = time.monotonic()
        try:
            self._value = self._function()
        except Exception as error:
            self._error = error
        self.seconds = time.monotonic() - started

    def finish(self) -> None:
        self._unfinished.release()
        if self._waiter:
            with suppress(RuntimeError):  # This is raised if the event loop has closed.
                self._waiter.get_loop().call_soon_threadsafe(resolve_future, self._waiter, None)

    def block(self, seconds: float) -> bool:
        """Block until the job has finished or some time has passed. Return whether it has finished."""
        return self._unfinished.acquire(timeout=seconds)

    async def wait(self) -> None:
        self._waiter = asyncio.get_running_loop().create_future()
        if self._unfinished.locked():  # Otherwise `finish` may have run before there was a waiter.
            await self._waiter

    def result(self) -> T:
        if self._error:
            raise self._error
        return self._value


class Worker:
    """A Worker holds one process of a pool, and runs a script's jobs in order on a thread. Close it."""

    def __init__(self, pool: Pool, limits: ScriptLimits) -> None:
        self.closed = threading.Event()
        self._pool = pool
        self._limits = limits
        self._jobs: SimpleQueue[_Job[Any] | None] = SimpleQueue()
        self._thread: asyncio.Task[None] | None = None
        self._session = ExitStack()
        self._pid: int | None = None
        self._is_busy = False
        self._was_last_job_quick = False
        self._yielded_at = 0.0

    async def run(self, function: Callable[[], T]) -> T:
        """Run a function on the thread, and return its result.

        A script's step from one call to the next usually takes microseconds, which is less than it costs to
        wake the event loop. So while the steps are quick, the loop blocks briefly for each.
        """
        if self._thread is None:
            self._thread = self._pool.start_thread(self._run_jobs)
        job = _Job(function)
        self._jobs.put(job)
        if not (self._was_last_job_quick and job.block(QUICK_JOB_SECONDS)):
            await job.wait()
            self._yielded_at = time.monotonic()
        elif time.monotonic() - self._yielded_at > YIELD_SECONDS:
            await asyncio.sleep(0)
            self._yielded_at = time.monotonic()
        self._was_last_job_quick = job.seconds < QUICK_JOB_SECONDS
        return job.result()

    def open_session(self) -> monty.MontySession:
        """Take a process from the pool. The first job does this."""
        try:
            session = self._session.enter_context(self._pool.checkout(self._limits))
        except TimeoutError:
            raise ScriptError(f"{MAX_SCRIPTS} scripts are already running. Try again later.") from None
        self._pid = session.worker_pid
        if self.closed.is_set():
            raise ScriptError("The script was stopped.")
        return session

    def kill(self) -> None:
        """Kill the process, since nothing else stops a script in the middle of a loop."""
        if self._pid:
            with suppress(OSError):
                os.kill(self._pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def close(self) -> None:
        self.closed.set()
        if self._is_busy:
            self.kill()
        self._jobs.put(None)

    async def wait_closed(self) -> None:
        if self._thread and self._pid:  # Without a process, the thread may still be waiting for one.
            await asyncio.wait([self._thread])

    def _run_jobs(self) -> None:
        with suppress(monty.MontyError), self._session:
            while job := self._jobs.get():
                # This comes first, so that `close` either kills the job or keeps it from starting.
                self._is_busy = True
                if self.closed.is_set():
                    return
                job.run()
                self._is_busy = False
                job.finish()
