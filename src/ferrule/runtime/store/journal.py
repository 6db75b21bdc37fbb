"""A copy on disk of one server's marks. Its clients' models keep what they have read when it restarts."""

import os
import sqlite3
import time
from typing import Any

import msgspec

from ferrule.core.marks import Mark, Marks
from ferrule.core.masking import log
from ferrule.system.disk import user_folder
from ferrule.system.sqlite import connect

_TABLE = """CREATE TABLE IF NOT EXISTS marks (
    server TEXT, conversation TEXT, mark BLOB, used REAL, PRIMARY KEY (server, conversation, mark))"""


class Journal:
    """It writes without a thread, so that calls keep their order. That is quick, and seldom needed."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._file = user_folder("state") / "marks-1.sqlite"
        self._connection: sqlite3.Connection | None = None
        self._has_failed = False

    def read(self, since: float) -> list[tuple[str, Mark, float]]:
        """The marks that have been in use since a time, with their conversations, least recent first."""
        rows = []
        if os.path.exists(self._file):
            self._run("DELETE FROM marks WHERE used < ?", since)
            query = "SELECT conversation, mark, used FROM marks WHERE server = ? ORDER BY used, rowid"
            rows = self._run(query, self._server)
        return [(name, msgspec.json.decode(mark, type=Mark), used) for name, mark, used in rows]

    def marks_of(self, conversation: str, since: float) -> Marks:
        query = "SELECT mark FROM marks WHERE server = ? AND conversation = ? AND used >= ? ORDER BY rowid"
        rows = self._run(query, self._server, conversation, since)
        return tuple(msgspec.json.decode(mark, type=Mark) for (mark,) in rows)

    def write(self, conversation: str, marks: Marks) -> None:
        for mark in map(msgspec.json.encode, marks):
            self._run("REPLACE INTO marks VALUES (?, ?, ?, ?)", self._server, conversation, mark, time.time())

    def forget(self, conversation: str) -> None:
        self._run("DELETE FROM marks WHERE server = ? AND conversation = ?", self._server, conversation)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _run(self, statement: str, *values: object) -> list[Any]:
        """A server on a read-only disk still serves, with its marks in memory."""
        try:
            if self._connection is None:
                self._connection = connect(self._file, wait=1)
                self._connection.executescript(f"PRAGMA synchronous = NORMAL; {_TABLE}")
            return self._connection.execute(statement, values).fetchall()
        except (OSError, sqlite3.Error) as error:
            if not self._has_failed:
                log.warning("A restart will forget what conversations have read. %s: %s", self._file, error)
            self._has_failed = True
            return []
