"""What one confined process sees of the file system. A back end turns it into a command line."""

import os
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

from msgspec import Struct

from ferrule.system.disk import replace_file

if TYPE_CHECKING:
    from tempfile import TemporaryDirectory

# The folders of the home in which package managers keep what they can fetch again.
CACHES = (".cache", ".npm", ".cargo", ".gradle", ".m2", ".local/share/uv", ".local/share/pnpm", "go/pkg")


class View(Struct, kw_only=True):
    """A View has absolute paths. Besides them, a process sees only the system's own folders."""

    cwd: str
    temporary: str
    """The folder that it gets for temporary files."""
    caches: str
    """The folder that holds its own `CACHES`."""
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
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def outermost(paths: Iterable[str]) -> list[str]:
    """Return the paths that lie below no other."""
    kept: list[str] = []
    for path in sorted(set(paths), key=lambda path: path.split("/")):
        if not is_inside(path, kept[-1:]):
            kept.append(path)
    return kept


def home_folder() -> str:
    return os.path.abspath(os.path.expanduser("~"))


def temporary_folder() -> "TemporaryDirectory[str]":
    """Return a new folder, which no confined process sees unless it is given it."""
    from tempfile import TemporaryDirectory

    return TemporaryDirectory(dir=private_folder(), ignore_cleanup_errors=True)


def private_folder() -> str:
    """Return this process's folder for the files of its sandboxes."""
    folder = _private_folder(os.getpid())
    os.makedirs(folder, 0o700, exist_ok=True)  # A cleaner of old files may have removed it.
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
    import shutil
    from tempfile import mkdtemp

    folder = os.path.realpath(mkdtemp(prefix="ferrule-"))

    @atexit.register
    def remove() -> None:
        if os.getpid() == process:  # A forked child leaves its parent's folder alone.
            shutil.rmtree(folder, ignore_errors=True)

    return folder
