"""This module implements `Database` on SQLite, for the processes of one machine."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ferrule.runtime.locks import FairLock, Lock
from ferrule.runtime.store.database import QUERY_SECONDS, Database, lock_number
from ferrule.system.sql import SqliteConnection
from ferrule.system.threads import in_thread


class Sqlite(Database):
    """Sqlite keeps its locks in `folder`, and its data in `file` or else in that folder too."""

    errors = SqliteConnection.errors

    def __init__(self, folder: Path, file: Path | None = None) -> None:
        self._folder = folder
        self._file = file or folder / "state.sqlite"
        self.url = f"sqlite:///{self._file}"

    async def close(self) -> None:
        await in_thread(self._connection.close)
        self._lock_file.close()
        self._presence.release()
        Path(self._presence.lock_file).unlink(missing_ok=True)

    def create(self, tables: str) -> None:
        with closing(self._connect()) as connection:
            connection.execute_script(f"BEGIN IMMEDIATE; {tables}; COMMIT")

    async def has_gone(self, process: str) -> bool:
        lock = self._presence_lock(process)
        try:
            with lock:
                pass
        except Timeout:
            return False
        Path(lock.lock_file).unlink(missing_ok=True)
        return True

    def new_lock(self, conversation: str, name: str) -> Lock:
        if sys.platform == "win32":  # Windows has no `--workers`.
            return FairLock()
        from ferrule.runtime.store.machine_lock import MachineLock

        return MachineLock(self._lock_file, lock_number(conversation, name))

    def _presence_lock(self, name: str) -> FileLock:
        """Return the lock that the process of a name holds for as long as it lives."""
        return FileLock(self._folder / f"{name}.lock", blocking=False, thread_local=False)

    def _open(self) -> None:
        self._connection = self._connect()
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._presence = self._presence_lock(self.process)
        self._presence.acquire()
        self._lock_file = (self._folder / "turns.lock").open("a+b")

    def _query(self, statement: str, values: tuple[object, ...]) -> list[Any]:
        return self._connection.execute(statement, values)

    def _connect(self) -> SqliteConnection:
        return SqliteConnection(self._file, QUERY_SECONDS)
