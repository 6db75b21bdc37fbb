"""This module opens a SQLite file that several processes share."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock


def connect(file: Path, wait: float = 30) -> sqlite3.Connection:
    """Return a connection for any thread, which commits each statement. A new file is private."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Unlike a statement, a change of journal mode fails at once if the file is busy.
    with FileLock(f"{file}.lock"):
        if not file.exists():
            file.touch(0o600)
        connection = sqlite3.connect(file, timeout=wait, isolation_level=None, check_same_thread=False)
        try:
            connection.execute("PRAGMA journal_mode = WAL")
        except sqlite3.Error:
            connection.close()
            raise
    return connection


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    """Run a block in a transaction for which other writers wait."""
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield connection
