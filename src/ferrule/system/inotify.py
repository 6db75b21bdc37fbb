"""This module wraps Linux's inotify, which reports that a file has been opened."""

import ctypes
import os
import struct
import sys
import weakref

_OPEN = 0x20
_DONT_FOLLOW = 0x2000000
_EVENT = struct.Struct("iIII")
OVERFLOW = -1
"""This watch descriptor means that the kernel has dropped events."""


class Inotify:
    """An Inotify reports on the files that it watches, whichever process opens them. Raises `OSError`."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise OSError("only Linux has inotify")
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._descriptor: int = _checked(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        weakref.finalize(self, os.close, self._descriptor)

    def watch(self, path: str) -> int:
        """Watch a file, and return its watch descriptor, which is the same each time for one file."""
        events = _OPEN | _DONT_FOLLOW
        return _checked(self._libc.inotify_add_watch(self._descriptor, os.fsencode(path), events))

    def read(self) -> set[int]:
        """Return the watch descriptors of the files opened since the last read, and perhaps `OVERFLOW`."""
        watches: set[int] = set()
        while True:
            try:
                data = os.read(self._descriptor, 1 << 16)
            except BlockingIOError:
                return watches
            # Events for a file, unlike those for a folder, carry no name, so they all have the same size.
            for watch, events, _, _ in _EVENT.iter_unpack(data):
                if watch == OVERFLOW or events & _OPEN:
                    watches.add(watch)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
