"""This module forwards a request to the right instance of a server, and reports failures clearly."""

from collections.abc import Callable
from functools import partial

from msgspec import Struct, ValidationError

from ferrule.core.context import Context
from ferrule.core.data import Json, preview
from ferrule.core.errors import Invalid, NotFound, ToolError, Unanswered
from ferrule.core.names import legal_name
from ferrule.core.result import Result
from ferrule.mcp.client.connection import Headers
from ferrule.mcp.client.errors import Disconnected, LoginRequired, Undelivered
from ferrule.mcp.client.results import final_result
from ferrule.mcp.protocol.headers import value_at
from ferrule.mcp.protocol.messages import INVALID_PARAMS, LEGACY_RESOURCE_NOT_FOUND, ProtocolError
from ferrule.sources.servers.instances import Instances
from ferrule.sources.servers.login import log_in
from ferrule.sources.servers.supervisor import Supervisor

STALE_SECONDS = 1
"""A call triggers a refresh of the server's lists once they have been expired for this long."""


class Request(Struct, frozen=True):
    """A Request holds what one call sends to a server, and the function that reads the response."""

    method: str
    params: Json
    read: Callable[[Json], Result]
    headers: Headers | None = None
    tool: Json | None = None
    """The tool definition against which a `tools/call` request was authorized."""


class Forwarder:
    """A Forwarder sends the requests for one server's tools, resources and prompts."""

    def __init__(self, name: str, instances: Instances) -> None:
        self.login_tool_name = legal_name(f"{name}__ferrule_login")
        self.definitions: dict[str, list[Json]] = {}
        """The definitions of the tools that are offered now, keyed by the server's own tool names."""
        self._name = name
        self._instances = instances

    async def forward(self, request: Request, ctx: Context) -> Result:
        """Return the result of a request, or raise a `ToolError` that names the server."""
        supervisor = self._instance_for(ctx)
        with self._instances.pool.using(supervisor):
            confinement = supervisor.launch.confinement
            if confinement is None:
                return await self._exchange(supervisor, request, ctx)
            has_new_rules = confinement.add_rules(ctx.root, ctx.rules)
            if has_new_rules or (supervisor.live and await confinement.is_outdated()):
                supervisor.start()  # A running process cannot lose a path, so it is replaced.
            tool = request.tool
            is_read_only = tool is None or value_at(tool, ("annotations", "readOnlyHint")) is True
            exchange = partial(self._exchange, supervisor, request, ctx)
            return await confinement.follow(exchange, ctx.tainted, is_read_only)

    async def finish_login(self, code: str, ctx: Context) -> None:
        """Complete a caller's login with the code that their browser showed. Raises `ToolError`."""
        if login := self._instance_for(ctx).launch.login:
            try:
                await login.finish(code)
            except ToolError as error:
                raise self._with_server_name(error) from None

    def _instance_for(self, ctx: Context) -> Supervisor:
        try:
            return self._instances.for_call(ctx.caller, ctx.capabilities)
        except ToolError as error:
            raise self._with_server_name(error) from None

    async def _exchange(self, supervisor: Supervisor, request: Request, ctx: Context) -> Result:
        send = partial(self._send, supervisor, request, ctx)
        try:
            response = await final_result(send, request.method, request.params, ctx)
        except Unanswered:
            raise
        except ProtocolError as error:
            data = "" if error.data is None else f" {preview(error.data, 2000)}"
            kind = _error_kind(request.method, error.code)
            raise kind(f"{error} (error {error.code} from {self._name}){data}") from None
        except ToolError as error:
            raise self._with_server_name(error) from None
        supervisor.refresh_if_stale(STALE_SECONDS)
        try:
            result = request.read(response)
        except (LookupError, TypeError, AttributeError, ValidationError):
            excerpt = preview(response, 2000)
            raise ToolError(
                f"The server {self._name!r} returned an invalid MCP response: {excerpt}"
            ) from None
        # A server may ask for a login only at a call, when its tools are already listed as not private.
        result.private = supervisor.endpoint.logs_in
        return result

    async def _send(
        self, supervisor: Supervisor, request: Request, ctx: Context, method: str, params: Json
    ) -> Json:
        """Send a request, and retry it once only if the server is known not to have accepted it."""

        async def attempt() -> Json:
            connection = await supervisor.connected()
            if request.tool and method == "tools/call":
                self._check_unchanged(supervisor, request.tool)
            return await supervisor.request(connection, method, params, ctx, request.headers)

        try:
            return await attempt()
        except Undelivered:
            pass
        except LoginRequired:
            login = supervisor.launch.login
            assert login
            self._instances.offers.require_login()
            await log_in(login, self._name, self.login_tool_name, self._instances.public_url, ctx)
        return await attempt()

    def _check_unchanged(self, supervisor: Supervisor, tool: Json) -> None:
        """Raise `ToolError` if the tool's definition has changed since the call was authorized.

        It can change while the call waits for a person, a lock or a restart.
        """
        is_offered = tool in self.definitions.get(tool["name"], ())
        # A caller's own instance may describe a tool differently. Its hints must be the same, because the
        # policy's decision was based on them.
        has_same_hints = tool.get("annotations") in supervisor.hints.get(tool["name"], ())
        if not (is_offered and has_same_hints):
            raise ToolError("has changed or removed this tool, so the call was not made.")

    def _with_server_name(self, error: ToolError) -> ToolError:
        """Return a client error with the server's name put in front, which completes its sentence."""
        message = f"The server {self._name!r} {error}"
        if isinstance(error, Disconnected) and not isinstance(error, Undelivered):
            message += "\nThe call was not repeated. It may have taken effect."
        return ToolError(message)


def _error_kind(method: str, code: int) -> type[ToolError]:
    if method == "resources/read" and code in (INVALID_PARAMS, LEGACY_RESOURCE_NOT_FOUND):
        return NotFound
    return Invalid if code == INVALID_PARAMS else ToolError
