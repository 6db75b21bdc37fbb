"""This module defines a blocking SQL connection, and implements it for SQLite."""

import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock


class Connection(ABC):
    """A Connection runs statements on a SQLite or PostgreSQL database that several processes share.

    Threads may share one: their statements and transactions run one at a time.
    """

    errors: type[Exception]
    """This is the base class of the errors that the driver raises."""

    @abstractmethod
    def execute(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        """Run a statement that has `?` for each value, and return its rows.

        Outside a transaction, the statement is committed at once.
        """

    @abstractmethod
    def transaction(self, lock_name: str = "") -> AbstractContextManager[None]:
        """Start a transaction, for which those with the same lock name wait. In SQLite all writers wait."""

    @abstractmethod
    def close(self) -> None: ...

    def is_alive(self) -> bool:
        """Return whether the connection still works. A database that restarts drops its connections."""
        try:
            self.execute("SELECT 1")
        except self.errors:
            return False
        return True


class SqliteConnection(Connection):
    errors = sqlite3.Error

    def __init__(self, file: Path, wait_seconds: float = 30) -> None:
        """Open or create a file. A statement waits `wait_seconds` at most for another process's write."""
        self._connection = _connect(file, wait_seconds)
        self._lock = threading.RLock()

    def execute(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        with self._lock:
            return self._connection.execute(statement, values).fetchall()

    def execute_script(self, statements: str) -> None:
        """Run several statements that are separated by semicolons."""
        with self._lock:
            self._connection.executescript(statements)

    @contextmanager
    def transaction(self, lock_name: str = "") -> Iterator[None]:
        with self._lock:
            self._connection.execute("BEGIN IMMEDIATE")
            with self._connection:
                yield

    def close(self) -> None:
        with self._lock:
            self._connection.close()


def _connect(file: Path, wait_seconds: float) -> sqlite3.Connection:
    """Return a connection for any thread, which commits each statement. A new file is private."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Unlike a statement, a change of journal mode fails at once if the file is busy.
    with FileLock(f"{file}.lock"):
        if not file.exists():
            file.touch(0o600)
        connection = sqlite3.connect(
            file, timeout=wait_seconds, isolation_level=None, check_same_thread=False
        )
        try:
            connection.execute("PRAGMA journal_mode = WAL")
        except sqlite3.Error:
            connection.close()
            raise
    return connection
