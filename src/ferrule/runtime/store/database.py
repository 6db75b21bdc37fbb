"""This module defines a database that several processes share, which knows which of them are alive."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any, TypeVar

from ferrule.core.data import digest
from ferrule.core.errors import SetupError, ToolError
from ferrule.runtime.locks import Lock
from ferrule.system.threads import in_thread

T = TypeVar("T")
CONNECTIONS = 8
RETRY_SECONDS = 0.5
QUERY_SECONDS = 5


class Unavailable(ToolError):
    """Unavailable is raised while the shared database cannot be reached."""

    def __init__(self) -> None:
        super().__init__("The shared database cannot be reached. Try again shortly.")


async def retry_until_available(operation: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    """Retry an operation that must not be lost, until the database can be reached."""
    while True:
        with suppress(Unavailable):
            return await operation(*arguments)
        await asyncio.sleep(RETRY_SECONDS)


async def back_off(since: float) -> None:
    """Sleep between two tries for another process's lock, for a tenth of the wait so far, up to a limit."""
    seconds = min((monotonic() - since) / 10, 0.05)
    await asyncio.sleep(seconds if seconds > 0.0005 else 0)


def lock_number(conversation: str, name: str) -> int:
    """Return the number that identifies a lock.

    It is even, which leaves the next number for the lock's turnstile, and above the numbers of the processes.
    """
    return 2**61 + 2 * int(digest([conversation, name])[:15], 16)


class Database(ABC):
    """A Database is PostgreSQL or SQLite. Statements use the SQL of both, and must be safe to repeat."""

    url: str
    """This is the database's URL, in SQLAlchemy's format."""
    process: str
    """This is the name by which other processes know this one. `open` sets it."""
    errors: type[Exception]
    """This is the base class of the driver's errors."""

    async def open(self) -> None:
        self.process = os.urandom(7).hex()
        self._capacity = asyncio.Semaphore(CONNECTIONS)
        with self.setting_up():
            await in_thread(self._open)

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Turn the errors of a set-up step into `SetupError`."""
        try:
            yield
        except (self.errors, OSError) as error:
            raise SetupError(f"Cannot use {self.url}: {' '.join(str(error).split())}") from None

    async def query(self, statement: str, *values: object) -> list[Any]:
        """Run a statement, with `?` for each value, and return its rows. Raises `Unavailable`."""
        try:
            async with asyncio.timeout(QUERY_SECONDS), self._capacity:
                return await in_thread(self._query, statement, values)
        except (self.errors, TimeoutError) as error:
            raise Unavailable from error

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def create(self, tables: str) -> None:
        """Run `CREATE ... IF NOT EXISTS` statements, one process at a time. It blocks."""

    @abstractmethod
    async def has_gone(self, process: str) -> bool:
        """Return whether another process has ended. Raises `Unavailable`."""

    @abstractmethod
    def new_lock(self, conversation: str, name: str) -> Lock:
        """Return a lock across the processes. A process must have only one object for a name at a time."""

    @abstractmethod
    def _open(self) -> None:
        """Connect, and take a lock that is held for as long as this process lives. It blocks."""

    @abstractmethod
    def _query(self, statement: str, values: tuple[object, ...]) -> list[Any]:
        """Run one statement, commit it, and return its rows. It blocks."""
