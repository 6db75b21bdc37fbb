"""This module routes each request to an instance of a server: a common one, or its caller's own."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ferrule.core.data import Json
from ferrule.core.errors import SetupError, ToolError
from ferrule.core.masking import log
from ferrule.core.skill import Skill
from ferrule.core.upstream import Purpose, UpstreamStatus
from ferrule.core.verdict import Caller
from ferrule.mcp.client.client import relayed_capabilities
from ferrule.mcp.client.errors import LoginRequired, Unauthorized
from ferrule.mcp.client.subscriptions import ResourceSubscriptions
from ferrule.policy.rules import Rule
from ferrule.sources.servers.common_instances import CommonInstances
from ferrule.sources.servers.launch import LocalServer, Options, RemoteServer
from ferrule.sources.servers.offers import Offers
from ferrule.sources.servers.placeholders import LISTING_CALLER, values_of
from ferrule.sources.servers.pool import Pool
from ferrule.sources.servers.supervisor import Supervisor, failure_summary

FIRST_LIST_SECONDS = 2
"""A host's list request waits until this long after the start of a server that has never been listed."""
BRIEF_WAIT_SECONDS = 0.5
"""A host's handshake, or a list request that has a cached answer, waits until this long after the start."""
_LOCAL_USER = Caller()


