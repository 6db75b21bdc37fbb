"""This module manages a server's instances: the main one, and those for a single caller or host."""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from importlib.util import find_spec
from typing import Any

from msgspec import Struct

from ferrule.core.data import Json, to_text
from ferrule.core.errors import SetupError, ToolError
from ferrule.core.masking import log
from ferrule.core.skill import Skill
from ferrule.core.upstream import Purpose, UpstreamStatus
from ferrule.core.verdict import Caller
from ferrule.mcp.client.capabilities import ANY_HOST, PYTHON_PROGRAM, relayed
from ferrule.mcp.client.errors import LoginRequired, Unauthorized
from ferrule.mcp.client.updates import Updates
from ferrule.sources.servers.launch import LocalServer, RemoteServer
from ferrule.sources.servers.listing import Listing, Memory, Remembered
from ferrule.sources.servers.offers import Offers
from ferrule.sources.servers.placeholders import STAND_IN, Values, values_of
from ferrule.sources.servers.pool import Pool
from ferrule.sources.servers.supervisor import Supervisor

WAIT_SECONDS = 10
FIRST_LIST_SECONDS = 2
"""A host's list request waits until this long after the start of a server that has never been listed."""
MOMENT_SECONDS = 0.5
MAX_HOST_INSTANCES = 8
_LOCAL = Caller()


class Options(Struct, frozen=True):
    """Options holds the arguments of `mcp_server` that control how its instances run."""

    timeout: float
    wait: float | None
    shared: bool
    idle: float
    max_instances: int


