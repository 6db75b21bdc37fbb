"""This module runs a child process on real pipes, with any POSIX event loop.

uvloop's own `subprocess_exec` copies the whole server with `fork`, leaks descriptors into the child,
and gives it sockets, on which `/dev/stdin` and `/dev/stderr` cannot be opened.
"""

import asyncio
import os
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

_CHUNK_BYTES = 1 << 16


class PipedProcess(asyncio.SubprocessTransport):
    """A PipedProcess starts a program, and reports to a protocol as `loop.subprocess_exec` would."""

    def __init__(self, protocol: asyncio.SubprocessProtocol, command: Sequence[str], **options: Any) -> None:
        self._loop = asyncio.get_running_loop()
        self._protocol = protocol
        process = subprocess.Popen(
            command, bufsize=0, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
        )
        assert process.stdout and process.stderr
        self._process = process
        self._status: int | None = None
        self._stdin = _Writer(process.stdin)
        self._readers = {1: process.stdout, 2: process.stderr}
        protocol.connection_made(self)
        for fd, pipe in self._readers.items():
            os.set_blocking(pipe.fileno(), False)
            self._loop.add_reader(pipe.fileno(), self._read, fd)
        threading.Thread(target=self._wait, name="ferrule-child", daemon=True).start()

    def get_pid(self) -> int:
        return self._process.pid

    def get_returncode(self) -> int | None:
        return self._status

    def get_pipe_transport(self, fd: int) -> asyncio.BaseTransport | None:
        return self._stdin if fd == 0 else None

    def close(self) -> None:
        self._stdin.abort()
        for fd in list(self._readers):
            self._close_reader(fd)

    def _read(self, fd: int) -> None:
        data = self._readers[fd].read(_CHUNK_BYTES)
        if data:
            self._protocol.pipe_data_received(fd, data)
        elif data is not None:
            self._close_reader(fd)
            self._protocol.pipe_connection_lost(fd, None)

    def _close_reader(self, fd: int) -> None:
        pipe = self._readers.pop(fd)
        self._loop.remove_reader(pipe.fileno())
        pipe.close()

    def _wait(self) -> None:
        status = self._process.wait()
        with suppress(RuntimeError):  # The loop closed first.
            self._loop.call_soon_threadsafe(self._exited, status)

    def _exited(self, status: int) -> None:
        self._status = status
        self._protocol.process_exited()


class _Writer(asyncio.WriteTransport):
    """A _Writer is a child's stdin. Writing never blocks, and data is dropped once the child closes it."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._pipe = pipe
        self._buffer = bytearray()
        self._closing = pipe is None
        if pipe:
            os.set_blocking(pipe.fileno(), False)

    def write(self, data: "bytes | bytearray | memoryview[Any]") -> None:
        if not self._closing:
            self._buffer += data
            self._flush()

    def get_write_buffer_size(self) -> int:
        return len(self._buffer)

    def is_closing(self) -> bool:
        return self._closing

    def close(self) -> None:
        self._closing = True
        self._flush()

    def abort(self) -> None:
        self._buffer.clear()
        self.close()

    def _flush(self) -> None:
        if self._pipe is None or self._pipe.closed:
            return
        try:
            written = self._pipe.write(self._buffer) or 0
            del self._buffer[:written]
        except BrokenPipeError:
            self._buffer.clear()
            self._closing = True
        if self._buffer:
            self._loop.add_writer(self._pipe.fileno(), self._flush)
            return
        self._loop.remove_writer(self._pipe.fileno())
        if self._closing:
            self._pipe.close()
