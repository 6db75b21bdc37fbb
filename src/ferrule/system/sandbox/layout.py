"""This module describes the files that a confined process sees. A back end makes a command line of that."""

import os
import shutil
from collections.abc import Iterable
from functools import cache

from msgspec import Struct

# Package managers keep their downloads in these folders of the home folder. Each mount takes time, so a
# folder that has a program beside it is mounted only if that program is installed.
_CACHES = {
    ".cache": None,
    ".npm": None,
    ".local/share/uv": None,
    ".cargo": "cargo",
    ".gradle": "java",
    ".m2": "java",
    ".local/share/pnpm": "pnpm",
    "go/pkg": "go",
}


class Layout(Struct, kw_only=True):
    """A Layout lists the absolute paths that a process sees in addition to the system's own folders."""

    cwd: str
    temporary: str = ""
    """The process gets this folder for its temporary files."""
    caches: str = ""
    """This folder holds the process's own package caches."""
    read: list[str] = []
    write: list[str] = []
    protected: list[str] = []
    """The process can neither change nor move these paths, although they lie inside `write`."""
    hidden: list[str] = []
    """The process cannot open these paths."""
    replacements: dict[str, bytes] = {}
    """The process reads these contents instead of the real files at these paths."""

    def covered_paths(self) -> set[str]:
        """Return the outermost paths that are hidden, protected or replaced. Each needs its own mount."""
        hidden = outermost(self.hidden)
        protected = outermost(path for path in self.protected if is_inside(path, self.write))
        others = [*protected, *self.replacements]
        return {*hidden, *(path for path in others if not is_inside(path, hidden))}

    def cache_folders(self) -> dict[str, str]:
        """Return the real folder of each cache, keyed by its usual path below the home folder."""
        return {name: os.path.join(self.caches, name.replace("/", "-")) for name in _cache_names()}


@cache
def _cache_names() -> list[str]:
    return [name for name, program in _CACHES.items() if program is None or shutil.which(program)]


def is_inside(path: str, folders: Iterable[str]) -> bool:
    """Return whether a path is one of the folders, or lies below one."""
    folders = tuple(folders)
    if not path.startswith(folders):  # This quick test settles nearly every case.
        return False
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def outermost(paths: Iterable[str]) -> list[str]:
    """Return the paths that do not lie below any of the others."""
    kept: list[str] = []
    for path in sorted(set(paths), key=lambda path: path.split("/")):
        if not is_inside(path, kept[-1:]):
            kept.append(path)
    return kept


def home_folder() -> str:
    return os.path.abspath(os.path.expanduser("~"))
