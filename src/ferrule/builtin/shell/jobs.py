"""A running command: its output, its limits and its end."""

import asyncio
import math
import time

from ferrule import Child, Context, Output, Result, ToolError
from ferrule.builtin.shell import limits
from ferrule.builtin.shell.launch import Launch

WATCH_SECONDS = 1.0
PROGRESS_SECONDS = 0.1
PROGRESS_BYTES = 4000
MAX_UNREAD_BYTES = 2_000_000


class Job:
    """A Job is one command. `watcher` is the call that gets its output as progress."""

    def __init__(self, launch: Launch, watcher: Context | None) -> None:
        self.launch = launch
        self._watcher = watcher
        self._unread = Output(MAX_UNREAD_BYTES)
        self._size = 0
        self._unreported = b""
        self._reported_at = 0.0
        self._notes: list[str] = []
        self._is_stopped = False

    async def start(self, timeout: float | None) -> None:
        launch = self.launch
        try:
            self._child = await Child.start(
                launch.words, self._collect, cwd=launch.cwd, env=launch.env, has_input=False
            )
        except OSError as error:
            raise ToolError(f"Cannot start {launch.words[0]}: {error.strerror}.") from None
        self.ended = asyncio.create_task(self._follow(timeout or math.inf))

    @property
    def has_ended(self) -> bool:
        return self.ended.done()

    async def stop(self) -> None:
        self._is_stopped = self._is_stopped or not self.has_ended
        self._child.kill()
        await asyncio.wait([self.ended])

    async def _follow(self, timeout: float) -> int:
        exited = self._child.exited
        try:
            if cause := await self._watch(timeout):
                self._notes.append(cause)
        finally:
            self._child.kill()
            status = await asyncio.shield(exited)  # Also when cancelled, or its pipes would stay open.
        self._report()
        self._notes += await asyncio.to_thread(self.launch.finish)
        return status

    async def _watch(self, timeout: float) -> str:
        """Wait for the command to exit, or return why it has to be ended."""
        deadline, exited = time.monotonic() + timeout, self._child.exited
        while (left := deadline - time.monotonic()) > 0:
            await asyncio.wait([exited], timeout=min(left, WATCH_SECONDS))
            if exited.done():
                return ""
            self._notes += await asyncio.to_thread(self.launch.keep_up)
            if cause := await asyncio.to_thread(limits.exceeded, self._child.pid):
                return cause
        return f"Timed out after {timeout:g} s. Raise timeout, or set background=true."

    def _collect(self, _: int, data: bytes) -> None:
        self._unread.add(data)
        self._size += len(data)
        if self._watcher:
            if not self._unreported:
                delay = self._reported_at + PROGRESS_SECONDS - time.monotonic()
                asyncio.get_running_loop().call_later(max(0, delay), self._report)
            self._unreported = (self._unreported + data)[-PROGRESS_BYTES:]

    def _report(self) -> None:
        if self._watcher and self._unreported:
            self._watcher.progress(self._size, None, self._unreported.decode(errors="replace"))
        self._unreported, self._reported_at = b"", time.monotonic()

    def read(self) -> Result:
        """Return the output since the last read, and how the command stands."""
        output, self._unread = self._unread.text, Output(MAX_UNREAD_BYTES)
        notes = []
        has_failed = False
        if not self.ended.done():
            notes.append("Still running.")
        elif self._is_stopped:
            notes.append("Stopped.")
        else:
            has_failed = self.ended.result() != 0
            if has_failed or not output:
                notes.append(f"Exit status {self.ended.result()}.")
        notes += self._notes
        if half_done := self.launch.half_done(output[-20_000:]):
            notes.append(half_done)
            has_failed = True
        else:
            notes += self.launch.hints(output[-20_000:], has_failed)
        text = "\n".join(filter(None, [output.removesuffix("\n"), *(f"[{note}]" for note in notes)]))
        return Result(text, is_error=has_failed, meta=self.launch.meta())
