"""This module runs one command: it collects the output, enforces the limits, and reports the end."""

import asyncio
import math
import time
from collections.abc import Sequence

from ferrule import Child, Context, Output, Result, ToolError
from ferrule.builtin.shell import limits
from ferrule.builtin.shell.launch import Launch
from ferrule.system.process import OnOutput
from ferrule.system.sandbox.standby import Standby
from ferrule.system.threads import in_thread

WATCH_SECONDS = 1.0
PROGRESS_SECONDS = 0.1
PROGRESS_BYTES = 4000
MAX_UNREAD_BYTES = 2_000_000
HINT_CHARACTERS = 20_000


class Job:
    """A Job is one running command. `progress_to` is the call that gets its output as progress, if any."""

    def __init__(self, launch: Launch, progress_to: Context | None) -> None:
        self.launch = launch
        self._progress_to = progress_to
        self._unread = Output(MAX_UNREAD_BYTES)
        self._size = 0
        self._unreported = b""
        self._reported_at = 0.0
        self._notes: list[str] = []
        self._is_stopped = False

    async def start(self, timeout: float | None, standby: Standby) -> None:
        launch = self.launch

        async def start(command: Sequence[str], on_output: OnOutput, has_input: bool) -> Child:
            arguments = [*launch.prefix, *command]
            return await Child.start(
                arguments, on_output, cwd=launch.cwd, env=launch.env, has_input=has_input
            )

        try:
            if launch.layout and not launch.request.background:
                settings = (launch.prefix, launch.env)
                self._child = await standby.start(
                    start, launch.command, self._collect, launch.layout, settings
                )
            else:
                self._child = await start(launch.command, self._collect, has_input=False)
        except OSError as error:
            program = (launch.prefix or launch.command)[0]
            raise ToolError(f"Cannot start {program}: {error.strerror}.") from None
        self.ended = asyncio.create_task(self._follow(timeout or math.inf))

    @property
    def has_ended(self) -> bool:
        return self.ended.done()

    async def stop(self) -> None:
        if not self.has_ended:
            self._is_stopped = True
        self._child.kill()
        await asyncio.wait([self.ended])

    async def _follow(self, timeout: float) -> int:
        exited = self._child.exited
        try:
            if cause := await self._watch(timeout):
                self._notes.append(cause)
        finally:
            self._child.kill()
            status = await asyncio.shield(exited)  # Without this wait, its pipes would stay open.
        self._report_progress()
        self._notes += await in_thread(self.launch.finish)
        return status

    async def _watch(self, timeout: float) -> str:
        """Wait for the command to exit, or return the reason why it has to be stopped."""
        deadline = time.monotonic() + timeout
        exited = self._child.exited
        while time.monotonic() < deadline:
            await asyncio.wait([exited], timeout=min(deadline - time.monotonic(), WATCH_SECONDS))
            if exited.done():
                return ""
            self._notes += await in_thread(self.launch.check_progress)
            if cause := await in_thread(limits.exceeded, self._child.pid):
                return cause
        return f"Timed out after {timeout:g} s. Raise timeout, or set background=true."

    def _collect(self, _: int, data: bytes) -> None:
        self._unread.add(data)
        self._size += len(data)
        if self._progress_to:
            if not self._unreported:
                delay = self._reported_at + PROGRESS_SECONDS - time.monotonic()
                asyncio.get_running_loop().call_later(max(0, delay), self._report_progress)
            self._unreported = (self._unreported + data)[-PROGRESS_BYTES:]

    def _report_progress(self) -> None:
        if self._progress_to and self._unreported:
            self._progress_to.progress(self._size, None, self._unreported.decode(errors="replace"))
        self._unreported = b""
        self._reported_at = time.monotonic()

    def read(self, for_script: bool) -> Result:
        """Return the output since the last read, with notes on the command's state.

        A script would take notes for data, and part of the output for all of it. So it gets the bare output
        of a foreground command that has succeeded, and an error if there is more to say.
        """
        is_cut = self._unread.is_cut
        output = self._unread.text
        self._unread = Output(MAX_UNREAD_BYTES)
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
        tail = output[-HINT_CHARACTERS:]
        if stale_files_note := self.launch.stale_files_note(tail):
            notes.append(stale_files_note)
            has_failed = True
        else:
            notes += self.launch.hints(tail, has_failed)
        if is_cut and for_script:
            output = ""
            notes.append(f"It printed over {MAX_UNREAD_BYTES:,} bytes. Filter that, or write it to a file.")
            has_failed = True
        if for_script and not self.launch.request.background:
            has_failed = has_failed or bool(self._notes)
            if not has_failed:
                notes = []
        lines = [output.removesuffix("\n")] + [f"[{note}]" for note in notes]
        text = "\n".join(line for line in lines if line)
        return Result(text, is_error=has_failed, meta=self.launch.meta())
