"""Reserve stdin and stdout for the protocol, and connect them to the event loop."""

import asyncio
import os
import socket
import stat
import sys
import threading
from contextlib import suppress
from functools import cache

CHUNK_BYTES = 2**20


@cache
def claim() -> tuple[int, int]:
    """Return private copies of the descriptors of stdin and stdout.

    From now on, `print` and child processes write to stderr, and read an empty input.
    """
    reading, writing = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    # Flushing after the switch sends to stderr what was printed earlier and is still buffered.
    sys.stdout.flush()
    sys.stdout = sys.stderr
    return reading, writing


async def connect(incoming: asyncio.Protocol, outgoing: asyncio.BaseProtocol) -> None:
    """Connect one asyncio protocol to stdin, and another to stdout."""
    loop = asyncio.get_running_loop()
    reading, writing = claim()
    # socat and inetd give one socket as both. A write transport would read from it, to notice its closing.
    is_one_socket = os.path.sameopenfile(reading, writing)
    if _is_pollable(writing) and not is_one_socket:
        await loop.connect_write_pipe(lambda: outgoing, open(_enlarge_pipe(writing), "wb", 0))  # noqa: SIM115
    else:
        await loop.create_connection(lambda: outgoing, sock=_bridge(writing, is_input=False))
    if _is_pollable(reading) and not is_one_socket:
        await loop.connect_read_pipe(lambda: incoming, open(_enlarge_pipe(reading), "rb", 0))  # noqa: SIM115
    else:
        await loop.create_connection(lambda: incoming, sock=_bridge(reading, is_input=True))


def _is_pollable(fd: int) -> bool:
    mode = os.fstat(fd).st_mode
    return sys.platform != "win32" and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))


def _enlarge_pipe(fd: int) -> int:
    """Enlarge a pipe and return it. At the default 64 KiB, a writer waits 16 times for each megabyte."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)
    return fd


def _bridge(fd: int, is_input: bool) -> socket.socket:
    """Return a socket to or from which a thread copies a stream that the loop cannot poll, such as a file."""
    loop_end, thread_end = socket.socketpair()

    def copy_in() -> None:
        with thread_end, suppress(OSError), open(fd, "rb", 0) as file:
            while data := file.read(CHUNK_BYTES):
                thread_end.sendall(data)

    def copy_out() -> None:
        with thread_end, suppress(OSError), open(fd, "wb") as file:
            while data := thread_end.recv(CHUNK_BYTES):
                file.write(data)
                file.flush()

    # At exit, the process waits for the last of the output, but not for more input.
    threading.Thread(target=copy_in if is_input else copy_out, daemon=is_input).start()
    return loop_end
