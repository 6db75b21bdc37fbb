"""SQLite in the user's state folder, for one machine with no set-up."""

import sqlite3
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from ferrule.core.data import digest
from ferrule.core.errors import SetupError
from ferrule.runtime.scheduler import FairLock, Lock
from ferrule.runtime.store.database import QUERY_SECONDS, Database, lock_number
from ferrule.system.disk import user_folder
from ferrule.system.sqlite import connect

if TYPE_CHECKING:
    from ferrule.runtime.runtime import Runtime


class Sqlite(Database):
    errors = sqlite3.Error

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / "state.sqlite"
        self.url = f"sqlite:///{self._file}"

    async def close(self) -> None:
        await super().close()
        self._turns.close()
        self._presence.release()
        Path(self._presence.lock_file).unlink(missing_ok=True)

    def create(self, tables: str) -> None:
        with closing(self._connect()) as connection:
            connection.executescript(f"BEGIN IMMEDIATE; {tables}; COMMIT")

    async def has_gone(self, process: str) -> bool:
        lock = self._lock(process)
        try:
            with lock:
                pass
        except Timeout:
            return False
        Path(lock.lock_file).unlink(missing_ok=True)
        return True

    def new_lock(self, conversation: str, name: str) -> Lock:
        if sys.platform == "win32":  # It has no `--workers`.
            return FairLock()
        from ferrule.runtime.store.machine_lock import MachineLock

        return MachineLock(self._turns, lock_number(conversation, name))

    def _lock(self, name: str) -> FileLock:
        return FileLock(self._folder / f"{name}.lock", blocking=False, thread_local=False)

    def _announce(self) -> None:
        self._connect().close()  # A file that is no database is found out now.
        self._presence = self._lock(self.process)
        self._presence.acquire()
        self._turns = (self._folder / "turns.lock").open("a+b")

    def _connect(self) -> sqlite3.Connection:
        return connect(self._file, QUERY_SECONDS)


def local_folder(runtime: "Runtime", number: int = 0) -> Path:
    """Where a server of these skills and this root keeps its database."""
    name = digest([str(runtime.root), sorted(runtime.skills)])[:16]
    folder = user_folder("state") / "servers" / f"{name}-{number}"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot make the folder {folder}: {error.strerror}") from None
    return folder


@contextmanager
def claimed_folder(runtime: "Runtime") -> Iterator[Path]:
    """The first folder that no running server has, so a restart finds its own again.

    Servers that run side by side get one each: their credentials or policies may differ.
    """
    with ExitStack() as stack:
        for number in count():
            folder = local_folder(runtime, number)
            with suppress(Timeout):
                stack.enter_context(FileLock(folder / "server.lock", blocking=False, thread_local=False))
                break
        yield folder
