"""This module runs child processes that end, with all their descendants, on request or when Ferrule dies."""

import asyncio
import os
import signal
import subprocess
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct

from ferrule.system.pipes import PipedProcess
from ferrule.system.tasks import resolve_future

if TYPE_CHECKING:
    import psutil

MAX_OUTPUT = 10_000_000
_INHERITED = (
    *("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR"),
    *("SYSTEMROOT", "SYSTEMDRIVE", "COMSPEC", "PATHEXT", "TEMP", "TMP", "USERNAME", "USERPROFILE"),
    *("APPDATA", "LOCALAPPDATA", "PROGRAMFILES"),
)

OnOutput = Callable[[int, bytes], object]
"""An OnOutput function receives 1 for stdout or 2 for stderr, and a chunk of that stream."""


def minimal_environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the variables that programs need in order to run, and none of the user's secrets."""
    return {name: os.environ[name] for name in _INHERITED if name in os.environ} | dict(extra or {})


class Child(asyncio.SubprocessProtocol):
    """A Child is a program in its own process group. The group ends when the program does."""

    def __init__(self, on_output: OnOutput) -> None:
        self._on_output = on_output
        self._open_pipes = {1, 2}
        self.exited: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        """This gets the exit status after all output is delivered. Await it with `asyncio.shield`."""

    @classmethod
    async def start(
        cls,
        command: Sequence[str],
        on_output: OnOutput,
        *,
        cwd: str | os.PathLike[str] | None = None,
        env: Mapping[str, str] | None = None,
        has_input: bool = True,
    ) -> Self:
        """Start a program, with `env` added to the minimal environment. Raises `OSError`."""
        child = cls(on_output)
        # Given an empty pipe, programs such as ripgrep would search the pipe instead of the folder.
        stdin = subprocess.PIPE if has_input else subprocess.DEVNULL
        options: dict[str, Any] = {"cwd": cwd, "env": minimal_environment(env), "stdin": stdin}
        if sys.platform == "win32":
            await asyncio.get_running_loop().subprocess_exec(lambda: child, *command, **options)
        else:
            _reaper()
            PipedProcess(child, command, start_new_session=True, **options)
        return child

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport: asyncio.SubprocessTransport = transport  # type: ignore[assignment]
        self.stdin: asyncio.WriteTransport = self._transport.get_pipe_transport(0)  # type: ignore[assignment]
        self.pid = self._transport.get_pid()
        _tell_reaper(f"+{self.pid}")

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._on_output(fd, data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._open_pipes.discard(fd)
        if not self._open_pipes:
            self._finish()

    def process_exited(self) -> None:
        self._kill_group()
        _tell_reaper(f"-{self.pid}")
        if self._open_pipes:  # A daemon that left the group may hold them open for ever.
            self.exited.get_loop().call_later(0.2, self._finish)
        else:
            self._finish()

    def _finish(self) -> None:
        status = self._transport.get_returncode()
        if status is not None:
            self._transport.close()
            resolve_future(self.exited, status)

    def kill(self) -> None:
        if self._transport.get_returncode() is None:
            # The group dies first: a script would go on to its next line if its child died before it.
            descendants = _descendants(self.pid)
            self._kill_group()
            _kill(descendants)

    def discard(self) -> None:
        """Kill the group and close the pipes at once, without waiting for the exit or for more output."""
        if self._transport.get_returncode() is None:
            self._kill_group()
        self._transport.close()
        resolve_future(self.exited, -1)

    def _kill_group(self) -> None:
        with suppress(OSError):
            if sys.platform == "win32":
                self._transport.kill()
            else:
                os.killpg(self.pid, signal.SIGKILL)


Start = Callable[..., Awaitable[Child]]
"""A Start function is `Child.start`, or a wrapper of it, with some of its arguments already bound."""


class Output:
    """An Output collects a stream. Past the limit, it keeps only the beginning and the end."""

    def __init__(self, limit: int = MAX_OUTPUT) -> None:
        self._half = limit // 2
        self._head = bytearray()
        self._tail = bytearray()
        self._dropped = 0

    def add(self, data: bytes) -> None:
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        excess = max(0, len(self._tail) - self._half)
        del self._tail[:excess]
        self._dropped += excess

    @property
    def is_cut(self) -> bool:
        return self._dropped > 0

    @property
    def text(self) -> str:
        gap = b""
        if self._dropped:
            gap = f"\n[{self._dropped:,} bytes of output left out]\n".encode()
        return (self._head + gap + self._tail).decode(errors="replace")


class Completed(Struct):
    """A Completed holds the output and the exit code of a program that has ended."""

    stdout: str
    stderr: str
    exit_code: int
    timed_out: bool = False
    is_cut: bool = False
    """The middle of stdout was left out, because it was over `MAX_OUTPUT` bytes."""


async def run_command(
    command: Sequence[str],
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    timeout: float | None = None,
    on_output: Callable[[bytes], object] | None = None,
) -> Completed:
    """Run a program, with no shell, to its end. Timeout and cancellation kill its whole group."""
    return await run_to_end(partial(Child.start, command, cwd=cwd, env=env), stdin, timeout, on_output)


async def run_to_end(
    start: Start, stdin: str, timeout: float | None, on_output: Callable[[bytes], object] | None = None
) -> Completed:
    """Run a program to its end like `run_command`, starting it with `start(on_output, has_input=...)`."""
    streams = {1: Output(), 2: Output()}

    def collect(fd: int, data: bytes) -> None:
        streams[fd].add(data)
        if on_output:
            on_output(data)

    child = await start(collect, has_input=bool(stdin))
    try:
        if stdin:
            child.stdin.write(stdin.encode())
            child.stdin.close()
        finished, _ = await asyncio.wait([child.exited], timeout=timeout)
    finally:
        child.kill()
        status = await asyncio.shield(child.exited)
    return Completed(
        streams[1].text, streams[2].text, status, timed_out=not finished, is_cut=streams[1].is_cut
    )


def kill_descendants(pid: int) -> None:
    """Kill a process's descendants, including those that have left its group."""
    _kill(_descendants(pid))


def _descendants(pid: int) -> "list[psutil.Process]":
    import psutil

    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.Error:
        return []


def _kill(processes: "list[psutil.Process]") -> None:
    import psutil

    for process in processes:
        with suppress(psutil.Error):
            process.kill()


@cache
def _reaper() -> int:
    """Start the reaper and return its pipe. It is orphaned, so that killing Ferrule's children spares it."""
    program = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py"))]
    command = ["/bin/sh", "-c", 'exec 3<&0; "$@" <&3 >/dev/null 2>&1 &', "sh", *program]
    reading, writing = os.pipe()
    with open(reading, "rb") as stdin:
        subprocess.run(command, stdin=stdin, cwd="/", start_new_session=True, check=False)
    return writing


def _tell_reaper(line: str) -> None:
    if sys.platform != "win32":
        with suppress(BrokenPipeError):
            os.write(_reaper(), f"{line}\n".encode())
