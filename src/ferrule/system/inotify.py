"""Linux's inotify, for learning that a file has been opened."""

import ctypes
import os
import struct
import sys
import weakref

_OPEN, _DONT_FOLLOW = 0x20, 0x2000000
_EVENT = struct.Struct("iIII")
OVERFLOW = -1


class Inotify:
    """An Inotify reports on the files that it watches, whichever process opens them. Raises `OSError`."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise OSError("only Linux has inotify")
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._descriptor: int = _checked(self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        weakref.finalize(self, os.close, self._descriptor)

    def watch(self, path: str) -> int:
        """Return the number by which a file is reported. A file that is watched already keeps its number."""
        events = _OPEN | _DONT_FOLLOW
        return _checked(self._libc.inotify_add_watch(self._descriptor, os.fsencode(path), events))

    def read(self) -> set[int]:
        """Return the numbers of the files that were opened since the last read, or `OVERFLOW` among them."""
        numbers: set[int] = set()
        while True:
            try:
                data = os.read(self._descriptor, 1 << 16)
            except BlockingIOError:
                return numbers
            # The events of a file, unlike a folder's, have no name, and so have one size.
            for number, events, _, _ in _EVENT.iter_unpack(data):
                if number == OVERFLOW or events & _OPEN:
                    numbers.add(number)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
