"""Run conversions in worker processes.

A small page or document can make a converter take gigabytes or hours, in code that no thread can interrupt.
Workers are reused, since starting one takes far longer than converting a page.
"""

import atexit
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import psutil

MAX_MEMORY = 400_000_000
MAX_SECONDS = 20
MAX_IDLE_MEMORY = 100_000_000
_POLL_SECONDS = 0.02

_running = threading.Semaphore(4)
_idle: list["_Worker"] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # Two processes cannot share a worker's pipes.


class ConversionError(Exception):
    """A conversion failed. The message gives the cause as a clause, to be used in a longer sentence."""


def convert(converter: str, data: bytes, is_cancelled: Callable[[], bool], **options: Any) -> Any:
    """Run a converter, named as `module:function`, on the data and return its result. This blocks."""
    header = msgspec.json.encode([converter, options, len(data), MAX_MEMORY, MAX_SECONDS])
    with _running:
        if is_cancelled():
            raise ConversionError("the call was cancelled")
        worker = _take_worker()
        line = worker.exchange(header + b"\n" + data, is_cancelled)
        if line.endswith(b"\n") and not worker.killed_because and worker.memory() < MAX_IDLE_MEMORY:
            _idle.append(worker)
        else:
            worker.stop()
    if not line.endswith(b"\n"):
        # Native code aborts when it is refused memory.
        raise ConversionError(worker.killed_because or f"{_too_large()}, or its converter crashed")
    answer = msgspec.json.decode(line)
    if "error" in answer:
        raise ConversionError(answer["error"])
    return answer["value"]


class _Worker:
    """A _Worker is a child process that runs one conversion at a time."""

    def __init__(self) -> None:
        # -P keeps the workspace off the import path, and a new session keeps Ctrl-C for the server.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ferrule.system.convert.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.killed_because = ""

    def exchange(self, request: bytes, is_cancelled: Callable[[], bool]) -> bytes:
        """Return the line that answers a request, which is incomplete if the worker has ended."""
        assert self.process.stdin and self.process.stdout
        answered = threading.Event()
        watcher = threading.Thread(target=self._watch, args=(answered, is_cancelled), daemon=True)
        watcher.start()
        try:
            self.process.stdin.write(request)
            self.process.stdin.flush()
            return self.process.stdout.readline()
        except OSError:
            return b""
        finally:
            answered.set()
            watcher.join()

    def _watch(self, answered: threading.Event, is_cancelled: Callable[[], bool]) -> None:
        """Kill the worker if it exceeds a limit or is cancelled. Only Linux enforces its own memory limit."""
        deadline = time.monotonic() + MAX_SECONDS
        while not answered.wait(_POLL_SECONDS):
            if self.memory() > MAX_MEMORY:
                self.killed_because = _too_large()
            elif time.monotonic() > deadline:
                self.killed_because = f"it takes more than {MAX_SECONDS} seconds"
            elif is_cancelled():
                self.killed_because = "the call was cancelled"
            if self.killed_because:
                self.process.kill()
                return

    def memory(self) -> int:
        """Return how many bytes of memory the worker uses, or 0 if it has ended."""
        try:
            launched = psutil.Process(self.process.pid)
            # On Windows, a virtual environment's python.exe only starts the real one.
            family = [launched, *launched.children()] if sys.platform == "win32" else [launched]
            return sum(process.memory_info().rss for process in family)
        except psutil.Error:
            return 0

    def stop(self) -> None:
        with suppress(OSError), self.process:
            self.process.kill()


def _take_worker() -> _Worker:
    """Return an idle worker that is still alive, or else a new one."""
    while True:
        try:
            worker = _idle.pop()
        except IndexError:
            return _Worker()
        if worker.process.poll() is None:
            return worker
        worker.stop()


@atexit.register
def _stop_idle_workers() -> None:
    while _idle:
        _idle.pop().stop()


def _too_large() -> str:
    return f"it needs more than {MAX_MEMORY // 1_000_000} MB of memory"
