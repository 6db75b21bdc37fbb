"""Taking the process's standard streams for the protocol, so that nothing else can touch them."""

import asyncio
import os
import socket
import stat
import sys
import threading
from contextlib import suppress
from functools import cache

CHUNK = 2**20


@cache
def claim() -> tuple[int, int]:
    """Private copies of stdin and stdout. From now on `print` and children get stderr and an empty input."""
    reading, writing = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    # Only now, so that what was printed earlier and is still buffered goes to stderr too.
    sys.stdout.flush()
    sys.stdout = sys.stderr
    return reading, writing


async def connect(incoming: asyncio.Protocol, outgoing: asyncio.BaseProtocol) -> None:
    loop = asyncio.get_running_loop()
    reading, writing = claim()
    if _is_pollable(writing):
        await loop.connect_write_pipe(lambda: outgoing, open(_widened(writing), "wb", 0))  # noqa: SIM115
    else:
        await loop.create_connection(lambda: outgoing, sock=_bridge(writing, inward=False))
    if _is_pollable(reading):
        await loop.connect_read_pipe(lambda: incoming, open(_widened(reading), "rb", 0))  # noqa: SIM115
    else:
        await loop.create_connection(lambda: incoming, sock=_bridge(reading, inward=True))


def _is_pollable(fd: int) -> bool:
    mode = os.fstat(fd).st_mode
    return sys.platform != "win32" and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))


def _widened(fd: int) -> int:
    """A pipe holds 64 KiB, which makes the two processes take turns 16 times a megabyte."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, CHUNK)
    return fd


def _bridge(fd: int, inward: bool) -> socket.socket:
    """A socket that a thread joins to a file, a terminal or a Windows pipe, which a loop cannot watch."""
    ours, theirs = socket.socketpair()

    def copy_in() -> None:
        with theirs, suppress(OSError), open(fd, "rb", 0) as file:
            while data := file.read(CHUNK):
                theirs.sendall(data)

    def copy_out() -> None:
        with theirs, suppress(OSError), open(fd, "wb") as file:
            while data := theirs.recv(CHUNK):
                file.write(data)
                file.flush()

    # The exit waits for the last of the output, and not for more input.
    threading.Thread(target=copy_in if inward else copy_out, daemon=inward).start()
    return ours
