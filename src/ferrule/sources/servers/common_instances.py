"""This module runs the instances of a server that belong to no one caller."""

import asyncio
import sys
from collections.abc import Callable

from ferrule.core.data import Json, to_text
from ferrule.core.errors import SetupError, ToolError
from ferrule.core.masking import log
from ferrule.core.skill import Skill
from ferrule.core.verdict import Caller
from ferrule.mcp.client.client import ANY_HOST, PYTHON_PROGRAM, relayed_capabilities
from ferrule.mcp.client.errors import LoginRequired
from ferrule.mcp.client.subscriptions import ResourceSubscriptions
from ferrule.sources.servers.launch import LocalServer, Options, RemoteServer
from ferrule.sources.servers.listing import CachedListing, Listing, ListingCache
from ferrule.sources.servers.offers import Offers
from ferrule.sources.servers.placeholders import LISTING_CALLER, values_of
from ferrule.sources.servers.supervisor import Supervisor, failure_summary

MAX_HOST_INSTANCES = 8


class CommonInstances:
    """CommonInstances runs a server's main instance, whose lists everybody sees.

    The main instance starts with the skill, and serves the local user. Where every caller has an instance
    of their own, as behind auth, the main one runs only until it has been listed.

    A legacy server learns its client's capabilities once. The main instance takes those of the first host
    that calls, and a host with other capabilities gets an instance beside it.

    Args:
        on_failure: Called with the reason each time that the main instance fails.
    """

    def __init__(
        self,
        skill: Skill,
        server: LocalServer | RemoteServer,
        options: Options,
        offers: Offers,
        on_failure: Callable[[str], None],
    ) -> None:
        self.main: Supervisor | None = None
        self.subscriptions = ResourceSubscriptions()
        self.expects_hosts = False
        self.has_auth = False
        self._skill = skill
        self._server = server
        self._options = options
        self._offers = offers
        self._on_failure = on_failure
        self._placeholders = server.placeholders()
        self._by_capabilities: dict[str, Supervisor] = {}
        self._cached: CachedListing | None = None
        self._stopper: asyncio.Task[None] | None = None
        self._logs_changes = False
        """Failures are logged only after the start, which the runtime reports itself."""

    @property
    def is_only_for_listing(self) -> bool:
        """Return whether every call needs an instance of its caller's own."""
        needs_claims = any(name != "caller.id" for name in self._placeholders)
        return needs_claims or (self.has_auth and not self._options.shared)

    @property
    def cannot_be_listed(self) -> bool:
        """Return whether only a real caller's instance can be listed, as when the server needs a login."""
        if self.main is None:
            return True
        if not (self.is_only_for_listing and self.main.error):
            return False
        return isinstance(self.main.error, LoginRequired) or bool(self._placeholders)

    def supervisors(self) -> list[Supervisor]:
        if self.main is None:
            return []
        return [self.main, *self._by_capabilities.values()]

    def start(self) -> None:
        self._logs_changes = False
        self._skill.failure = None
        suffix = "-callers" if self.is_only_for_listing else ""
        if self._options.legacy:  # A server's lists may differ between the eras.
            suffix += "-legacy"
        self._cache = ListingCache(self._server.identity()[:32] + suffix)
        self._cached = self._cache.load()
        try:
            self.main = self._new_supervisor(self._first_capabilities())
        except ToolError as error:
            self._skill.failure = f"The server {error}"
            return
        self.main.start()
        if self.expects_hosts:
            self._offer_cached_listing(self.main)
        if self.is_only_for_listing:
            self._stopper = asyncio.create_task(self._stop_once_listed(self.main))

    async def stop(self) -> None:
        if self._stopper:
            self._stopper.cancel()
        await asyncio.gather(*(supervisor.stop() for supervisor in self.supervisors()))
        if self.main:
            self.main.launch.remove_scratch_folders()
        self.main = None
        self._by_capabilities.clear()
        await self._cache.flush()

    async def wait_for_start(self) -> None:
        """Wait for the main instance's lists. If they are late, report that and offer the cached ones."""
        main = self.main
        if main:
            await main.wait_until_listed(self._options.start_seconds)
            if main.endpoint.is_logging_in and sys.stderr.isatty():
                await main.listed.wait()
            if not main.listed.is_set() and not main.live and not main.error:
                state = "is waiting for a login" if main.endpoint.is_logging_in else "has not answered"
                output = main.endpoint.connection.recent_output() if main.endpoint.connection else ""
                self._skill.failure = f"The server {state} after {self._options.start_seconds:g} s.{output}"
                self._offer_cached_listing(main)
        self._logs_changes = True

    def for_host(self, capabilities: Json) -> Supervisor:
        """Return the instance for a host that has these capabilities. Raises `ToolError`."""
        main = self.main
        if main is None:
            raise ToolError((self._skill.failure or "").removeprefix("The server "))
        if not self.expects_hosts or self._options.shared:
            return main
        if main.live and main.listing.is_modern:
            return main
        wanted = relayed_capabilities(capabilities)
        if wanted == main.client.capabilities:
            return main
        if not main.has_had_call or main.listing.is_modern:
            main.declare_capabilities(wanted)
            return main
        key = to_text(wanted)
        if key not in self._by_capabilities and len(self._by_capabilities) < MAX_HOST_INSTANCES:
            self._by_capabilities[key] = self._new_supervisor(wanted)
            self._by_capabilities[key].start()
        return self._by_capabilities.get(key, main)

    def has_usable_listing(self, supervisor: Supervisor) -> bool:
        """Return whether an instance that is starting has a listing which suits its host."""
        if not supervisor.listing.lists:
            return False
        if supervisor.listing.is_modern:
            return True
        return self._cached is not None and self._cached.capabilities == supervisor.client.capabilities

    def _first_capabilities(self) -> Json:
        if not self.expects_hosts:
            return PYTHON_PROGRAM
        if self.has_auth or self._options.shared:
            return ANY_HOST
        # The next host is usually the same as the last, and then the server need not start twice.
        return self._cached.capabilities if self._cached else {}

    def _new_supervisor(self, capabilities: Json) -> Supervisor:
        if self.is_only_for_listing:
            launch = self._server.launch(dict.fromkeys(self._placeholders, LISTING_CALLER), LISTING_CALLER)
        else:
            launch = self._server.launch(values_of(Caller(), self._placeholders), None)
        return Supervisor(
            self._skill.name, launch, capabilities, self._options, self.subscriptions, self._on_change
        )

    def _offer_cached_listing(self, main: Supervisor) -> None:
        if self._cached is None or main.listing != Listing():
            return
        main.listing = self._cached.listing
        try:
            self._offers.set_common([main.listing])
        except SetupError:
            # The cached list now clashes with another skill. The live list will report that.
            main.listing = Listing()

    async def _stop_once_listed(self, main: Supervisor) -> None:
        await main.listed.wait()
        while not (main.live or self.cannot_be_listed):
            await asyncio.sleep(1)
            await main.listed.wait()
        await main.stop()
        main.launch.remove_scratch_folders()

    def _on_change(self, supervisor: Supervisor) -> None:
        if supervisor not in self.supervisors():
            return
        if supervisor is self.main:
            self._report_state(supervisor)
            if self.is_only_for_listing and isinstance(supervisor.error, LoginRequired):
                self._offers.require_login()
        if supervisor.error and not supervisor.listing.lists:
            return
        self._offers.set_common([instance.listing for instance in self.supervisors()])
        if supervisor is self.main and supervisor.live:
            self._cached = CachedListing(supervisor.listing, supervisor.client.capabilities)
            self._cache.save(self._cached)

    def _report_state(self, main: Supervisor) -> None:
        if not main.live and not main.error:
            return  # The server has listed its tools, and is about to be live.
        failure = None if self.cannot_be_listed else main.failure
        if self._logs_changes and failure_summary(failure) != failure_summary(self._skill.failure):
            log.warning("%s: %s", self._skill.name, failure or "The server is ready.")
        self._skill.failure = failure
        if failure:
            self._on_failure(failure)