class Instances:
    """Instances holds all the processes or sessions of one server. It is a skill's `Upstream`.

    An identified caller gets an instance from the pool, unless the server is shared.
    """

    def __init__(
        self, skill: Skill, server: LocalServer | RemoteServer, options: Options, publish: Callable[[], None]
    ) -> None:
        self.offers = Offers(publish)
        self.public_url: str | None = None
        self.pool = Pool(options.idle, options.max_instances)
        self._common = CommonInstances(skill, server, options, self.offers, self._record_failure)
        self._skill = skill
        self._server = server
        self._options = options
        self._placeholders = server.placeholders()
        self._is_open = False
        self._last_failure: str | None = None

    def expect_hosts(self, *, has_auth: bool) -> None:
        self._common.expects_hosts = True
        self._common.has_auth = has_auth

    def set_workspace(self, root: Path, rules_on: Callable[[str], Sequence[Rule]]) -> None:
        if isinstance(self._server, LocalServer):
            self._server.workspace = (root, rules_on)

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        if self._is_open:
            raise SetupError("it is already open in another runtime. Call mcp_server() once for each.")
        self._is_open = True
        self._common.start()
        try:
            yield
        finally:
            self._is_open = False
            await asyncio.gather(self.pool.close(), self._common.stop())

    async def ready(self) -> None:
        """Wait for the server to start, unless Ferrule is serving MCP hosts.

        A Python program expects the tools once its runtime is open, but a host would time out.
        """
        if not self._common.expects_hosts:
            await self.started()

    async def started(self) -> None:
        await self._common.wait_for_start()

    def prepare(
        self, caller: Caller, capabilities: Json, purpose: Purpose
    ) -> Coroutine[Any, Any, None] | None:
        supervisor = self._for_list(caller, capabilities, purpose)
        if supervisor and purpose != "opening":
            supervisor.refresh_if_stale()
        if supervisor is None or supervisor.listed.is_set():
            return None

        async def wait() -> None:
            await supervisor.wait_until_listed(self._seconds_to_wait(supervisor, purpose))
            if self._has_own_instance(caller):
                # The wait may have shown that only the caller's own instance can be listed.
                own = self._for_list(caller, capabilities, purpose)
                if own and own is not supervisor:
                    await own.wait_until_listed(self._seconds_to_wait(own, purpose))

        return wait()

    def status(self) -> UpstreamStatus:
        supervisors = self._common.supervisors() + self.pool.supervisors()
        running = sum(supervisor.live is not None for supervisor in supervisors)
        error = self._skill.failure or self._last_failure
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

    def for_call(self, caller: Caller, capabilities: Json) -> Supervisor:
        """Return the instance for a call, and start it if necessary. Raises `ToolError`."""
        if self._has_own_instance(caller):
            supervisor = self._for_caller(caller, capabilities)
            if not supervisor.has_had_call:  # It may have been started for a list or a subscription.
                supervisor.declare_capabilities(relayed_capabilities(capabilities))
        else:
            self._check_open()
            supervisor = self._common.for_host(capabilities)
        supervisor.has_had_call = True
        return supervisor

    def follow(self, uri: str, on_update: Callable[[], None], caller: Caller) -> Callable[[], None]:
        """Subscribe to a resource of a caller's instance, and return the function that unsubscribes.

        An instance of the caller's own keeps running meanwhile. Raises `ToolError` if it cannot start.
        """
        if not self._has_own_instance(caller):
            return self._common.subscriptions.subscribe(uri, on_update)
        try:
            supervisor = self._for_caller(caller, {})
        except ToolError as error:
            raise ToolError(f"The server {self._skill.name!r} {error}") from None
        subscription = ExitStack()
        subscription.enter_context(self.pool.using(supervisor))
        subscription.callback(supervisor.subscriptions.subscribe(uri, on_update))
        return subscription.close

    def _check_open(self) -> None:
        if not self._is_open:
            raise ToolError("is not running.")

    def _has_own_instance(self, caller: Caller) -> bool:
        if self._common.is_only_for_listing:
            return True
        return caller.id != _LOCAL_USER.id and not self._options.shared

    def _for_caller(self, caller: Caller, capabilities: Json) -> Supervisor:
        self._check_open()
        if caller.id == LISTING_CALLER:  # Everybody sees the lists of the instance that has this id.
            raise ToolError(f"keeps the name {LISTING_CALLER!r} for Ferrule's own use.")
        values = values_of(caller, self._placeholders)

        def new_supervisor() -> Supervisor:
            return Supervisor(
                self._skill.name,
                self._server.launch(values, caller.id),
                relayed_capabilities(capabilities),
                self._options,
                ResourceSubscriptions(),  # One caller's updates must not reach another.
                partial(self._on_callers_change, caller.id),
            )

        key = (caller.id, *values.values())
        return self.pool.get(key) or self.pool.add(key, new_supervisor)

    def _for_list(self, caller: Caller, capabilities: Json, purpose: Purpose) -> Supervisor | None:
        """Return the instance whose lists a host's request depends on, if there is one."""
        if not self._is_open:
            return None
        try:
            if not self._has_own_instance(caller):
                return self._common.for_host(capabilities)
            if self._common.cannot_be_listed and purpose != "opening" and not self.offers.knows(caller.id):
                return self._for_caller(caller, capabilities)
        except ToolError:
            return None  # The error is reported when a tool is called.
        return self._common.main

    def _seconds_to_wait(self, supervisor: Supervisor, purpose: Purpose) -> float:
        if purpose == "lookup":
            return self._options.start_seconds
        if purpose == "opening" or self._common.has_usable_listing(supervisor):
            return min(self._options.start_seconds, BRIEF_WAIT_SECONDS)
        return FIRST_LIST_SECONDS if self._options.wait is None else self._options.wait

    def _on_callers_change(self, caller_id: str, supervisor: Supervisor) -> None:
        if _is_broken(supervisor):
            # The server's stderr is left out, since it may reveal what the caller did.
            self._record_failure(failure_summary(supervisor.failure))
            log.warning("%s, for %s: %s", self._skill.name, caller_id, self._last_failure)
        elif isinstance(supervisor.error, LoginRequired):
            self.offers.require_login()
        elif supervisor.error is None:
            self.offers.set_own(caller_id, supervisor.listing)

    def _record_failure(self, failure: str) -> None:
        self._last_failure = failure


def _is_broken(supervisor: Supervisor) -> bool:
    """Return whether an instance has failed for a reason other than one caller's missing credentials."""
    return supervisor.error is not None and not isinstance(supervisor.error, Unauthorized)
