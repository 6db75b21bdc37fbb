"""Keeping one server connected: started in the background, listed, and restarted when it fails."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Protocol

from ferrule.core.data import Json
from ferrule.core.errors import SetupError, ToolError
from ferrule.core.masking import log, mask
from ferrule.core.skill import Skill
from ferrule.mcp.client.connection import Connection
from ferrule.mcp.client.errors import Unauthorized, Unreachable
from ferrule.mcp.client.results import all_pages
from ferrule.mcp.client.updates import Updates
from ferrule.mcp.protocol.messages import METHOD_NOT_FOUND, ProtocolError

START_SECONDS = 600
"""A first start may download the server, or wait for a login."""
LIST_SECONDS = 60
BACK_OFF = (0, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60)
BACK_OFF_FOR_A_CALL = 1
STABLE_SECONDS = 30
_LISTS = {
    "resources": ("resources", "resources/list"),
    "resourceTemplates": ("resources", "resources/templates/list"),
    "prompts": ("prompts", "prompts/list"),
}
"""The capability and the method for each list other than the tools."""


class Endpoint(Protocol):
    connection: Connection | None
    """The latest, also one that is still opening or that failed to."""

    @property
    def logs_in(self) -> bool: ...

    @property
    def logging_in(self) -> bool: ...

    async def connect(self) -> Connection: ...


class Supervisor:
    def __init__(self, skill: Skill, endpoint: Endpoint, wait: float, publish: Callable[[], None]) -> None:
        self.listing: dict[str, list[Json]] = {}
        self.unlisted: dict[str, str] = {}
        """Why a list could not be had."""
        self.live: Connection | None = None
        self.updates = Updates()
        self._skill, self._endpoint, self._wait, self._publish = skill, endpoint, wait, publish
        self._task: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        if self._task:
            raise SetupError("it is already open in another runtime. Call mcp_server() once for each.")
        self._started, self._wanted, self._attempted = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._is_announced, self._skill.failure = False, None
        self._deadline = asyncio.get_running_loop().time() + self._wait
        self._task = asyncio.create_task(self._supervise())
        try:
            yield
        finally:
            self._task.cancel()
            await asyncio.wait([self._task])
            self._task = None

    async def ready(self) -> None:
        """Wait for the first start, but not for long: a server that is late joins by itself."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._deadline):
                await self._started.wait()
        if self._endpoint.logging_in and sys.stderr.isatty():
            await self._started.wait()
        if not self._started.is_set() and not self.live:
            awaited = "is waiting for a login" if self._endpoint.logging_in else "has not answered"
            said = self._endpoint.connection.last_words() if self._endpoint.connection else ""
            self._skill.failure = f"The server {awaited} after {self._wait:g} s.{said}"
        self._is_announced = True

    async def connected(self) -> Connection:
        """The connection, after one more try if there is none. Raises `ToolError`."""
        if self._task and (self.live is None or self.live.lost):
            self._wanted.set()
            await self._attempted.wait()
        if self.live is None:
            raise Unreachable((self._skill.failure or "is not running.").removeprefix("The server "))
        return self.live

    async def _supervise(self) -> None:
        clock, failures = asyncio.get_running_loop().time, 0
        while True:
            began, was_up = clock(), False
            try:
                connection = await self._start()
                was_up = True
                await self._follow(connection)
            except Exception as error:
                self.live = None
                self._fail(error)
                needs_person = isinstance(error, Unauthorized)
                if not was_up:
                    self._end_attempt()
            finally:
                self.live = None
                self._started.set()
                if self._endpoint.connection:
                    await self._endpoint.connection.close()
            failures = 0 if was_up and clock() - began > STABLE_SECONDS else failures
            delay = BACK_OFF[min(failures + (not was_up), len(BACK_OFF) - 1)]
            failures += 1
            await asyncio.sleep(min(delay, BACK_OFF_FOR_A_CALL))
            with suppress(TimeoutError):
                # A browser must not keep opening by itself, so after a failed login only a call tries again.
                async with asyncio.timeout(None if needs_person else max(0, delay - BACK_OFF_FOR_A_CALL)):
                    await self._wanted.wait()

    async def _start(self) -> Connection:
        async with asyncio.timeout(START_SECONDS):
            connection = await self._endpoint.connect()
            connection.changed.clear()
            self.updates.attach(connection)
            await self._list_tools(connection)
        if self._skill.failure and self._is_announced:
            log.warning("%s: The server is ready.", self._skill.name)
        self.live, self._skill.failure = connection, None
        self._end_attempt()
        return connection

    async def _follow(self, connection: Connection) -> None:
        """Keep the lists up to date. It ends by raising what the connection was lost to."""
        while not connection.lost:
            await self._list_others(connection)
            self._started.set()
            await connection.changed.wait()
            connection.changed.clear()
            try:
                async with asyncio.timeout(LIST_SECONDS):
                    await self._list_tools(connection)
            except (ToolError, ProtocolError, TimeoutError) as error:
                if not connection.lost:
                    log.warning("%s: The tools were not listed again. %s", self._skill.name, _explain(error))
        raise connection.lost

    async def _list_tools(self, connection: Connection) -> None:
        try:
            tools = await all_pages(connection, "tools/list", "tools")
        except ProtocolError:
            if "tools" in connection.capabilities:
                raise
            tools = []
        self._update({"tools": tools}, self.unlisted)

    async def _list_others(self, connection: Connection) -> None:
        """A list that fails or hangs costs only itself."""
        lists: dict[str, list[Json]] = {key: [] for key in _LISTS}
        unlisted: dict[str, str] = {}

        async def fetch(key: str, method: str) -> None:
            try:
                async with asyncio.timeout(LIST_SECONDS):
                    lists[key] = await all_pages(connection, method, key)
            except Exception as error:
                if not (isinstance(error, ProtocolError) and error.code == METHOD_NOT_FOUND):
                    lists[key], unlisted[method] = self.listing.get(key, []), _explain(error)

        await asyncio.gather(
            *(fetch(key, method) for key, (kind, method) in _LISTS.items() if kind in connection.capabilities)
        )
        if not connection.lost:
            self._update(lists, unlisted)

    def _update(self, lists: dict[str, list[Json]], unlisted: dict[str, str]) -> None:
        listing = {key: each for key, each in (self.listing | lists).items() if each}
        if (listing, unlisted) != (self.listing, self.unlisted):
            self.listing, self.unlisted = listing, unlisted
            try:
                self._publish()
            except Exception:
                self.listing = {}  # Otherwise the next start would take it as published.
                raise

    def _fail(self, error: Exception) -> None:
        failure = mask(_explain(error))
        is_news = failure.partition("\n")[0] != (self._skill.failure or "").partition("\n")[0]
        if self._is_announced and is_news:
            log.warning("%s: %s", self._skill.name, failure)
        self._skill.failure = failure

    def _end_attempt(self) -> None:
        self._attempted.set()
        self._attempted = asyncio.Event()
        self._wanted.clear()


def _explain(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "The server did not answer in time."
    if isinstance(error, ToolError):
        return f"The server {error}"
    if isinstance(error, ProtocolError):
        return f"The server answered with an error: {error}"
    return f"The server's answer is not as MCP has it ({type(error).__name__}: {error})."
