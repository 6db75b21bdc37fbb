"""This module keeps one instance of a server connected: it starts, lists and restarts the instance."""

import asyncio
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from ferrule.core.context import Context
from ferrule.core.data import Json, as_table
from ferrule.core.errors import ToolError
from ferrule.core.masking import log, mask
from ferrule.mcp.client.client import Client
from ferrule.mcp.client.connection import Connection, Headers
from ferrule.mcp.client.errors import Disconnected, Unauthorized, Unreachable
from ferrule.mcp.client.results import all_pages
from ferrule.mcp.client.updates import Updates
from ferrule.mcp.protocol.messages import METHOD_NOT_FOUND, MODERN, ProtocolError
from ferrule.sources.servers.launch import Launch
from ferrule.sources.servers.listing import Listing

START_SECONDS = 600
"""The limit is long because a first start may download the server or wait for a login."""
LIST_SECONDS = 60
BACK_OFF = (0, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60)
BACK_OFF_FOR_A_CALL = 1
STABLE_SECONDS = 30
RELIST_BACK_OFF = (0, 0, 0, 0.1, 0.25, 0.5, 1, 2, 5)
QUIET_SECONDS = 1
MIN_PROBE_SECONDS, MAX_PROBE_SECONDS = 2, 10
_OTHER_LISTS = {
    "resources": ("resources", "resources/list"),
    "resourceTemplates": ("resources", "resources/templates/list"),
    "prompts": ("prompts", "prompts/list"),
}
"""The capability and the method for each list other than the tools."""


