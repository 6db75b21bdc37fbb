"""This module learns from the kernel whether a process has opened a tainted file.

The kernel does not say who opened a file, so another program's read counts too. Where the kernel cannot
tell at all, as on macOS, every tainted file counts as opened.
"""

import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from weakref import WeakSet

from msgspec import Struct

from ferrule.system.inotify import OVERFLOW, Inotify
from ferrule.workspace import ledger, provenance
from ferrule.workspace.git_store import git_copies_of

_lock = threading.Lock()


class _Version(Struct, frozen=True):
    """A _Version changes whenever a file or its taint record does."""

    inode: int
    changed_ns: int
    tainted_at: float | None


class _Identity(Struct, frozen=True):
    """An _Identity holds what a file keeps when it is moved or linked to, and its number of names."""

    inode: int
    modified_ns: int
    link_count: int


class ReadLog:
    """A ReadLog collects the tainted files that are opened after it is created.

    Moving a file or linking to it does not open it, so the log also remembers where each tainted file was.
    """

    def __init__(self) -> None:
        self.paths: set[str] = set()
        self._identities: dict[str, _Identity | None] = {}

    def remember(self, tainted_paths: Iterable[str]) -> None:
        self._identities = {path: _identity(path) for path in tainted_paths}

    def moved_files(self) -> set[tuple[int, int]]:
        """Return the inode and modification time of each tainted file that may have a new name."""
        moved = set()
        for path, before in self._identities.items():
            if before and _identity(path) != before:
                moved.add((before.inode, before.modified_ns))
        return moved

    def taint_new_names(self, folders: Iterable[str]) -> None:
        """Taint the paths in some folders to which a tainted file has been moved or linked."""
        moved = self.moved_files()
        if not moved:
            return
        for folder in folders:
            files = provenance.files(folder, generated=False)
            provenance.taint_files(
                path for path, status in files if (status.st_ino, status.st_mtime_ns) in moved
            )


class ReadWatcher:
    """A ReadWatcher watches the tainted files in some folders. Any thread may use it."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._tainted: set[str] = set()
        """These files are tainted now. Installed packages are not included."""
        self._folders = folders
        self._inotify: Inotify | None = None
        self._logs: WeakSet[ReadLog] = WeakSet()
        self._records_version: tuple[int, ...] = ()
        self._written: dict[str, float] = {}
        self._installed: dict[str, float] = {}
        self._spans: list[provenance.Span] = []
        self._checked: dict[str, _Version] = {}
        self._watched: dict[int, set[str]] = {}
        """This maps a watch descriptor to the tainted paths whose content the watched file has."""
        self._unwatched: set[str] = set()

    @property
    def has_records(self) -> bool:
        """Return whether any file in the folders has been tainted, or an untrusted command is writing."""
        return bool(self._written or self._installed or self._spans)

    def new_log(self) -> ReadLog:
        """Return a log for a process that is about to start."""
        with _lock:
            self._update()
            log = ReadLog()
            log.remember(self._tainted)
            self._logs.add(log)
            return log

    def catch_up(self) -> None:
        """Watch the files that were tainted while the processes were idle, without counting them as read."""
        with _lock:
            self._update(were_idle=True)
            for log in self._logs:
                log.remember(self._tainted)

    def opened(self, *logs: ReadLog) -> list[str]:
        """Return the tainted files that were or may have been opened, unless they have since been trusted."""
        with _lock:
            self._update()
            paths = self._unwatched.union(*(log.paths for log in logs))
            return sorted(path for path in paths if self._has_record(path))

    def _has_record(self, path: str) -> bool:
        return path in self._written or path in self._installed or path in self._tainted

    def _update(self, were_idle: bool = False) -> None:
        if not self._folders:
            return
        version = ledger.version()
        new_paths = []
        if version != self._records_version or self._spans:
            new_paths = self._load_records()
            self._records_version = version
        if not self.has_records and not self._tainted:
            return
        candidates = set(self._written)
        for span in self._spans:
            candidates.update(span.changed(generated=True))
        self._read_events()
        self._tainted &= candidates
        for path in candidates:
            if self._watch_if_newly_tainted(path):
                new_paths.append(path)
        if not were_idle:  # A running process may have opened a file before it was watched.
            for log in self._logs:
                log.paths.update(new_paths)

    def _load_records(self) -> list[str]:
        """Load the folders' taint records. Watch the installed files that are new, and return them."""
        known = self._installed
        self._written, self._installed, self._spans = {}, {}, []
        for folder in self._folders:
            self._spans += provenance.spans_in(folder)
            written, installed = provenance.taint_times(folder)
            self._written |= written
            self._installed |= installed
        # Installed files are too many to check for every command, so they stay tainted whatever they contain.
        new_paths = [path for path, tainted_at in self._installed.items() if known.get(path) != tainted_at]
        for path in new_paths:
            self._watch(path, path)
        return new_paths

    def _watch_if_newly_tainted(self, path: str) -> bool:
        """Watch a file if it has changed and is tainted, and return whether that is so.

        The check opens the file, so it is made only once for each version, and shared by all watchers.
        """
        try:
            status = os.stat(path)
        except OSError:
            self._forget(path)
            return False
        version = _Version(status.st_ino, status.st_ctime_ns, self._written.get(path))
        if self._checked.get(path) == version:
            return False
        self._forget(path)
        self._checked[path] = version
        copies = _copies_if_tainted(path, version, ledger.state_folder())
        if copies is None:
            return False
        self._read_events()  # This discards the events that the check itself has caused.
        self._tainted.add(path)
        for file in (path, *copies):
            self._watch(file, path)
        return True

    def _forget(self, path: str) -> None:
        self._tainted.discard(path)
        self._unwatched.discard(path)
        self._checked.pop(path, None)

    def _watch(self, file: str, tainted_path: str) -> None:
        try:
            if self._inotify is None:
                self._inotify = Inotify()
            with suppress(FileNotFoundError, NotADirectoryError):
                self._watched.setdefault(self._inotify.watch(file), set()).add(tainted_path)
        except OSError:
            self._unwatched.add(tainted_path)

    def _read_events(self) -> None:
        watches = self._inotify.read() if self._inotify else set()
        if OVERFLOW in watches:
            watches = set(self._watched)
        paths = {path for watch in watches for path in self._watched.get(watch, ())}
        paths = {path for path in paths if path in self._tainted or path in self._installed}
        for log in self._logs:
            log.paths |= paths


def _identity(path: str) -> _Identity | None:
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return _Identity(status.st_ino, status.st_mtime_ns, status.st_nlink)


@lru_cache(maxsize=65_536)
def _copies_if_tainted(path: str, version: _Version, state_folder: str) -> list[str] | None:
    """Return git's copies of a file, or None if it is untainted. The other arguments only key the cache."""
    return list(git_copies_of(path)) if provenance.is_untrusted(path) else None
