"""The files that were written after untrusted input, so that an injected note cannot launder itself.

A mark is a path and the checksums of short pieces of what was written. It holds while the file has any of
those pieces. The ledger outlives conversations and is shared between processes. Paths are absolute.
"""

import atexit
import os
import threading
import time
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zlib import crc32

from ferrule.core.errors import ToolError
from ferrule.system.disk import user_folder

if TYPE_CHECKING:
    from sqlite3 import Connection

PIECE_BYTES = 12
MAX_FILE_BYTES = 100_000
MAX_BATCH_BYTES = 20_000_000
REVIEW_SECONDS = 30 * 24 * 3600
_SCHEMA = """CREATE TABLE IF NOT EXISTS marks (
    path BLOB, width INTEGER, reviewed REAL, pieces BLOB, PRIMARY KEY (path, width))"""
_turn = threading.Lock()

Pieces = tuple[int, set[int]]
"""Their width, and their checksums."""
_ANYTHING: Pieces = 0, {crc32(b"")}  # For text too long to take apart: every file has the empty piece.


def is_untrusted(path: str) -> bool:
    marks = _select("SELECT width, pieces FROM marks WHERE path = ?", os.fsencode(path))
    if not marks or not os.path.isfile(path):
        return False
    text = _text_of(path)
    return text is None or any(
        not set(array("I", pieces)).isdisjoint(_windows(text, width)) for width, pieces in marks
    )


def marked(folder: str = "") -> list[str]:
    """The paths under a folder that have a mark, whether or not it still holds."""
    top = os.fsencode(os.path.join(folder, ""))
    rows = _select("SELECT DISTINCT path FROM marks WHERE path BETWEEN ? AND ?", top, top + b"\xff" * 2)
    return [os.fsdecode(path) for (path,) in rows]


def mark(paths: Iterable[str]) -> None:
    """Mark all that some files now hold."""
    marks, room = {}, MAX_BATCH_BYTES
    for path in paths:
        text = _text_of(path) if room > 0 else None
        room -= len(text or b"")
        marks[path] = _pieces(text)
    _store(marks)


def mark_change(path: str, data: bytes) -> None:
    """Mark what a file is about to gain, so that undoing the change lifts the mark."""
    width, pieces = _pieces(_without_space(data))
    gained = pieces.difference(_windows(_text_of(path) or b"", width))
    _store({path: (width, gained or pieces)})


def clear(*paths: str) -> None:
    keys = [(key,) for key in map(os.fsencode, paths) if _select("SELECT 1 FROM marks WHERE path = ?", key)]
    if keys:
        with _changing() as ledger:
            ledger.executemany("DELETE FROM marks WHERE path = ?", keys)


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


def _store(marks: dict[str, Pieces]) -> None:
    if not marks:
        return
    _review()
    with _changing() as ledger:
        for path, (width, pieces) in marks.items():
            key = os.fsencode(path), width
            # Earlier pieces stay, since git can bring an earlier version back.
            earlier = ledger.execute("SELECT pieces FROM marks WHERE path = ? AND width = ?", key).fetchone()
            packed = array("I", pieces.union(array("I", earlier[0] if earlier else b""))).tobytes()
            ledger.execute("REPLACE INTO marks VALUES (?, ?, ?, ?)", (*key, time.time(), packed))


def _review() -> None:
    """Drop old marks that no longer hold. A newer one waits, as its file may only be on another branch."""
    due = _select("SELECT path FROM marks WHERE reviewed < ? LIMIT 1000", time.time() - REVIEW_SECONDS)
    if due:
        clear(*(os.fsdecode(path) for (path,) in due if not is_untrusted(os.fsdecode(path))))
        with _changing() as ledger:
            ledger.executemany(f"UPDATE marks SET reviewed = {time.time()} WHERE path = ?", due)


def _select(query: str, *values: object) -> list[Any]:
    """Reading makes no ledger, so it costs one system call until something is marked."""
    if not os.access(_file(), os.F_OK):
        return []
    with _ledger() as ledger:
        return ledger.execute(query, values).fetchall()


@contextmanager
def _changing() -> "Iterator[Connection]":
    from ferrule.system.sqlite import transaction

    with _ledger() as ledger, transaction(ledger):
        yield ledger


@contextmanager
def _ledger() -> "Iterator[Connection]":
    import sqlite3

    from ferrule.system.sqlite import connect

    file = _file()
    try:
        with _turn:
            if not file.exists():
                connect(file).close()
            yield _connection(file, file.stat().st_ino, os.getpid())
    except (OSError, sqlite3.Error) as error:
        raise ToolError(f"Cannot use the list of untrusted files, {file}: {error}") from None


@cache
def _connection(file: Path, inode: int, process: int) -> "Connection":
    """Made anew after a fork, and when the user has deleted the file."""
    from ferrule.system.sqlite import connect

    ledger = connect(file, wait=10)
    atexit.register(ledger.close)
    ledger.execute(_SCHEMA)
    return ledger


def _file() -> Path:
    return _file_given(os.environ.get("XDG_STATE_HOME") or os.environ.get("HOME"))


@cache
def _file_given(home: str | None) -> Path:
    return user_folder("state") / "untrusted-files.sqlite"