class Supervisor:
    """A Supervisor runs one instance of a server: one process, or one session with a remote one.

    Args:
        timeout: Seconds for one call. A server that is silent for longer than that may have hung.
        on_change: Called when the listing or the failure has changed.
    """

    def __init__(
        self,
        name: str,
        launch: Launch,
        capabilities: Json,
        timeout: float,
        updates: Updates,
        on_change: Callable[["Supervisor"], None],
    ) -> None:
        self.launch = launch
        self.endpoint = launch.endpoint
        self.client = Client(capabilities, launch.credentials)
        self.listing = Listing()
        self.hints: dict[str, list[Any]] = {}
        """The annotations of this instance's tools, keyed by tool name."""
        self.live: Connection | None = None
        self.error: Exception | None = None
        """The reason why the server is not live. It is None while the server is first starting."""
        self.listed = asyncio.Event()
        """This event is set once the lists are up to date, or the attempt to fetch them has failed."""
        self._name = name
        self._timeout = timeout
        self._updates = updates
        self._on_change = on_change
        self._clock = asyncio.get_running_loop().time
        self.listing_since = self._clock()
        self._fresh_until = math.inf
        self._wanted = asyncio.Event()
        self._attempted = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._probe: asyncio.Task[None] | None = None

    @property
    def failure(self) -> str | None:
        return mask(_explain(self.error)) if self.error else None

    def start(self, after: Iterable[asyncio.Task[None]] = ()) -> None:
        """Start or restart the server, once the tasks in `after` have ended."""
        predecessors = list(after)
        if self._task:
            self._task.cancel()
            predecessors.append(self._task)
        self.live = None
        self._expect_lists()
        self._task = asyncio.create_task(self._supervise(predecessors))

    async def stop(self) -> None:
        task, self._task = self._task, None
        self.live = None
        if task:
            task.cancel()
            self._end_attempt()
            await asyncio.wait([task])
        await self._close()
        self.listed.set()

    def offer(self, capabilities: Json) -> None:
        """Change the declared capabilities, and restart a legacy server that was told the old ones."""
        self.client.capabilities = capabilities
        connection = self.endpoint.connection
        if (
            self._task
            and connection
            and not connection.lost
            and connection.offered not in (None, capabilities)
        ):
            self.start()

    def refresh_if_stale(self, grace: float = 0) -> None:
        """Fetch the lists again if the lifetime that the server gave them ended `grace` seconds ago."""
        if self.live and self.listed.is_set() and self._clock() >= self._fresh_until + grace:
            self._expect_lists()
            self.live.changed.set()

    async def connected(self) -> Connection:
        """Return the connection, and try once more to connect if there is none. Raises `ToolError`."""
        if self._task and (self.live is None or self.live.lost):
            self._wanted.set()
            await self._attempted.wait()
        if self.live is None:
            kind = type(self.error) if isinstance(self.error, Unauthorized) else Unreachable
            raise kind((self.failure or "is not running.").removeprefix("The server "))
        return self.live

    async def request(
        self, connection: Connection, method: str, params: Json, ctx: Context, headers: Headers | None
    ) -> Json:
        """Send a request. If it is cancelled, check in the background that the server still responds."""
        sent_at = self._clock()
        try:
            return await connection.request(method, params, ctx, headers)
        except asyncio.CancelledError:
            if not connection.lost and (self._probe is None or self._probe.done()):
                self._probe = connection.spawn(self._restart_if_wedged(connection, sent_at))
            raise

    async def _restart_if_wedged(self, connection: Connection, sent_at: float) -> None:
        async def ask_anything() -> None:
            with suppress(ToolError, ProtocolError):
                await connection.request("tools/list", {})  # Some servers ignore a ping.

        answers_before = connection.answers
        probe = connection.spawn(ask_anything())
        # A single-threaded server may just be busy with the cancelled call or with an earlier one.
        time_left = max(sent_at + self._timeout - self._clock(), 0)
        patience = min(max(self._timeout, MIN_PROBE_SECONDS), MAX_PROBE_SECONDS)
        await asyncio.wait([probe], timeout=time_left + patience)
        while not probe.done() and any(since < sent_at for since in connection.calls_since()):
            await asyncio.wait([probe], timeout=patience)
        if not probe.done() and connection.answers == answers_before:
            connection.lose(Disconnected(f"stopped answering, and was restarted.{connection.last_words()}"))
        probe.cancel()

    async def _supervise(self, predecessors: list[asyncio.Task[None]]) -> None:
        if predecessors:
            await asyncio.wait(predecessors)
            await self._close()
        failures = 0
        while True:
            began = self._clock()
            was_up = False
            try:
                connection = await self._connect()
                was_up = True
                await self._follow(connection)
            except Exception as error:
                self.live = None
                self.error = error
                self._on_change(self)
                self.listed.set()
                if not was_up:
                    self._end_attempt()
            await self._close()
            if was_up and self._clock() - began > STABLE_SECONDS:
                failures = 0
            await self._back_off(BACK_OFF[min(failures + (not was_up), len(BACK_OFF) - 1)])
            failures += 1

    async def _close(self) -> None:
        if self.endpoint.connection:
            await self.endpoint.connection.close()

    async def _back_off(self, seconds: float) -> None:
        await asyncio.sleep(min(seconds, BACK_OFF_FOR_A_CALL))
        # A browser must not keep opening by itself, so after a failed login only a call tries again.
        needs_person = isinstance(self.error, Unauthorized)
        with suppress(TimeoutError):
            async with asyncio.timeout(None if needs_person else max(0, seconds - BACK_OFF_FOR_A_CALL)):
                await self._wanted.wait()

    async def _connect(self) -> Connection:
        async with asyncio.timeout(START_SECONDS):
            connection = await self.endpoint.connect(self.client)
            connection.changed.clear()
            self._updates.attach(connection)
            await self._list_tools(connection)
        self.live = connection
        self.error = None
        self._on_change(self)
        self._end_attempt()
        return connection

    async def _follow(self, connection: Connection) -> None:
        """Keep the lists up to date until the connection is lost, and then raise the error that ended it."""
        changes_in_a_row = 0
        while not connection.lost:
            await self._list_others(connection)
            self.listed.set()
            listed_at = self._clock()
            await connection.changed.wait()
            # A server may announce a change after every list request, so rapid refreshes are slowed down. A
            # refresh that a host asked for is not.
            is_hasty = self._clock() - listed_at < QUIET_SECONDS and self.listed.is_set()
            changes_in_a_row = min(changes_in_a_row + 1, len(RELIST_BACK_OFF) - 1) if is_hasty else 0
            await connection.wait_unless_lost(RELIST_BACK_OFF[changes_in_a_row])
            connection.changed.clear()
            try:
                async with asyncio.timeout(LIST_SECONDS):
                    await self._list_tools(connection)
            except (ToolError, ProtocolError, TimeoutError) as error:
                if not connection.lost:
                    log.warning("%s: The tools were not listed again. %s", self._name, _explain(error))
        raise connection.lost

    async def _list_tools(self, connection: Connection) -> None:
        self._fresh_until = math.inf
        try:
            tools = await self._fetch(connection, "tools", "tools/list", "tools")
        except ProtocolError:
            if "tools" in connection.capabilities:
                raise
            tools = []
        self.hints = {}
        for tool in map(as_table, tools):
            self.hints.setdefault(str(tool.get("name")), []).append(tool.get("annotations"))
        self._update(
            {"tools": tools},
            instructions=connection.instructions,
            is_modern=connection.version == MODERN,
            can_complete="completions" in connection.capabilities,
            logs_in=self.endpoint.logs_in,
        )

    async def _list_others(self, connection: Connection) -> None:
        """Fetch the resource, template and prompt lists. One that fails or hangs does not affect the rest."""
        lists: dict[str, list[Json]] = {key: [] for key in _OTHER_LISTS}
        unlisted: dict[str, str] = {}

        async def fetch(key: str, capability: str, method: str) -> None:
            try:
                if capability in connection.capabilities:
                    async with asyncio.timeout(LIST_SECONDS):
                        lists[key] = await self._fetch(connection, capability, method, key)
            except Exception as error:
                if not (isinstance(error, ProtocolError) and error.code == METHOD_NOT_FOUND):
                    lists[key] = self.listing.lists.get(key, [])
                    unlisted[method] = _explain(error)

        await asyncio.gather(*(fetch(key, *source) for key, source in _OTHER_LISTS.items()))
        if not connection.lost:
            self._update(lists, unlisted=unlisted)

    async def _fetch(self, connection: Connection, capability: str, method: str, key: str) -> list[Json]:
        pages = await all_pages(connection, method, key)
        # A server that announces its changes sends a lifetime of 0 only because the field is required.
        announces_changes = connection.capabilities.get(capability, {}).get("listChanged")
        if pages.seconds_fresh is not None and (pages.seconds_fresh or not announces_changes):
            self._fresh_until = min(self._fresh_until, self._clock() + pages.seconds_fresh)
        return pages.items

    def _update(self, lists: dict[str, list[Json]], **fields: Any) -> None:
        all_lists = {key: items for key, items in (self.listing.lists | lists).items() if items}
        listing = replace(self.listing, lists=all_lists, **fields)
        if listing != self.listing:
            self.listing = listing
            try:
                self._on_change(self)
            except Exception:
                # Otherwise the next start would assume that this listing had been published.
                self.listing = Listing()
                raise

    def _expect_lists(self) -> None:
        self.listed.clear()
        self.listing_since = self._clock()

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
    return f"The server returned an invalid MCP response ({type(error).__name__}: {error})."
