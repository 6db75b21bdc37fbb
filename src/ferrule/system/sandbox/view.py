"""What one confined process sees of the file system. A back end turns it into a command line."""

import os
import shutil
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

from msgspec import Struct

from ferrule.system.disk import replace_file

if TYPE_CHECKING:
    from tempfile import TemporaryDirectory

# The folders of the home in which package managers keep what they can fetch again. Each mount takes time,
# so some are given only if the program that is named beside them is installed.
_CACHES = {
    **dict.fromkeys((".cache", ".npm", ".local/share/uv"), ""),
    ".cargo": "cargo",
    ".gradle": "java",
    ".m2": "java",
    ".local/share/pnpm": "pnpm",
    "go/pkg": "go",
}


class View(Struct, kw_only=True):
    """A View has absolute paths. Besides them, a process sees only the system's own folders."""

    cwd: str
    temporary: str
    """The folder that it gets for temporary files."""
    caches: str
    """The folder that holds its own caches."""
    read: list[str] = []
    write: list[str] = []
    protected: list[str] = []
    """Paths inside `write` that it can neither change nor move."""
    hidden: list[str] = []
    """Paths that it cannot open."""
    stand_ins: dict[str, bytes] = {}
    """What it reads in the place of some files."""


def is_inside(path: str, folders: Iterable[str]) -> bool:
    """Return whether a path is one of some folders, or lies below one."""
    folders = tuple(folders)
    if not path.startswith(folders):  # This settles nearly every case at once.
        return False
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def outermost(paths: Iterable[str]) -> list[str]:
    """Return the paths that lie below no other."""
    kept: list[str] = []
    for path in sorted(set(paths), key=lambda path: path.split("/")):
        if not is_inside(path, kept[-1:]):
            kept.append(path)
    return kept


@cache
def cache_names() -> list[str]:
    """Return the folders of the home that a process gets as caches of its own."""
    return [name for name, program in _CACHES.items() if not program or shutil.which(program)]


def home_folder() -> str:
    return os.path.abspath(os.path.expanduser("~"))


def temporary_folder() -> "TemporaryDirectory[str]":
    """Return a new folder, which no confined process sees unless it is given it."""
    from tempfile import TemporaryDirectory

    return TemporaryDirectory(dir=private_folder(), ignore_cleanup_errors=True)


def private_folder() -> str:
    """Return this process's folder for the files of its sandboxes."""
    folder = _private_folder(os.getpid())
    if not os.path.isdir(folder):  # A cleaner of old files may have removed it.
        os.makedirs(folder, 0o700, exist_ok=True)
    return folder


def stored(data: bytes) -> str:
    """Return the path of a private file that holds some data."""
    from hashlib import sha256

    path = os.path.join(private_folder(), sha256(data).hexdigest())
    if not os.path.exists(path):
        replace_file(path, data)
    return path


@cache
def _private_folder(process: int) -> str:
    import atexit
    from tempfile import mkdtemp

    folder = os.path.realpath(mkdtemp(prefix="ferrule-"))

    @atexit.register
    def remove() -> None:
        if os.getpid() == process:  # A forked child leaves its parent's folder alone.
            shutil.rmtree(folder, ignore_errors=True)

    return folder
