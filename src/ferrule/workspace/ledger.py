"""This module opens the ledger: the SQLite file in which provenance.py records which files are tainted.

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
# A row of `marks` is a tainted file, with the checksums (`pieces`) of the parts of `width` bytes that were
# written to it, and the time at which it was last found to be still tainted (`reviewed`). A width of -1 is an
# installed package's file. A row of `spans` is a time in which an untrusted command could change a folder.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS marks (
    path BLOB, width INTEGER, reviewed REAL, pieces BLOB, PRIMARY KEY (path, width));
CREATE INDEX IF NOT EXISTS written ON marks (path, width) WHERE width >= 0;
CREATE TABLE IF NOT EXISTS spans (folder BLOB, since INTEGER, until INTEGER, PRIMARY KEY (folder, since));
"""
_SQLITE_SUFFIXES = ("", "-wal", "-shm", "-journal")
_private_databases: set[str] = set()


def select(query: str, *values: object) -> list[Any]:
    """Return the rows of a query. If there is no ledger yet, return none, and do not create it."""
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


def hide_from_tools(database: str | os.PathLike[str]) -> None:
    """Keep tools away from a SQLite file that holds approvals, as they are kept from the state folder."""
    _private_databases.add(os.path.realpath(os.path.expanduser(database)))
    _state_prefixes.cache_clear()


def state_prefixes() -> tuple[str, ...]:
    """Return a prefix for each folder and file of Ferrule's state.

    Compare it with a path that is also in lower case and ends with a slash, as it does itself.
    """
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
            SqliteConnection(file).close()  # This creates the file, whose inode is needed next.
        yield _connection(file, file.stat().st_ino, os.getpid())
    except (OSError, SqliteConnection.errors) as error:
        raise ToolError(f"Cannot use the record of tainted files, {file}: {error}") from None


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
