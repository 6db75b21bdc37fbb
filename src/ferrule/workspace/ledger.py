"""The database behind `provenance`. It outlives conversations and is shared between processes."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ferrule.core.errors import ToolError
from ferrule.system.disk import user_folder

if TYPE_CHECKING:
    from sqlite3 import Connection

_SCHEMA = """
CREATE TABLE IF NOT EXISTS marks (
    path BLOB, width INTEGER, reviewed REAL, pieces BLOB, PRIMARY KEY (path, width));
CREATE INDEX IF NOT EXISTS written ON marks (path, width) WHERE width >= 0;
CREATE TABLE IF NOT EXISTS spans (folder BLOB, since INTEGER, until INTEGER, PRIMARY KEY (folder, since));
"""
_turn = threading.Lock()
_databases: set[str] = set()


def select(query: str, *values: object) -> list[Any]:
    """Reading makes no ledger, so it costs one system call until something is marked."""
    if not os.access(_file(), os.F_OK):
        return []
    with _ledger() as ledger:
        return ledger.execute(query, values).fetchall()


def version() -> tuple[int, ...]:
    """Return a value that differs after any process has changed the ledger. It is empty if there is none."""
    if not os.access(_file(), os.F_OK):
        return ()
    with _ledger() as ledger:
        return id(ledger), ledger.total_changes, ledger.execute("PRAGMA data_version").fetchone()[0]


@contextmanager
def changing() -> "Iterator[Connection]":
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
    ledger.executescript(_SCHEMA)
    return ledger


def state_folder() -> str:
    """Return the folder of the ledger, the waiting approvals and the saved grants, with links resolved."""
    return os.path.dirname(_file())


def keep_private(database: str | os.PathLike[str]) -> None:
    """Count a SQLite file that holds approvals, and its journals, as part of the state folder."""
    _databases.add(os.path.realpath(os.path.expanduser(database)))
    _prefixes.cache_clear()


def state_prefixes() -> tuple[str, ...]:
    """Return what each path of Ferrule's state starts with, in lower case and ended by a slash."""
    return _prefixes(_file())


@cache
def _prefixes(ledger: Path) -> tuple[str, ...]:
    paths = [f"{database}{suffix}" for database in _databases for suffix in ("", "-wal", "-shm", "-journal")]
    return tuple(f"{path}/".replace(os.sep, "/").lower() for path in [ledger.parent, *paths])


def _file() -> Path:
    return _file_given(os.environ.get("XDG_STATE_HOME") or os.environ.get("HOME"))


@cache
def _file_given(home: str | None) -> Path:
    return user_folder("state").resolve() / "untrusted-files.sqlite"
