"""A running command: its output, its time limit and its end."""

import asyncio
import math
import re
import time
from collections.abc import Mapping, Sequence

from ferrule import Child, Context, Output, Result, ToolError
from ferrule.builtin.shell.aftermath import Aftermath

WATCH_SECONDS = 1.0
PROGRESS_SECONDS = 0.1
PROGRESS_BYTES = 4000
MAX_UNREAD_BYTES = 2_000_000

_NEEDS_WRITE = re.compile(r"read-?only (file system|database)|EROFS|Device or resource busy", re.IGNORECASE)
_FROM_GIT = re.compile(r"\bgit\b|^fatal: ", re.MULTILINE)
# git takes this for a warning, and moves to the other commit all the same.
_HALF_DONE = re.compile(
    r"unable to (?:unlink(?: old)?|create file) (.+): (?:Read-only|Device or resource busy)"
)
_NEEDS_NETWORK = re.compile(
    r"network is unreachable|could not resolve|couldn't connect|failed to connect|connection refused"
    r"|name resolution|name or service not known|EAI_AGAIN|ENOTFOUND|ENETUNREACH|ECONNREFUSED|dial tcp",
    re.IGNORECASE,
)


class Job:
    def __init__(self, command: str, write: bool, network: bool, confined: bool) -> None:
        self.command, self.write, self.network, self.confined = command, write, network, confined
        self.watcher: Context | None = None
        """The call that gets the output as progress."""
        self.git_notes: list[str] = []
        """Why it could not have some repositories as they are."""
        self._unread, self._size = Output(MAX_UNREAD_BYTES), 0
        self._unreported, self._reported_at = b"", 0.0
        self._notes: list[str] = []
        self._stopped = False

    async def start(
        self,
        words: Sequence[str],
        cwd: str,
        env: Mapping[str, str],
        timeout: float | None,
        aftermath: Aftermath | None,
    ) -> None:
        try:
            self._child = await Child.start(words, self._collect, cwd=cwd, env=env, has_input=False)
        except OSError as error:
            raise ToolError(f"Cannot start {words[0]}: {error.strerror}.") from None
        self.ended = asyncio.create_task(self._follow(timeout or math.inf, aftermath))

    async def stop(self) -> None:
        self._stopped = not self.ended.done()
        self._child.kill()
        await asyncio.wait([self.ended])

    async def _follow(self, timeout: float, aftermath: Aftermath | None) -> int:
        deadline, exited = time.monotonic() + timeout, self._child.exited
        try:
            while not exited.done() and (left := deadline - time.monotonic()) > 0:
                await asyncio.wait([exited], timeout=min(left, WATCH_SECONDS))
                if aftermath and not exited.done():
                    self._notes += await asyncio.to_thread(aftermath.keep_up)
            if not exited.done():
                self._notes.append(f"Timed out after {timeout:g} s. Raise timeout, or set background=true.")
        finally:
            self._child.kill()
            status = await asyncio.shield(exited)  # Also when cancelled, or its pipes would stay open.
        self._report()
        if aftermath:
            self._notes += await asyncio.to_thread(aftermath.finish)
        return status

    def _collect(self, _: int, data: bytes) -> None:
        self._unread.add(data)
        self._size += len(data)
        if self.watcher:
            if not self._unreported:
                delay = self._reported_at + PROGRESS_SECONDS - time.monotonic()
                asyncio.get_running_loop().call_later(max(0, delay), self._report)
            self._unreported = (self._unreported + data)[-PROGRESS_BYTES:]

    def _report(self) -> None:
        if self.watcher and self._unreported:
            self.watcher.progress(self._size, None, self._unreported.decode(errors="replace"))
        self._unreported, self._reported_at = b"", time.monotonic()

    def read(self) -> Result:
        """The output since the last read, and how the command stands."""
        output, self._unread = self._unread.text, Output(MAX_UNREAD_BYTES)
        status = self.ended.result() if self.ended.done() else None
        if status is None or self._stopped:
            notes = ["Still running." if status is None else "Stopped."]
        else:
            notes = [f"Exit status {status}."] * bool(status or not output)
        notes += self._notes
        ending = output[-20_000:]
        left = _HALF_DONE.findall(ending) if self.confined and self.write else []
        if left:
            notes.append(
                f"git could not change the protected {', '.join(left[:10])}, so the files do not match HEAD. "
                "Do not commit that difference. Switch back, or have the user run git restore."
            )
        elif self.confined:
            notes += self._hints(ending, status)
        text = "\n".join(filter(None, [output.removesuffix("\n"), *(f"[{note}]" for note in notes)]))
        return Result(text, is_error=bool(status or left) and not self._stopped)

    def _hints(self, ending: str, status: int | None) -> list[str]:
        hints = []
        if self.git_notes and status and not self._stopped and _FROM_GIT.search(ending):
            hints += [f"{note}." for note in self.git_notes[:3]]
            hints.append("For the real one, name git in the command and set write=true. The user is asked.")
        elif status and "fatal: not a git repository" in ending:
            hints.append("git sees only a .git folder that is inside the workspace, whatever the flags.")
        elif _NEEDS_WRITE.search(ending):
            hints.append(
                "Protected files, and all outside the workspace and /tmp, stay read-only. Try write_file."
                if self.write
                else "The workspace is read-only. To change it, set write=true."
            )
        if not self.network and _NEEDS_NETWORK.search(ending):
            hints.append("There is no network, and localhost is this command's own. Set network=true.")
        if status and "can only add regular files" in ending:
            hints.append("git cannot add a secret file or a denied path. Name the files to add.")
        if status and "Permission denied" in ending:
            hints.append("Secret files and denied paths cannot be opened, whatever the flags.")
        if status and not hints and not self._stopped and (status > 1 or ending):
            unset = [f"{flag}=true" for flag in ("write", "network") if not getattr(self, flag)]
            hints += [f"It ran confined, without {' or '.join(unset)}."] * bool(unset)
        return hints
