"""Decide whether an HTTP request may reach the server, who its caller is, and whether they have room."""

from ferrule.core.data import LARGE_BYTES, digest
from ferrule.core.errors import Refused
from ferrule.core.verdict import Caller
from ferrule.mcp.server.http.auth import Rejected
from ferrule.mcp.server.http.exchange import Exchange, HttpError
from ferrule.mcp.server.http.host_check import HostCheck, is_network_address
from ferrule.mcp.server.http.login import Login, bearer_token
from ferrule.mcp.server.metrics import Counts
from ferrule.runtime.catalog import placeholder_route
from ferrule.runtime.runtime import BaseRuntime

MAX_REQUESTS_PER_CALLER = 10_000
MAX_BYTES_PER_CALLER = 256 * 2**20
_ANONYMOUS = Caller()
_FAILED_LOGIN_CALLER = Caller("")


class Admission:
    """Admission checks the Host and Origin headers of a request, and then its token."""

    def __init__(
        self, runtime: BaseRuntime, login: Login | None, host_check: HostCheck, counts: Counts
    ) -> None:
        self.login = login
        self.port: int | None = None
        """A worker sets this to the shared port, since other workers reach it by a Unix socket."""
        self._runtime = runtime
        self._host_check = host_check
        self._counts = counts
        self._has_restored_taint = False

    async def admit(self, exchange: Exchange) -> Caller:
        """Return the caller of a request that may reach the server. Raises `HttpError`."""
        address, port = exchange.server_address
        self._host_check.check(exchange.headers.get(b"host", b""), exchange.headers.get(b"origin"), address)
        if not self._has_restored_taint:
            self._restore_taint(address, self.port or port)
        if self.login is None:
            return _ANONYMOUS
        return await self.identify(bearer_token(exchange), exchange)

    async def identify(self, token: str | None, exchange: Exchange) -> Caller:
        """Return the caller of a token. Raises `Rejected`."""
        assert self.login
        try:
            return await self.login.identify(token, exchange)
        except Rejected as error:
            if token:  # A request with no token is how a client finds out where to log in.
                await self._report_failed_login(error, exchange)
            raise

    async def _report_failed_login(self, error: Rejected, exchange: Exchange) -> None:
        """Show a failed login to the audit, and to any other observer, as a call that was refused."""
        self._counts.failed_logins += 1
        address, _ = exchange.scope.get("client") or ("", None)
        session = self._runtime.session(caller=_FAILED_LOGIN_CALLER, id="", ordered=False)
        route = placeholder_route({"address": address, "reason": str(error)})
        dispatcher = self._runtime.dispatcher
        call = dispatcher.new_call(route, session.conversation, session.client, name="ferrule/login")
        await dispatcher.report(call, Refused(str(error)))

    def _restore_taint(self, address: str, port: int | None) -> None:
        """Load the taint that the last server at this address left.

        This waits for the first request, since a mounted app learns its address only then.
        """
        self._has_restored_taint = True
        # A test client's address is a made-up name, and one test must not taint the next.
        if is_network_address(address) or address.startswith("/"):
            self._runtime.store.keep_taint_across_restarts(digest([str(self._runtime.root), port or address]))


class RequestLimits:
    """RequestLimits limit the number and the total size of each caller's unfinished requests."""

    def __init__(self) -> None:
        self._usage: dict[str, tuple[int, int]] = {}

    def enter(self, caller_id: str, size: int, count: int = 1) -> None:
        """Count some requests with a body of some size. Raises `HttpError` past the caller's limit."""
        held_count, held_bytes = self._usage.get(caller_id, (0, 0))
        # Only the count limits small requests, among which are cancellations and answers.
        has_too_many_bytes = size > LARGE_BYTES and held_bytes + size > MAX_BYTES_PER_CALLER
        if held_count + count > MAX_REQUESTS_PER_CALLER or has_too_many_bytes:
            raise HttpError(429, "You have too many requests running.", [(b"retry-after", b"1")])
        self._usage[caller_id] = held_count + count, held_bytes + size

    def leave(self, caller_id: str, size: int, count: int = 1) -> None:
        held_count, held_bytes = self._usage.pop(caller_id)
        if held_count > count:
            self._usage[caller_id] = held_count - count, held_bytes - size

    def total(self) -> int:
        return sum(count for count, _ in self._usage.values())
