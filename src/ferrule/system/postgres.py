"""This module implements the blocking SQL connection for PostgreSQL. It needs the `postgres` extra."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg

from ferrule.system.sql import Connection

KEEPALIVES = {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3}
"""With these, either end notices within half a minute that the other's machine has vanished."""
OPTIONS: dict[str, Any] = {"autocommit": True, "connect_timeout": 5, "tcp_user_timeout": 30_000, **KEEPALIVES}


def execute(connection: psycopg.Connection[Any], statement: str, values: Sequence[object]) -> list[Any]:
    """Run a statement that has `?` for each value, and return its rows."""
    cursor = connection.execute(statement.replace("?", "%s"), values)
    return cursor.fetchall() if cursor.description else []


class PostgresConnection(Connection):
    errors = psycopg.Error

    def __init__(self, url: str) -> None:
        self._connection = psycopg.connect(url, **OPTIONS)
        self._lock = threading.RLock()

    def execute(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        with self._lock:
            return execute(self._connection, statement, values)

    @contextmanager
    def transaction(self, lock_name: str = "") -> Iterator[None]:
        with self._lock, self._connection.transaction():
            self.execute("SELECT pg_advisory_xact_lock(hashtext(?))", [lock_name])
            yield

    def close(self) -> None:
        self._connection.close()
