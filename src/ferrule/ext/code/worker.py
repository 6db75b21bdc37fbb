"""This module manages the process in which a script runs, and the thread that talks to it.

This uses pydantic-monty's blocking interface. The async one is slower, and its own threads can abort the
server as Python exits.
"""

import asyncio
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

import pydantic_monty as monty

from ferrule.core.errors import ToolError
from ferrule.ext.code.limits import MAX_SCRIPTS, ScriptLimits
from ferrule.system.tasks import settle
from ferrule.system.threads import in_thread

T = TypeVar("T")
WAIT_FOR_PROCESS_SECONDS = 30
_MAX_SUSPENSIONS = 1_000_000


class ScriptError(ToolError):
    """A ScriptError means that a script has failed and cannot continue."""


class Pool:
    """A Pool holds the interpreter's processes. None is started until the first script runs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._monty: monty.Monty | None = None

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

    def close(self) -> None:
        with self._lock:
            if self._monty:
                self._monty.__exit__(None, None, None)
            self._monty = None


class Worker:
    """A Worker holds one process of a pool and runs a script's jobs in order. It must be closed.

    The jobs run on a thread of the worker's own.

    Args:
        after_job: Runs on the thread after each job, while the loop is already acting on the job's result.
    """

    def __init__(self, pool: Pool, limits: ScriptLimits, after_job: Callable[[], None]) -> None:
        self.closed = threading.Event()
        self._pool = pool
        self._limits = limits
        self._after_job = after_job
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        self._thread: asyncio.Task[None] | None = None
        self._session = ExitStack()
        self._pid: int | None = None
        self._is_busy = False

    async def run(self, job: Callable[[], T]) -> T:
        if self._thread is None:
            self._thread = self._loop.create_task(in_thread(self._run_jobs))
        future: asyncio.Future[tuple[T, Exception | None]] = self._loop.create_future()
        self._jobs.put((job, future))
        value, error = await future
        if error:
            raise error
        return value

    def open_session(self) -> monty.MontySession:
        """Take a process from the pool. The first job does this."""
        try:
            session = self._session.enter_context(self._pool.checkout(self._limits))
        except TimeoutError:
            raise ScriptError(f"{MAX_SCRIPTS} scripts are already running. Try again later.") from None
        self._pid = session.worker_pid
        self._check_open()
        return session

    def kill(self) -> None:
        """Kill the process, since nothing else stops a script in the middle of a loop."""
        if self._pid:
            with suppress(OSError):
                os.kill(self._pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    async def close(self) -> None:
        self.closed.set()
        if self._is_busy:
            self.kill()
        self._jobs.put(None)
        if self._thread and self._pid:  # Without a process, the thread may still be waiting for one.
            await asyncio.wait([self._thread])

    def _check_open(self) -> None:
        if self.closed.is_set():
            raise ScriptError("The script was stopped.")

    def _run_jobs(self) -> None:
        with suppress(monty.MontyError), self._session:
            while entry := self._jobs.get():
                job, future = entry
                outcome = self._outcome_of(job)
                with suppress(RuntimeError):  # This is raised if the event loop has closed.
                    self._loop.call_soon_threadsafe(settle, future, outcome)
                self._after_job()

    def _outcome_of(self, job: Callable[[], Any]) -> tuple[Any, Exception | None]:
        self._is_busy = True
        try:
            self._check_open()
            return job(), None
        except Exception as error:
            return None, error
        finally:
            self._is_busy = False
