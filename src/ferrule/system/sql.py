"""This module defines a blocking SQL connection, and implements it for SQLite."""

import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from ferrule.system import sqlite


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
        self._connection = sqlite.connect(file, wait_seconds)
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
        with self._lock, sqlite.transaction(self._connection):
            yield

    def close(self) -> None:
        with self._lock:
            self._connection.close()
