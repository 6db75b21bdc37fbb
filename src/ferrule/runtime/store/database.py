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
from ferrule.runtime.scheduler import Lock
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
        self._is_open = True
        self._idle: list[Any] = []
        self._room = asyncio.Semaphore(CONNECTIONS)
        with self.setting_up():
            await in_thread(self._announce)

    async def close(self) -> None:
        self._is_open = False
        self._close_idle()

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        try:
            yield
        except self.errors as error:
            raise SetupError(f"Cannot use {self.url}: {' '.join(str(error).split())}") from None

    async def query(self, statement: str, *values: object) -> list[Any]:
        """The rows of one statement, with `?` for each value. Raises `Unavailable`."""
        try:
            async with asyncio.timeout(QUERY_SECONDS), self._room:
                return await in_thread(self._query, self._in_dialect(statement), values)
        except (self.errors, TimeoutError) as error:
            raise Unavailable from error

    def _query(self, statement: str, values: tuple[object, ...]) -> list[Any]:
        while True:
            try:
                connection, was_idle = self._idle.pop(), True
            except IndexError:
                connection, was_idle = self._connect(), False
            try:
                cursor = connection.execute(statement, values)
                rows = cursor.fetchall() if cursor.description else []
            except self.errors:
                connection.close()
                if not was_idle:  # An idle one may just be from before the database restarted.
                    raise
            else:
                self._idle.append(connection)
                if not self._is_open:
                    self._close_idle()
                return rows

    def _in_dialect(self, statement: str) -> str:
        return statement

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
    def _announce(self) -> None:
        """Take a lock that is held for as long as this process lives."""

    @abstractmethod
    def _connect(self) -> Any:
        """A connection that commits each statement."""
