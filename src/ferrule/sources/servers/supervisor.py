"""This module keeps one instance of a server connected: it starts, lists and restarts the instance."""

import asyncio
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
from ferrule.mcp.client.errors import Disconnected, Unauthorized, Unreachable, describe_failure
from ferrule.mcp.client.subscriptions import ResourceSubscriptions
from ferrule.mcp.protocol.messages import ProtocolError
from ferrule.sources.servers.launch import Launch, Options
from ferrule.sources.servers.listing import LIST_SECONDS, ListFetcher, Listing

START_SECONDS = 600
"""The limit is long because a first start may download the server or wait for a login."""
BACK_OFF = (0, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60)
"""The seconds before each restart, by the number of failures in a row."""
BACK_OFF_FOR_A_CALL = 1
"""A waiting call cuts the delay before a restart to this many seconds."""
STABLE_SECONDS = 30
"""A server that has worked for this long starts again from the shortest delay."""
RELIST_BACK_OFF = (0, 0, 0, 0.1, 0.25, 0.5, 1, 2, 5)
QUIET_SECONDS = 1
"""A list that changes again within this time is fetched after a growing delay."""
MIN_PROBE_SECONDS, MAX_PROBE_SECONDS = 2, 10


class Supervisor:
    """A Supervisor runs one instance of a server: one process, or one session with a remote one.

    Args:
        options: The server's options. One that is silent for longer than their timeout may have hung.
        on_change: Called when the listing or the failure has changed.
    """

    def __init__(
        self,
        name: str,
        launch: Launch,
        capabilities: Json,
        options: Options,
        subscriptions: ResourceSubscriptions,
        on_change: Callable[["Supervisor"], None],
    ) -> None:
        self.launch = launch
        self.endpoint = launch.endpoint
        self.client = Client(capabilities, launch.credentials, options.legacy)
        self.subscriptions = subscriptions
        self.has_had_call = False
        self.listing = Listing()
        self.hints: dict[str, list[Any]] = {}
        """The annotations of this instance's tools, keyed by tool name."""
        self.live: Connection | None = None
        """The connection, once the server has started and has listed its tools."""
        self.error: Exception | None = None
        """The reason why the server is not live. It is None while the server is first starting."""
        self.listed = asyncio.Event()
        """This event is set once the lists are up to date, or the attempt to fetch them has failed."""
        self._name = name
        self._timeout = options.timeout
        self._on_change = on_change
        self._clock = asyncio.get_running_loop().time
        self._listing_since = self._clock()
        self._fetcher = ListFetcher(self._clock)
        self._call_is_waiting = asyncio.Event()
        self._attempt_ended = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._probe: asyncio.Task[None] | None = None

    @property
    def failure(self) -> str | None:
        return mask(describe_failure(self.error)) if self.error else None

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

    def declare_capabilities(self, capabilities: Json) -> None:
        """Change the declared capabilities, and restart a legacy server that was told the old ones."""
        self.client.capabilities = capabilities
        connection = self.endpoint.connection
        if self._task is None or connection is None or connection.lost:
            return
        if connection.declared_capabilities not in (None, capabilities):
            self.start()

    async def wait_until_listed(self, seconds: float) -> None:
        """Wait for the lists, but only until `seconds` after their fetch began."""
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._listing_since + seconds):
                await self.listed.wait()

    def refresh_if_stale(self, grace: float = 0) -> None:
        """Fetch the lists again if the lifetime that the server gave them ended `grace` seconds ago."""
        if self.live and self.listed.is_set() and self._clock() >= self._fetcher.fresh_until + grace:
            self._expect_lists()
            self.live.lists_changed.set()

    async def connected(self) -> Connection:
        """Return the connection, and try once more to connect if there is none. Raises `ToolError`."""
        if self._task and (self.live is None or self.live.lost):
            self._call_is_waiting.set()
            await self._attempt_ended.wait()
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
                self._probe = connection.spawn(self._restart_if_hung(connection, sent_at))
            raise

    async def _restart_if_hung(self, connection: Connection, sent_at: float) -> None:
        async def list_tools() -> None:
            with suppress(ToolError, ProtocolError):
                await connection.request("tools/list", {})  # Some servers ignore a ping.

        responses_before = connection.response_count
        probe = connection.spawn(list_tools())
        # A single-threaded server may just be busy with the cancelled call or with an earlier one.
        time_left = max(sent_at + self._timeout - self._clock(), 0)
        probe_seconds = min(max(self._timeout, MIN_PROBE_SECONDS), MAX_PROBE_SECONDS)
        await asyncio.wait([probe], timeout=time_left + probe_seconds)
        while not probe.done() and any(since < sent_at for since in connection.pending_call_times()):
            await asyncio.wait([probe], timeout=probe_seconds)
        if not probe.done() and connection.response_count == responses_before:
            connection.lose(
                Disconnected(f"stopped answering, and was restarted.{connection.recent_output()}")
            )
        probe.cancel()

    async def _supervise(self, predecessors: list[asyncio.Task[None]]) -> None:
        if predecessors:
            await asyncio.wait(predecessors)
            await self._close()
        failures = 0
        while True:
            began = self._clock()
            was_live = False
            try:
                connection = await self._connect()
                was_live = True
                await self._keep_lists_current(connection)
            except Exception as error:
                self.live = None
                self.error = error
                self._on_change(self)
                self.listed.set()
                if not was_live:
                    self._end_attempt()
            await self._close()
            if was_live and self._clock() - began > STABLE_SECONDS:
                failures = 0
            # A server that was working is restarted sooner than one that did not start.
            step = failures if was_live else failures + 1
            await self._back_off(_delay(BACK_OFF, step))
            failures += 1

    async def _close(self) -> None:
        if self.endpoint.connection:
            await self.endpoint.connection.close()

    async def _back_off(self, seconds: float) -> None:
        await asyncio.sleep(min(seconds, BACK_OFF_FOR_A_CALL))
        # A browser must not keep opening by itself, so after a failed login only a call tries again.
        needs_person = isinstance(self.error, Unauthorized)
        time_left = None if needs_person else max(0, seconds - BACK_OFF_FOR_A_CALL)
        with suppress(TimeoutError):
            async with asyncio.timeout(time_left):
                await self._call_is_waiting.wait()

    async def _connect(self) -> Connection:
        async with asyncio.timeout(START_SECONDS):
            connection = await self.endpoint.connect(self.client)
            connection.lists_changed.clear()
            self.subscriptions.attach(connection)
            await self._list_tools(connection)
        self.live = connection
        self.error = None
        self._on_change(self)
        self._end_attempt()
        return connection

    async def _keep_lists_current(self, connection: Connection) -> None:
        """Keep the lists up to date until the connection is lost, and then raise the error that ended it."""
        changes_in_a_row = 0
        while not connection.lost:
            await self._list_others(connection)
            self.listed.set()
            listed_at = self._clock()
            await connection.lists_changed.wait()
            # A server may announce a change after every list request, so rapid refreshes are slowed down. A
            # refresh that a host asked for is not.
            is_rapid = self._clock() - listed_at < QUIET_SECONDS and self.listed.is_set()
            changes_in_a_row = changes_in_a_row + 1 if is_rapid else 0
            await connection.wait_unless_lost(_delay(RELIST_BACK_OFF, changes_in_a_row))
            connection.lists_changed.clear()
            try:
                async with asyncio.timeout(LIST_SECONDS):
                    await self._list_tools(connection)
            except (ToolError, ProtocolError, TimeoutError) as error:
                if not connection.lost:
                    log.warning(
                        "%s: The tools were not listed again. %s", self._name, describe_failure(error)
                    )
        raise connection.lost

    async def _list_tools(self, connection: Connection) -> None:
        listing = await self._fetcher.with_tools(self.listing, connection)
        self.hints = {}
        for tool in map(as_table, listing.lists.get("tools", [])):
            self.hints.setdefault(str(tool.get("name")), []).append(tool.get("annotations"))
        self._set_listing(replace(listing, logs_in=self.endpoint.logs_in))

    async def _list_others(self, connection: Connection) -> None:
        listing = await self._fetcher.with_resources_and_prompts(self.listing, connection)
        if not connection.lost:
            self._set_listing(listing)

    def _set_listing(self, listing: Listing) -> None:
        if listing == self.listing:
            return
        self.listing = listing
        try:
            self._on_change(self)
        except Exception:
            # Otherwise the next start would assume that this listing had been published.
            self.listing = Listing()
            raise

    def _expect_lists(self) -> None:
        self.listed.clear()
        self._listing_since = self._clock()

    def _end_attempt(self) -> None:
        self._attempt_ended.set()
        self._attempt_ended = asyncio.Event()
        self._call_is_waiting.clear()


def _delay(delays: tuple[float, ...], step: int) -> float:
    """Return the delay for a step of a back-off. The last delay repeats."""
    return delays[min(step, len(delays) - 1)]


def failure_summary(failure: str | None) -> str:
    """Return the first line of a failure, which leaves out the server's stderr."""
    return (failure or "").partition("\n")[0].removesuffix(" The end of its stderr:")
