"""The files that were written after untrusted input, so that an injected note cannot launder itself.

A mark is a path and the checksums of short pieces of what was written. It holds while the file has any of
those pieces. What a command writes is known only once it ends, so until then a span of time stands for its
marks. Paths are absolute.
"""

import os
import stat
import time
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from zlib import crc32

from msgspec import Struct

from ferrule.workspace.ledger import changing, select
from ferrule.workspace.survey import PACKAGE_FOLDERS

PIECE_BYTES = 12
MAX_FILE_BYTES = 100_000
MAX_BATCH_BYTES = 20_000_000
REVIEW_SECONDS = 30 * 24 * 3600
LEASE_NS = 10_000_000_000
CLOCK_TICK_NS = 11_000_000  # File times come from a clock that lags by up to this much.
_GENERATED = {".venv", "venv", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", *PACKAGE_FOLDERS}

Pieces = tuple[int, set[int]]
"""Their width, and their checksums."""
_ANYTHING: Pieces = 0, {crc32(b"")}  # For text too long to take apart: every file has the empty piece.
_INSTALLED: Pieces = -1, set()  # The same for packages and caches, which are many, and can be listed apart.


class Span(Struct):
    """The time in which an untrusted command changes a folder. It outlasts a server that is killed."""

    folder: str
    since: int
    until: int = 0

    def renew(self) -> None:
        """Keep it open. One that is not renewed is closed by whoever next asks about a file."""
        self.until = time.time_ns() + LEASE_NS
        with changing() as ledger:
            ledger.execute("REPLACE INTO spans VALUES (?, ?, ?)", self._row())

    def close(self) -> None:
        """Mark the files that changed in it."""
        changed, skip = set(self.changed(generated=True)), len(self.folder)
        installed = {path for path in changed if not _GENERATED.isdisjoint(path[skip:].split(os.sep)[:-1])}
        label(changed - installed)
        _store(dict.fromkeys(installed, _INSTALLED))
        with changing() as ledger:
            ledger.execute("DELETE FROM spans WHERE folder = ? AND since = ? AND until = ?", self._row())

    def changed(self, generated: bool) -> Iterator[str]:
        return (path for path, status in files(self.folder, generated) if self._covers(status))

    def has_changed(self, path: str) -> bool:
        with suppress(OSError):
            return path.startswith(os.path.join(self.folder, "")) and self._covers(os.lstat(path))
        return False

    def _covers(self, status: os.stat_result) -> bool:
        return stat.S_ISREG(status.st_mode) and self.since <= status.st_ctime_ns <= self.until

    def _row(self) -> tuple[bytes, int, int]:
        return os.fsencode(self.folder), self.since, self.until


def is_untrusted(path: str) -> bool:
    return any(span.has_changed(path) for span in _open_spans()) or _is_tainted(path)


def tainted(folder: str = "", generated: bool = True) -> list[str]:
    """The paths under a folder that have a mark, whether or not it still holds.

    Without `generated`, those that commands wrote in packages and caches are left out.
    """
    top = os.path.join(folder, "")
    changed = [path for span in spans_in(folder) for path in span.changed(generated) if path.startswith(top)]
    query = "SELECT path FROM marks WHERE path BETWEEN ? AND ?" + " AND width >= 0" * (not generated)
    rows = select(query, os.fsencode(top), os.fsencode(top) + b"\xff" * 2)
    return sorted({*changed, *(os.fsdecode(path) for (path,) in rows)})


def stamps(folder: str) -> tuple[dict[str, float], dict[str, float]]:
    """Return when each path at or under a folder was last marked: those written, and those installed."""
    top = os.fsencode(os.path.join(folder, ""))
    query = "SELECT path, min(width), max(reviewed) FROM marks"
    query += " WHERE path BETWEEN ? AND ? OR path = ? GROUP BY path"
    written, installed = {}, {}
    for path, width, stamp in select(query, top, top + b"\xff" * 2, os.fsencode(folder)):
        if width == _INSTALLED[0]:
            installed[os.fsdecode(path)] = stamp
        else:
            written[os.fsdecode(path)] = stamp
    return written, installed


def spans_in(folder: str) -> list[Span]:
    """Return the spans of the untrusted commands that may be changing a folder now."""
    top = os.path.join(folder, "")
    return [span for span in _open_spans() if span.folder.startswith(folder) or top.startswith(span.folder)]


def files(folder: str, generated: bool) -> Iterator[tuple[str, os.stat_result]]:
    """The files under a folder that can be marked, with or without those in packages and caches."""
    if os.path.isfile(folder):
        yield folder, os.lstat(folder)
    waiting = [folder]
    while waiting:
        with suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if entry.is_file(follow_symlinks=False):
                    with suppress(OSError):
                        yield entry.path, os.lstat(entry.path)
                elif entry.is_dir(follow_symlinks=False):
                    is_skipped = entry.name == ".git" or (entry.name in _GENERATED and not generated)
                    waiting += [] if is_skipped else [entry.path]


def label(paths: Iterable[str]) -> None:
    """Mark all that some files now hold."""
    taint, room = {}, MAX_BATCH_BYTES
    for path in paths:
        text = _text_of(path) if room > 0 else None
        room -= len(text or b"")
        taint[path] = _pieces(text)
    _store(taint)


def taint_changed_file(path: str, data: bytes) -> None:
    """Mark what a file is about to gain, so that undoing the change lifts the mark."""
    width, pieces = _pieces(_without_space(data))
    gained = pieces.difference(_windows(_text_of(path) or b"", width))
    _store({path: (width, gained or pieces)})


def has_entry(path: str) -> bool:
    """Return whether a path has a mark, whether or not it still holds."""
    return bool(select("SELECT 1 FROM marks WHERE path = ?", os.fsencode(path)))


def clear(*paths: str) -> None:
    keys = [(os.fsencode(path),) for path in paths if has_entry(path)]
    if keys:
        with changing() as ledger:
            ledger.executemany("DELETE FROM marks WHERE path = ?", keys)


def _open_spans() -> Iterator[Span]:
    for folder, since, until in select("SELECT folder, since, until FROM spans"):
        span = Span(os.fsdecode(folder), since, until)
        if until < time.time_ns():
            span.close()
        else:
            yield span


def _is_tainted(path: str) -> bool:
    taint = dict(select("SELECT width, pieces FROM marks WHERE path = ?", os.fsencode(path)))
    if not taint or not os.path.isfile(path):
        return False
    text = None if _INSTALLED[0] in taint else _text_of(path)
    return text is None or any(
        not set(array("I", pieces)).isdisjoint(_windows(text, width)) for width, pieces in taint.items()
    )


def _without_space(data: bytes) -> bytes | None:
    """What a formatter leaves alone, or None if it is too long."""
    return b"".join(data.split()) if len(data) <= MAX_FILE_BYTES else None


def _text_of(path: str) -> bytes | None:
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return _without_space(file.read(MAX_FILE_BYTES + 1))
    return None


def _pieces(text: bytes | None) -> Pieces:
    if text is None:
        return _ANYTHING
    width = min(PIECE_BYTES, len(text))
    starts = [*range(0, len(text) - width, width), len(text) - width] if text else []
    return width, {crc32(text[start : start + width]) for start in starts}


def _windows(text: bytes, width: int) -> Iterator[int]:
    return (crc32(text[start : start + width]) for start in range(len(text) - width + 1))


def _store(taint: dict[str, Pieces]) -> None:
    if not taint:
        return
    _review()
    with changing() as ledger:
        for path, (width, pieces) in taint.items():
            key = os.fsencode(path), width
            # Earlier pieces stay, since git can bring an earlier version back.
            earlier = ledger.execute("SELECT pieces FROM marks WHERE path = ? AND width = ?", key).fetchone()
            packed = array("I", pieces.union(array("I", earlier[0] if earlier else b""))).tobytes()
            ledger.execute("REPLACE INTO marks VALUES (?, ?, ?, ?)", (*key, time.time(), packed))


def _review() -> None:
    """Drop old marks that no longer hold. A newer one waits, as its file may only be on another branch."""
    due = select("SELECT path FROM marks WHERE reviewed < ? LIMIT 1000", time.time() - REVIEW_SECONDS)
    if due:
        clear(*(os.fsdecode(path) for (path,) in due if not _is_tainted(os.fsdecode(path))))
        with changing() as ledger:
            ledger.executemany(f"UPDATE marks SET reviewed = {time.time()} WHERE path = ?", due)
