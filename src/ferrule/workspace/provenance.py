"""Track the files that were written after untrusted input, so that an injected note cannot launder itself.

A file's taint is stored as its absolute path and the checksums of short pieces of what was written. The taint
holds while the file has any of those pieces. What a command writes is known only once it ends, so until then
every file that changes during the command's `Span` counts as tainted.
"""

import os
import stat
import time
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple
from zlib import crc32

from msgspec import Struct

from ferrule.workspace import ledger
from ferrule.workspace.scan import PACKAGE_FOLDERS

PIECE_BYTES = 12
MAX_FILE_BYTES = 100_000
MAX_BATCH_BYTES = 20_000_000
REVIEW_SECONDS = 30 * 24 * 3600
LEASE_NS = 10_000_000_000
CLOCK_TICK_NS = 11_000_000
"""File times come from a clock that lags by up to this much."""
_GENERATED_FOLDERS = {
    *(".venv", "venv", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"),
    *PACKAGE_FOLDERS,
}


class Pieces(NamedTuple):
    """Pieces stand for a text: they are the checksums of its consecutive parts of `width` bytes."""

    width: int
    checksums: set[int]


_ANY_CONTENT = Pieces(0, {crc32(b"")})
"""This stands for a text that is too long to split. Every file has the empty piece, so the taint stays."""
_INSTALLED = Pieces(-1, set())
"""This does the same for packages and caches. They are many, and their width lets a query leave them out."""


class Span(Struct):
    """A Span is the time in which an untrusted command changes a folder.

    It is stored, so that the command's files are tainted even if the server is killed.
    """

    folder: str
    since: int
    until: int = 0

    def renew(self) -> None:
        """Keep the span open. If it is not renewed in time, whoever next asks about a file closes it."""
        self.until = time.time_ns() + LEASE_NS
        with ledger.changing() as database:
            database.execute("REPLACE INTO spans VALUES (?, ?, ?)", self._row())

    def close(self) -> None:
        """Taint the files that changed during the span, and delete it."""
        changed = set(self.changed(generated=True))
        installed = {path for path in changed if self._is_generated(path)}
        taint_files(changed - installed)
        _store(dict.fromkeys(installed, _INSTALLED))
        with ledger.changing() as database:
            database.execute("DELETE FROM spans WHERE folder = ? AND since = ? AND until = ?", self._row())

    def changed(self, generated: bool) -> Iterator[str]:
        """Yield the files that changed during the span, with or without those in packages and caches."""
        return (path for path, status in files(self.folder, generated) if self._covers(status))

    def has_changed(self, path: str) -> bool:
        """Return whether a file is in the span's folder and changed during the span."""
        try:
            return path.startswith(os.path.join(self.folder, "")) and self._covers(os.lstat(path))
        except OSError:
            return False

    def _covers(self, status: os.stat_result) -> bool:
        return stat.S_ISREG(status.st_mode) and self.since <= status.st_ctime_ns <= self.until

    def _is_generated(self, path: str) -> bool:
        folder_names = path.removeprefix(self.folder).split(os.sep)[:-1]
        return not _GENERATED_FOLDERS.isdisjoint(folder_names)

    def _row(self) -> tuple[bytes, int, int]:
        return os.fsencode(self.folder), self.since, self.until


def is_untrusted(path: str) -> bool:
    """Return whether a file holds text that was written after untrusted input."""
    return any(span.has_changed(path) for span in _open_spans()) or _taint_holds(path)


def tainted_paths(folder: str = "", generated: bool = True) -> list[str]:
    """Return the paths under a folder that were tainted, whether or not their taint still holds.

    Without `generated`, those that commands wrote in packages and caches are left out.
    """
    prefix = os.path.join(folder, "")
    paths = {path for span in spans_in(folder) for path in span.changed(generated) if path.startswith(prefix)}
    query = "SELECT path FROM marks WHERE path BETWEEN ? AND ?"
    if not generated:
        query += " AND width >= 0"
    paths.update(os.fsdecode(path) for (path,) in ledger.select(query, *_path_range(folder)))
    return sorted(paths)


def taint_times(folder: str) -> tuple[dict[str, float], dict[str, float]]:
    """Return when each path at or under a folder was last tainted: those written, and those installed."""
    query = """SELECT path, min(width), max(reviewed) FROM marks
        WHERE path BETWEEN ? AND ? OR path = ? GROUP BY path"""
    written = {}
    installed = {}
    for path, width, tainted_at in ledger.select(query, *_path_range(folder), os.fsencode(folder)):
        if width == _INSTALLED.width:
            installed[os.fsdecode(path)] = tainted_at
        else:
            written[os.fsdecode(path)] = tainted_at
    return written, installed


def spans_in(folder: str) -> list[Span]:
    """Return the spans of the untrusted commands that may be changing a folder now."""
    prefix = os.path.join(folder, "")
    return [
        span for span in _open_spans() if span.folder.startswith(folder) or prefix.startswith(span.folder)
    ]


def files(folder: str, generated: bool) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the files under a folder that can be tainted, with or without those in packages and caches."""
    if os.path.isfile(folder):
        yield folder, os.lstat(folder)
    skipped_names = {".git"} if generated else {".git", *_GENERATED_FOLDERS}
    folders = [folder]
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.is_file(follow_symlinks=False):
                    with suppress(OSError):
                        yield entry.path, os.lstat(entry.path)
                elif entry.is_dir(follow_symlinks=False) and entry.name not in skipped_names:
                    folders.append(entry.path)


def taint_files(paths: Iterable[str]) -> None:
    """Taint all the text that some files now hold."""
    pieces_by_path = {}
    bytes_left = MAX_BATCH_BYTES
    for path in paths:
        text = _text_of(path) if bytes_left > 0 else None
        if text:
            bytes_left -= len(text)
        pieces_by_path[path] = _pieces(text)
    _store(pieces_by_path)


def taint_changed_file(path: str, data: bytes) -> None:
    """Taint only the text that a file is about to gain, so that undoing the change lifts the taint."""
    width, checksums = _pieces(_without_whitespace(data))
    gained = checksums.difference(_sliding_checksums(_text_of(path) or b"", width))
    _store({path: Pieces(width, gained or checksums)})


def has_entry(path: str) -> bool:
    """Return whether a path was tainted, whether or not its taint still holds."""
    return bool(ledger.select("SELECT 1 FROM marks WHERE path = ?", os.fsencode(path)))


def clear(*paths: str) -> None:
    """Remove the taint of some files."""
    recorded = [path for path in paths if has_entry(path)]
    if recorded:
        with ledger.changing() as database:
            for path in recorded:
                database.execute("DELETE FROM marks WHERE path = ?", [os.fsencode(path)])


def _path_range(folder: str) -> tuple[bytes, bytes]:
    """Return the bounds between which all paths under a folder sort."""
    prefix = os.fsencode(os.path.join(folder, ""))
    return prefix, prefix + b"\xff\xff"


def _open_spans() -> Iterator[Span]:
    """Yield the spans that are open, and close those that were not renewed in time."""
    for folder, since, until in ledger.select("SELECT folder, since, until FROM spans"):
        span = Span(os.fsdecode(folder), since, until)
        if until < time.time_ns():
            span.close()
        else:
            yield span


def _taint_holds(path: str) -> bool:
    packed_by_width = dict(ledger.select("SELECT width, pieces FROM marks WHERE path = ?", os.fsencode(path)))
    if not packed_by_width or not os.path.isfile(path):
        return False
    if _INSTALLED.width in packed_by_width:
        return True
    text = _text_of(path)
    if text is None:
        return True
    for width, packed in packed_by_width.items():
        if not _unpack(packed).isdisjoint(_sliding_checksums(text, width)):
            return True
    return False


def _without_whitespace(data: bytes) -> bytes | None:
    """Return the part of a text that a formatter leaves alone, or None if the text is too long."""
    return b"".join(data.split()) if len(data) <= MAX_FILE_BYTES else None


def _text_of(path: str) -> bytes | None:
    """Return a file's text without whitespace, or None if it is too long or unreadable."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return _without_whitespace(file.read(MAX_FILE_BYTES + 1))
    return None


def _pieces(text: bytes | None) -> Pieces:
    if text is None:
        return _ANY_CONTENT
    if not text:
        return Pieces(0, set())
    width = min(PIECE_BYTES, len(text))
    last_start = len(text) - width  # The last piece overlaps the one before it, so that it has full width.
    starts = [*range(0, last_start, width), last_start]
    return Pieces(width, {crc32(text[start : start + width]) for start in starts})


def _sliding_checksums(text: bytes, width: int) -> Iterator[int]:
    """Yield the checksum of the piece at every position of a text, since an edit can shift the pieces."""
    return (crc32(text[start : start + width]) for start in range(len(text) - width + 1))


def _pack(checksums: set[int]) -> bytes:
    return array("I", checksums).tobytes()


def _unpack(packed: bytes) -> set[int]:
    return set(array("I", packed))


def _store(pieces_by_path: dict[str, Pieces]) -> None:
    if not pieces_by_path:
        return
    _drop_old_taint()
    with ledger.changing() as database:
        for path, (width, checksums) in pieces_by_path.items():
            key = os.fsencode(path), width
            # Earlier pieces stay, since git can bring an earlier version back.
            for (earlier,) in database.execute("SELECT pieces FROM marks WHERE path = ? AND width = ?", key):
                checksums = checksums | _unpack(earlier)
            database.execute("REPLACE INTO marks VALUES (?, ?, ?, ?)", [*key, time.time(), _pack(checksums)])


def _drop_old_taint() -> None:
    """Drop old taint that no longer holds. Newer taint stays, as its file may only be on another branch."""
    cutoff = time.time() - REVIEW_SECONDS
    due = [path for (path,) in ledger.select("SELECT path FROM marks WHERE reviewed < ? LIMIT 1000", cutoff)]
    if not due:
        return
    clear(*(path for path in map(os.fsdecode, due) if not _taint_holds(path)))
    with ledger.changing() as database:
        for path in due:
            database.execute("UPDATE marks SET reviewed = ? WHERE path = ?", [time.time(), path])