class Instances:
    """Instances routes each request to a process or session of a server. It is a skill's `Upstream`.

    The main instance starts with the skill, and serves the local user. An identified caller gets an
    instance from the pool. Behind auth every caller is identified, so the main one only runs to be listed.

    A legacy server learns its client's capabilities once. The main instance takes those of the first host
    that calls, and a host with other capabilities gets an instance beside it.
    """

    def __init__(
        self, skill: Skill, server: LocalServer | RemoteServer, options: Options, publish: Callable[[], None]
    ) -> None:
        self.offers = Offers(publish)
        self.updates = Updates()
        self.public_url: str | None = None
        self.pool = Pool(options.idle, options.max_instances)
        self._skill = skill
        self._server = server
        self._options = options
        self._placeholders = server.placeholders()
        self._wait = WAIT_SECONDS if options.wait is None else options.wait
        self._is_open = self._expects_hosts = self._has_auth = False
        self._main: Supervisor | None = None
        self._by_host: dict[str, Supervisor] = {}
        self._last_error: str | None = None

    def expect_hosts(self, *, has_auth: bool) -> None:
        self._expects_hosts = True
        self._has_auth = has_auth

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        if self._is_open:
            raise SetupError("it is already open in another runtime. Call mcp_server() once for each.")
        self._is_open = True
        self._is_announced = self._is_main_in_use = False
        self._skill.failure = None
        self._memory = Memory(f"{self._server.identity()[:32]}{'-callers' if self._only_lists else ''}")
        self._remembered = self._memory.load()
        self._start_main()
        stopper = asyncio.create_task(self._stop_once_listed()) if self._only_lists else None
        try:
            yield
        finally:
            if stopper:
                stopper.cancel()
            supervisors = self._own_supervisors()
            self._is_open = False
            await asyncio.gather(self.pool.close(), *(supervisor.stop() for supervisor in supervisors))
            self._main = None
            self._by_host.clear()
            await self._memory.flush()

    async def ready(self) -> None:
        """Wait for the server to start, unless Ferrule is serving MCP hosts.

        A Python program expects the tools once its runtime is open, but a host would time out.
        """
        if not self._expects_hosts:
            await self.started()

    async def started(self) -> None:
        main = self._main
        if main:
            await _until_listed(main, self._wait)
            if main.endpoint.logging_in and sys.stderr.isatty():
                await main.listed.wait()
            if not main.listed.is_set() and not main.live and not main.error:
                awaited = "is waiting for a login" if main.endpoint.logging_in else "has not answered"
                said = main.endpoint.connection.last_words() if main.endpoint.connection else ""
                self._skill.failure = f"The server {awaited} after {self._wait:g} s.{said}"
                self._offer_remembered(main)
        self._is_announced = True

    def prepare(
        self, caller: Caller, capabilities: Json, purpose: Purpose
    ) -> Coroutine[Any, Any, None] | None:
        supervisor = self._supervisor_to_list(caller, capabilities, purpose)
        if supervisor and purpose != "opening":
            supervisor.refresh_if_stale()
        if supervisor is None or supervisor.listed.is_set():
            return None

        async def wait() -> None:
            await _until_listed(supervisor, self._patience(supervisor, purpose))
            # The wait may have shown that only the caller's own instance can be listed.
            own = self._supervisor_to_list(caller, capabilities, purpose) if self.is_own(caller) else None
            if own and own is not supervisor:
                await _until_listed(own, self._patience(own, purpose))

        return wait()

    def status(self) -> UpstreamStatus:
        supervisors = self._own_supervisors() + self.pool.supervisors()
        running = sum(supervisor.live is not None for supervisor in supervisors)
        error = self._skill.failure or self._last_error
        if running:
            return UpstreamStatus("running", error, running)
        if self._skill.failure or any(map(_is_broken, self.pool.supervisors())):
            return UpstreamStatus("failed", error)
        if not all(supervisor.listed.is_set() for supervisor in supervisors):
            return UpstreamStatus("starting", error)
        return UpstreamStatus("idle", error)

    async def login_code(self, path: str, query: str) -> str | None:
        if not isinstance(self._server, RemoteServer) or find_spec("mcp") is None:
            return None
        from ferrule.mcp.client.caller_logins import code_for_browser

        return await code_for_browser(path, query)

    def is_own(self, caller: Caller) -> bool:
        """Return whether a caller has an instance to themselves."""
        return self._only_lists or (caller.id != _LOCAL.id and not self._options.shared)

    def for_call(self, caller: Caller, capabilities: Json) -> Supervisor:
        """Return the instance for a call, and start it if necessary. Raises `ToolError`."""
        if not self._is_open:
            raise ToolError("is not running.")
        if self.is_own(caller):
            return self._for_caller(caller, capabilities)
        supervisor = self._for_host(capabilities)
        self._is_main_in_use = True
        return supervisor

    @property
    def _only_lists(self) -> bool:
        needs_claims = any(name != "id" for name in self._placeholders)
        return needs_claims or (self._has_auth and not self._options.shared)

    def _own_supervisors(self) -> list[Supervisor]:
        return [self._main, *self._by_host.values()] if self._main else []

    def _start_main(self) -> None:
        capabilities: Json
        if not self._expects_hosts:
            capabilities = PYTHON_PROGRAM
        elif self._has_auth or self._options.shared:
            capabilities = ANY_HOST
        else:  # The next host is usually the same as the last, and then the server need not start twice.
            capabilities = self._remembered.capabilities if self._remembered else {}
        try:
            if self._only_lists:
                self._main = self._new_supervisor(
                    dict.fromkeys(self._placeholders, STAND_IN), STAND_IN, capabilities
                )
            else:
                self._main = self._new_supervisor(values_of(_LOCAL, self._placeholders), None, capabilities)
        except ToolError as error:
            self._skill.failure = f"The server {error}"
            return
        self._main.start()
        if self._expects_hosts:
            self._offer_remembered(self._main)

    def _offer_remembered(self, main: Supervisor) -> None:
        if self._remembered and main.listing == Listing():
            main.listing = self._remembered.listing
            try:
                self.offers.set_common([main.listing])
            # The cached list now clashes with another skill. The live list will report that.
            except SetupError:
                main.listing = Listing()

    async def _stop_once_listed(self) -> None:
        main = self._main
        while main:
            await main.listed.wait()
            if main.live or self._depends_on_caller(main):
                await main.stop()
                return
            await asyncio.sleep(1)

    def _depends_on_caller(self, main: Supervisor) -> bool:
        """Return whether the listing-only instance failed because it needs a real caller."""
        if not (self._only_lists and main.error):
            return False
        return isinstance(main.error, LoginRequired) or bool(self._placeholders)

    def _new_supervisor(self, values: Values, user: str | None, capabilities: Json) -> Supervisor:
        launch = self._server.launch(values, user)

        def on_change(supervisor: Supervisor) -> None:
            if supervisor in self._own_supervisors():
                self._own_instance_changed(supervisor)
            elif user is not None:
                self._callers_instance_changed(user, supervisor)

        # Resource updates from one caller's instance must not reach other callers.
        updates = self.updates if user is None else Updates()
        return Supervisor(self._skill.name, launch, capabilities, self._options.timeout, updates, on_change)

    def _for_caller(self, caller: Caller, capabilities: Json) -> Supervisor:
        if caller.id == STAND_IN:  # This id belongs to the listing-only instance, whose lists everybody sees.
            raise ToolError(f"keeps the name {STAND_IN!r} for Ferrule's own use.")
        values = values_of(caller, self._placeholders)
        key = (caller.id, *values.values())
        return self.pool.get(key) or self.pool.add(
            key, lambda: self._new_supervisor(values, caller.id, relayed(capabilities))
        )

    def _for_host(self, capabilities: Json) -> Supervisor:
        main = self._main
        if main is None:
            raise ToolError((self._skill.failure or "").removeprefix("The server "))
        if not self._expects_hosts or self._options.shared:
            return main
        if main.live and main.listing.is_modern:
            return main
        wanted = relayed(capabilities)
        if wanted == main.client.capabilities:
            return main
        if not self._is_main_in_use or main.listing.is_modern:
            main.offer(wanted)
            return main
        key = to_text(wanted)
        if key not in self._by_host and len(self._by_host) < MAX_HOST_INSTANCES:
            self._by_host[key] = self._new_supervisor(values_of(_LOCAL, self._placeholders), None, wanted)
            self._by_host[key].start()
        return self._by_host.get(key, main)

    def _supervisor_to_list(self, caller: Caller, capabilities: Json, purpose: Purpose) -> Supervisor | None:
        if not self._is_open:
            return None
        needs_own_list = self._main is None or self._depends_on_caller(self._main)
        try:
            if not self.is_own(caller):
                return self._for_host(capabilities)
            if needs_own_list and purpose != "opening" and not self.offers.knows(caller.id):
                return self._for_caller(caller, capabilities)
        except ToolError:
            return None  # The error is reported when a tool is called.
        return self._main

    def _patience(self, supervisor: Supervisor, purpose: Purpose) -> float:
        if purpose == "lookup":
            return self._wait
        is_listed_for_host = bool(supervisor.listing.lists) and (
            supervisor.listing.is_modern
            or (
                self._remembered is not None
                and self._remembered.capabilities == supervisor.client.capabilities
            )
        )
        if purpose == "opening" or is_listed_for_host:
            return min(self._wait, MOMENT_SECONDS)
        return FIRST_LIST_SECONDS if self._options.wait is None else self._wait

    def _own_instance_changed(self, supervisor: Supervisor) -> None:
        if supervisor is self._main:
            self._report(None if self._depends_on_caller(supervisor) else supervisor.failure)
            if self._only_lists and isinstance(supervisor.error, LoginRequired):
                self.offers.require_login()
        if supervisor.error and not supervisor.listing.lists:
            return
        self.offers.set_common([own.listing for own in self._own_supervisors()])
        if supervisor is self._main and supervisor.live:
            self._remembered = Remembered(supervisor.listing, supervisor.client.capabilities)
            self._memory.save(self._remembered)

    def _callers_instance_changed(self, caller_id: str, supervisor: Supervisor) -> None:
        if _is_broken(supervisor):
            # The other lines are the server's stderr, which may reveal what the caller did.
            self._last_error = _first_line(supervisor.failure)
            log.warning("%s, for %s: %s", self._skill.name, caller_id, self._last_error)
        elif isinstance(supervisor.error, LoginRequired):
            self.offers.require_login()
        elif supervisor.error is None:
            self.offers.set_own(caller_id, supervisor.listing)

    def _report(self, failure: str | None) -> None:
        previous = self._skill.failure
        if failure is None and self._main and not self._main.live and not self._main.error:
            return  # The server has listed its tools, and is about to be live.
        if self._is_announced and _first_line(failure) != _first_line(previous):
            log.warning("%s: %s", self._skill.name, failure or "The server is ready.")
        self._skill.failure = failure
        self._last_error = failure or self._last_error


async def _until_listed(supervisor: Supervisor, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout_at(supervisor.listing_since + seconds):
            await supervisor.listed.wait()


def _is_broken(supervisor: Supervisor) -> bool:
    """Return whether an instance has failed for a reason other than one caller's missing credentials."""
    return supervisor.error is not None and not isinstance(supervisor.error, Unauthorized)


def _first_line(text: str | None) -> str:
    return (text or "").partition("\n")[0].removesuffix(" The end of its stderr:")
