"""The ledger is the SQLite file in which `provenance` keeps the taint of files.

It outlives conversations and is shared between processes. This module also knows which paths hold Ferrule's
own state, since no tool may read or change them.
"""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ferrule.core.errors import ToolError
from ferrule.system.disk import user_folder

if TYPE_CHECKING:
    from ferrule.system.sql import Connection

WAIT_SECONDS = 10
_SCHEMA = """
CREATE TABLE IF NOT EXISTS marks (
    path BLOB, width INTEGER, reviewed REAL, pieces BLOB, PRIMARY KEY (path, width));
CREATE INDEX IF NOT EXISTS written ON marks (path, width) WHERE width >= 0;
CREATE TABLE IF NOT EXISTS spans (folder BLOB, since INTEGER, until INTEGER, PRIMARY KEY (folder, since));
"""
_SQLITE_SUFFIXES = ("", "-wal", "-shm", "-journal")
_private_databases: set[str] = set()


def select(query: str, *values: object) -> list[Any]:
    """Return the rows of a query. This creates no ledger: until there is one, it is one system call."""
    if not _exists():
        return []
    with _connected() as connection:
        return connection.execute(query, values)


def version() -> tuple[int, ...]:
    """Return a value that differs after any process has changed the ledger. It is empty if there is none."""
    if not _exists():
        return ()
    with _connected() as connection:
        [(own_changes,)] = connection.execute("SELECT total_changes()")
        [(other_changes,)] = connection.execute("PRAGMA data_version")
        return id(connection), own_changes, other_changes


@contextmanager
def changing() -> "Iterator[Connection]":
    """Start a transaction on the ledger, which is created if there is none."""
    with _connected() as connection, connection.transaction():
        yield connection


def state_folder() -> str:
    """Return the folder of the ledger, the waiting approvals and the saved grants, with links resolved."""
    return os.path.dirname(_file())


def keep_private(database: str | os.PathLike[str]) -> None:
    """Count a SQLite file that holds approvals, and its journals, as part of the state folder."""
    _private_databases.add(os.path.realpath(os.path.expanduser(database)))
    _state_prefixes.cache_clear()


def state_prefixes() -> tuple[str, ...]:
    """Return what each path of Ferrule's state starts with, in lower case and ended by a slash."""
    return _state_prefixes(_file())


@cache
def _state_prefixes(ledger_file: Path) -> tuple[str, ...]:
    paths = [str(ledger_file.parent)]
    paths += [database + suffix for database in _private_databases for suffix in _SQLITE_SUFFIXES]
    return tuple(f"{path}/".replace(os.sep, "/").lower() for path in paths)


@contextmanager
def _connected() -> "Iterator[Connection]":
    from ferrule.system.sql import SqliteConnection

    file = _file()
    try:
        if not _exists():
            SqliteConnection(file).close()
        yield _connection(file, file.stat().st_ino, os.getpid())
    except (OSError, SqliteConnection.errors) as error:
        raise ToolError(f"Cannot use the list of untrusted files, {file}: {error}") from None


@cache
def _connection(file: Path, inode: int, process_id: int) -> "Connection":
    """Return a cached connection. A new one is made after a fork, and after the user deletes the file."""
    from ferrule.system.sql import SqliteConnection

    connection = SqliteConnection(file, WAIT_SECONDS)
    atexit.register(connection.close)
    connection.execute_script(_SCHEMA)
    return connection


def _exists() -> bool:
    return os.access(_file(), os.F_OK)


def _file() -> Path:
    return _file_for(os.environ.get("XDG_STATE_HOME") or os.environ.get("HOME"))


@cache
def _file_for(home: str | None) -> Path:
    """Return the ledger's path. The argument is only the cache's key, since the environment can change."""
    return user_folder("state").resolve() / "untrusted-files.sqlite"
