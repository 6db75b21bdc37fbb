"""Learning from the kernel whether a process has opened an untrusted file.

The kernel does not say who opened a file, so another program's read counts too. Where nothing can be
learnt, as on macOS, every untrusted file counts as opened.
"""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from weakref import WeakSet

from ferrule.system.inotify import OVERFLOW, Inotify
from ferrule.workspace import ledger, provenance
from ferrule.workspace.git_store import objects_of

Version = tuple[int, int]
"""A file's inode and the time of its last change."""
_lock = threading.Lock()


class Reads:
    """Reads collects the untrusted files that are opened from the time when it is made."""

    def __init__(self) -> None:
        self.paths: set[str] = set()


class TaintedFiles:
    """MarkedFiles keeps the kernel's watch on the untrusted files in some folders. Any thread may use it."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = folders
        self._inotify: Inotify | None = None
        self._readers: WeakSet[Reads] = WeakSet()
        self._ledger_version: tuple[int, ...] = ()
        self._written: dict[str, float] = {}
        self._installed: dict[str, float] = {}
        self._spans: list[provenance.Span] = []
        self._judged: dict[str, tuple[Version, float | None]] = {}
        self._watched: dict[int, set[str]] = {}
        """By the number of a watch, the marked paths whose text that file has."""
        self._unwatched: set[str] = set()
        self.untrusted: set[str] = set()
        """The files whose marks hold now, but for installed ones."""

    @property
    def has_any(self) -> bool:
        return bool(self._written or self._installed or self._spans)

    def start(self) -> Reads:
        """Start to collect, just before a process starts."""
        with _lock:
            self._update()
            reads = Reads()
            self._readers.add(reads)
            return reads

    def catch_up(self) -> None:
        """Watch the files that were marked while the processes were idle."""
        with _lock:
            self._update(are_idle=True)

    def opened(self, *readers: Reads) -> list[str]:
        """Return the untrusted files that have been opened, or may have been, and that nobody has trusted."""
        with _lock:
            self._update()
            paths = self._unwatched.union(*(reads.paths for reads in readers))
            return sorted(path for path in paths if self._is_tainted(path))

    def _is_tainted(self, path: str) -> bool:
        return path in self._written or path in self._installed or path in self.untrusted

    def _update(self, are_idle: bool = False) -> None:
        if not self._folders:
            return
        version = ledger.version()
        new_paths = []
        if version != self._ledger_version or self._spans:
            new_paths = self._load()
            self._ledger_version = version
        if not self.has_any and not self.untrusted:
            return
        candidates = set(self._written)
        for span in self._spans:
            candidates.update(span.changed(generated=True))
        self._collect()
        self.untrusted &= candidates
        new_paths += [path for path in candidates if self._judge(path)]
        if not are_idle:  # A process that is running may have opened a file before it was watched.
            for reads in self._readers:
                reads.paths.update(new_paths)

    def _load(self) -> list[str]:
        """Read the ledger. Watch the installed files that are new in it, and return them."""
        known = self._installed
        self._written, self._installed, self._spans = {}, {}, []
        for folder in self._folders:
            self._spans += provenance.spans_in(folder)
            written, installed = provenance.stamps(folder)
            self._written |= written
            self._installed |= installed
        # Installed files are too many to look at for every command, and their marks hold whatever they say.
        new_paths = [path for path, stamp in self._installed.items() if known.get(path) != stamp]
        for path in new_paths:
            self._watch(path, path)
        return new_paths

    def _judge(self, path: str) -> bool:
        """Watch a new version of a file if its mark holds, and return whether that was done.

        Finding that out opens the file, so it is done once for each version, and for all who watch it.
        """
        try:
            status = os.stat(path)
        except OSError:
            self.untrusted.discard(path)
            self._unwatched.discard(path)
            self._judged.pop(path, None)
            return False
        state = (status.st_ino, status.st_ctime_ns), self._written.get(path)
        if self._judged.get(path) == state:
            return False
        self._judged[path] = state
        self.untrusted.discard(path)
        self._unwatched.discard(path)
        copies = _copies_if_untrusted(path, state, ledger.state_folder())
        if copies is not None:
            self._collect()  # This drops the events of the reading just done.
            self.untrusted.add(path)
            for file in (path, *copies):
                self._watch(file, path)
        return path in self.untrusted

    def _watch(self, file: str, path: str) -> None:
        try:
            self._inotify = self._inotify or Inotify()
            with suppress(FileNotFoundError, NotADirectoryError):
                self._watched.setdefault(self._inotify.watch(file), set()).add(path)
        except OSError:
            self._unwatched.add(path)

    def _collect(self) -> None:
        numbers = self._inotify.read() if self._inotify else set()
        if OVERFLOW in numbers:
            numbers = set(self._watched)
        paths = {path for number in numbers for path in self._watched.get(number, ())}
        paths = {path for path in paths if path in self.untrusted or path in self._installed}
        for reads in self._readers:
            reads.paths |= paths


@lru_cache(maxsize=65_536)
def _copies_if_untrusted(path: str, state: object, ledger_folder: str) -> list[str] | None:
    """Return the other files that hold a file's text, if its mark holds. Only `path` is used."""
    return list(objects_of(path)) if provenance.is_untrusted(path) else None
