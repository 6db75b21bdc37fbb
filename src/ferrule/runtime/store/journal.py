"""This module copies a server's taint to disk, since models remember what they read across its restarts."""

import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import msgspec

from ferrule.core.errors import ToolError
from ferrule.core.masking import log
from ferrule.core.taint import Taint, TaintLabel
from ferrule.system.disk import user_folder
from ferrule.system.sql import SqliteConnection

UNKNOWN_TAINT: Taint = (
    TaintLabel("untrusted", "ferrule", "before a restart, as far as the server can tell"),
    TaintLabel("private", "ferrule"),
)
"""A conversation is assumed to have this taint when its real taint cannot be read."""
_TABLE = """CREATE TABLE IF NOT EXISTS marks (
    server TEXT, conversation TEXT, mark BLOB, used REAL, PRIMARY KEY (server, conversation, mark))"""
_ERRORS = OSError, sqlite3.Error, msgspec.DecodeError


class Journal:
    """A Journal holds one server's taint labels in a SQLite file.

    It writes on the event loop, so that calls keep their order. A write is quick, and seldom needed.
    """

    def __init__(self, server: str) -> None:
        self._server = server
        self._file = user_folder("state") / "marks-1.sqlite"
        self._connection: SqliteConnection | None = None
        self._warnings: set[str] = set()

    def read(self, since: float) -> list[tuple[str, TaintLabel, float]] | None:
        """Return each label used since a time, with its conversation and that time, or None on failure."""
        query = (
            "SELECT conversation, mark, used FROM marks WHERE server = ? AND used >= ? ORDER BY used, rowid"
        )
        try:
            rows = self._select(query, self._server, since)
            taint = [(name, msgspec.json.decode(label, type=TaintLabel), used) for name, label, used in rows]
        except _ERRORS as error:
            self._warn_unreadable(error)
            return None
        if self._connection:
            with suppress(*_ERRORS):
                self._execute("DELETE FROM marks WHERE used < ?", since)
        return taint

    def taint_of(self, conversation: str, since: float) -> Taint:
        query = "SELECT mark FROM marks WHERE server = ? AND conversation = ? AND used >= ? ORDER BY rowid"
        try:
            rows = self._select(query, self._server, conversation, since)
            return tuple(msgspec.json.decode(label, type=TaintLabel) for (label,) in rows)
        except _ERRORS as error:
            self._warn_unreadable(error)
            return UNKNOWN_TAINT

    def write(self, conversation: str, taint: Taint) -> None:
        """Save taint labels, or raise `ToolError`, so that a model sees nothing that a restart forgets."""
        try:
            for label in taint:
                row = self._server, conversation, msgspec.json.encode(label), time.time()
                self._execute("REPLACE INTO marks VALUES (?, ?, ?, ?)", *row)
        except _ERRORS as error:
            self._warn("cannot be written, so untrusted and private results are withheld", error)
            raise ToolError("The server cannot write to its state folder. Its log says more.") from None

    def forget(self, conversation: str) -> None:
        with suppress(*_ERRORS):  # Labels that stay only make the next process stricter.
            query = "DELETE FROM marks WHERE server = ? AND conversation = ?"
            self._execute(query, self._server, conversation)

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _select(self, query: str, *values: object) -> list[Any]:
        try:
            self._file.stat()
        except (FileNotFoundError, NotADirectoryError):
            return []
        try:
            return self._execute(query, *values)
        except _ERRORS:
            with closing(_connect_read_only(self._file)) as connection:
                return connection.execute(query, values).fetchall()

    def _execute(self, statement: str, *values: object) -> list[Any]:
        try:
            if self._connection is None:
                self._connection = SqliteConnection(self._file, wait_seconds=1)
                self._connection.execute_script(f"PRAGMA synchronous = NORMAL; {_TABLE}")
            return self._connection.execute(statement, values)
        except _ERRORS:
            self.close()  # The next statement starts afresh, since the disk may have recovered.
            raise

    def _warn_unreadable(self, error: Exception) -> None:
        self._warn("cannot be read, so every conversation counts as tainted", error)

    def _warn(self, problem: str, error: Exception) -> None:
        if problem not in self._warnings:
            self._warnings.add(problem)
            log.warning("%s %s (%s). XDG_STATE_HOME chooses another folder.", self._file, problem, error)


def _connect_read_only(file: Path) -> sqlite3.Connection:
    # SQLite makes a write-ahead log even to read, unless there is one or the file is called immutable.
    option = "mode=ro" if Path(f"{file}-wal").exists() else "immutable=1"
    return sqlite3.connect(f"{file.absolute().as_uri()}?{option}", uri=True, timeout=1)
