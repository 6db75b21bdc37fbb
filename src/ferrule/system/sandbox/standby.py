"""This module sets up a sandbox for the next command while the present one runs.

Mounting takes most of a short command's time. So once two commands have needed the same kind of sandbox, a
third is started, with a shell in it that waits for a command. Each sandbox still runs only one command.
"""

import asyncio
import os
import time
from collections.abc import Sequence
from contextlib import suppress

from ferrule.system.disk import file_identity
from ferrule.system.process import Child, OnOutput, Start, minimal_environment
from ferrule.system.sandbox import bubblewrap
from ferrule.system.sandbox.layout import Layout
from ferrule.system.tasks import resolve_future

IDLE_SECONDS = 60
MAX_KINDS = 3  # Commands that read and commands that write need different sandboxes, and often alternate.
MAX_COMMAND_BYTES = 4000  # This much fits any pipe, so the shell cannot get half of a command.
SETTLED_NS = 2_000_000_000  # Two changes within one tick of the coarsest file system clock look like one.
_READY = b"ready"
# The command arrives as NUL-terminated arguments, so the shell never parses it. The shell enters its folder
# again, since that may have been replaced while it waited.
_WAITING_SCRIPT = """
printf ready && mapfile -d "" -t && cd -P -- "$PWD" && unset OLDPWD && exec -- "${MAPFILE[@]}" </dev/null
"""
_WAITING_SHELL = ["/bin/bash", "-pc", _WAITING_SCRIPT]  # -p skips start-up files.


class Standby:
    """A Standby starts commands that have no input, in a prepared sandbox if that is still up to date."""

    def __init__(self) -> None:
        self._recent: list[_NextSandbox] = []
        self._is_closed = False
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(
        self, start: Start, command: Sequence[str], on_output: OnOutput, layout: Layout, settings: object
    ) -> Child:
        """Run a command in a sandbox.

        Args:
            start: Starts a command in a new sandbox, as `start(command, on_output, has_input=...)`.
            layout: The paths that `start` mounts.
            settings: Everything else that `start` depends on, such as the environment.
        """
        identities = _file_identities(layout)
        if identities is None:
            return await start(command, on_output, has_input=False)
        conditions = (layout, settings, minimal_environment(), identities)
        known = next((recent for recent in self._recent if recent.conditions == conditions), None)
        if known:
            self._recent.remove(known)
        following = _NextSandbox(conditions, layout, identities)
        self._recent.append(following)
        if len(self._recent) > MAX_KINDS:
            self._recent.pop(0).release()
        if known:
            self._prepare(following, start)  # Its set-up overlaps with what remains of the known one's.
            try:
                if child := await known.run(command, on_output):
                    return child
            finally:
                known.release()
        return await start(command, on_output, has_input=False)

    def _prepare(self, sandbox: "_NextSandbox", start: Start) -> None:
        if not self._is_closed:
            task = asyncio.create_task(sandbox.prepare(start))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        """End the prepared sandboxes, and prepare no more."""
        self._is_closed = True
        for recent in self._recent:
            recent.release()
        await asyncio.gather(*self._tasks)


class _NextSandbox:
    """A _NextSandbox is the next sandbox of one kind. Once prepared, a shell waits in it for a command."""

    def __init__(self, conditions: object, layout: Layout, identities: list[object]) -> None:
        self.conditions = conditions
        """A command may use this sandbox only if it would be started under equal conditions."""
        self._layout = layout
        self._identities = identities
        self._idle_child: Child | None = None
        self._on_output: OnOutput | None = None
        self._is_ready: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        """Once the set-up has ended, this says whether it has mounted the expected files."""
        self._released = asyncio.Event()

    async def prepare(self, start: Start) -> None:
        """Start the sandbox, and end it again unless it gets a command in time."""
        try:
            self._idle_child = await start(_WAITING_SHELL, self._forward_output, has_input=True)
        except OSError:
            return  # The next command starts its own sandbox, and reports the error.
        self._idle_child.exited.add_done_callback(lambda _: resolve_future(self._is_ready, False))
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(IDLE_SECONDS):
                    await self._released.wait()
        finally:
            if self._idle_child:
                self._idle_child.discard()
                self._idle_child = None

    async def run(self, command: Sequence[str], on_output: OnOutput) -> Child | None:
        """Pass a command to the waiting shell. Return its process, or None if that is not possible."""
        data = b"".join(os.fsencode(argument) + b"\0" for argument in command)
        is_sendable = len(data) <= MAX_COMMAND_BYTES and data.count(0) == len(command)
        if self._idle_child is None or not is_sendable or not await asyncio.shield(self._is_ready):
            return None
        child = self._idle_child
        if child is None or child.exited.done() or not self._has_its_mounts(child):
            return None
        self._idle_child = None
        self._on_output = on_output
        child.stdin.write(data)
        child.stdin.close()
        return child

    def release(self) -> None:
        self._released.set()

    def _has_its_mounts(self, child: Child) -> bool:
        """Return whether all covered paths are still covered. Replacing a folder above one uncovers it."""
        needed = {path for path in self._layout.covered_paths() if os.path.exists(path)}
        return not needed or needed <= bubblewrap.mount_points(child.pid)

    def _forward_output(self, stream: int, data: bytes) -> None:
        if self._on_output:
            self._on_output(stream, data)
        else:  # Any other output is an error of the set-up.
            is_ready = data == _READY and _file_identities(self._layout) == self._identities
            resolve_future(self._is_ready, is_ready)


def _file_identities(layout: Layout) -> list[object] | None:
    """Return a value that changes when a mounted path is replaced, or None if that could go unnoticed.

    The kernel removes a mount whose path is deleted or renamed over. A secret file that an editor has saved
    since a sandbox was prepared would be readable in that sandbox.
    """
    granted = [*layout.read, *layout.write, *layout.cache_folders().values()]
    identities: list[object] = [file_identity(path) for path in granted]
    for path in [*layout.hidden, *layout.protected, *layout.replacements]:
        try:
            status = os.stat(path)
        except OSError:
            identities.append(None)
            continue
        if status.st_ctime_ns > time.time_ns() - SETTLED_NS:
            return None
        # A new file can reuse the inode of a deleted one, so here the time counts too.
        identities.append((status.st_dev, status.st_ino, status.st_ctime_ns))
    return identities
