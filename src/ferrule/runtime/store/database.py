"""A database that several processes share, which also knows which of them are alive."""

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
    def __init__(self) -> None:
        super().__init__("The shared database cannot be reached. Try again shortly.")


async def patiently(operation: Callable[..., Awaitable[T]], *arguments: Any) -> T:
    """For work that must not be lost: wait out the database's absence."""
    while True:
        with suppress(Unavailable):
            return await operation(*arguments)
        await asyncio.sleep(RETRY_SECONDS)


async def pause(since: float) -> None:
    """Between two tries for a lock that another process has: a tenth of the wait so far, up to a limit."""
    seconds = min((monotonic() - since) / 10, 0.05)
    await asyncio.sleep(seconds if seconds > 0.0005 else 0)


def lock_number(conversation: str, name: str) -> int:
    """Even, so that the next number is free too, and above those of the processes."""
    return 2**61 + 2 * int(digest([conversation, name])[:15], 16)


class Database(ABC):
    """PostgreSQL or SQLite. Statements use the SQL that both know, and must be safe to repeat."""

    url: str
    """As SQLAlchemy spells it."""
    process: str
    """This process's name among the others, from `open` on."""
    errors: type[Exception]
    """What the driver raises."""

    async def open(self) -> None:
        self.process = os.urandom(7).hex()
        self._capacity = asyncio.Semaphore(CONNECTIONS)
        with self.setting_up():
            await in_thread(self._open)

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        try:
            yield
        except (self.errors, OSError) as error:
            raise SetupError(f"Cannot use {self.url}: {' '.join(str(error).split())}") from None

    async def query(self, statement: str, *values: object) -> list[Any]:
        """The rows of one statement, with `?` for each value. Raises `Unavailable`."""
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
        """Whether another process has ended. Raises `Unavailable`."""

    @abstractmethod
    def new_lock(self, conversation: str, name: str) -> Lock:
        """A lock that holds across the processes. Each must use only one of a name at a time."""

    @abstractmethod
    def _open(self) -> None:
        """Connect, and take a lock that is held for as long as this process lives. It blocks."""

    @abstractmethod
    def _query(self, statement: str, values: tuple[object, ...]) -> list[Any]:
        """Run one statement, commit it, and return its rows. It blocks."""
