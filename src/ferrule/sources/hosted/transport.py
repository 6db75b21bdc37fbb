"""This module passes requests straight to a server's own request handling, without encoding them."""

import asyncio
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from itertools import count
from typing import Any

from mcp import MCPError
from mcp.server.auth.middleware.auth_context import auth_context_var
from mcp.server.connection import Connection
from mcp.server.runner import ServerRunner, aclose_shielded
from mcp.shared.jsonrpc_dispatcher import handler_exception_to_error_data
from mcp.shared.message import ServerMessageMetadata
from mcp.shared.transport_context import TransportContext

from ferrule.core.context import Context
from ferrule.core.data import Json, to_text
from ferrule.core.errors import ToolError
from ferrule.core.masking import log
from ferrule.mcp.client import questions
from ferrule.mcp.client.client import CLIENT_INFO
from ferrule.mcp.protocol import messages
from ferrule.mcp.protocol.messages import INTERNAL_ERROR, LEGACY, MODERN, ProtocolError
from ferrule.sources.hosted.libraries import set_transport, without_unrecorded_spans
from ferrule.sources.hosted.origin import Origin

MAX_CONNECTIONS = 10_000
Listener = Callable[[str, Mapping[str, Any]], Awaitable[None]]
"""A Listener gets the notifications that belong to no call, such as those of a changed list."""
Params = Mapping[str, Any] | None


class Channel:
    """A Channel carries a handler's messages to its request's client. It is an SDK `DispatchContext`."""

    def __init__(self, id: int | None, origin: Origin, ctx: Context | None, listener: Listener) -> None:
        self.request_id = id
        self.can_send_request = messages.VERSION_KEY not in origin.meta
        self.message_metadata = ServerMessageMetadata(request_context=origin.http) if origin.http else None
        self._origin = origin
        self._ctx = ctx
        self._listener = listener

    @property
    def transport(self) -> TransportContext:
        headers = self._origin.http.headers if self._origin.http else None
        kind = self._origin.transport or "direct"
        return TransportContext(kind=kind, can_send_request=self.can_send_request, headers=headers)

    @property
    def cancel_requested(self) -> asyncio.Event:
        return asyncio.Event()  # A call is stopped by cancelling its task.

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        if self._ctx:
            self._ctx.progress(progress, total, message)

    async def notify(self, method: str, params: Params, opts: object = None) -> None:
        params = params or {}
        if method == "notifications/progress":
            await self.progress(params["progress"], params.get("total"), params.get("message"))
        elif method != "notifications/message":
            await self._listener(method, params)
        elif self._ctx:
            self._ctx.log(_log_text(params.get("data")), params["level"])

    async def send_raw_request(self, method: str, params: Params, opts: object = None) -> Json:
        try:
            return await questions.answer(method, dict(params or {}), self._ctx)
        except (ToolError, ProtocolError) as error:
            raise MCPError(code=messages.INVALID_REQUEST, message=str(error)) from None


_CURRENT_CHANNEL: ContextVar[Channel] = ContextVar("_CURRENT_CHANNEL")


class _Outbound:
    """An _Outbound routes a message that names no request to the client of the current one."""

    def __init__(self, default: Channel) -> None:
        self._default = default

    async def notify(self, method: str, params: Params, opts: object = None) -> None:
        await _CURRENT_CHANNEL.get(self._default).notify(method, params)

    async def send_raw_request(self, method: str, params: Params, opts: object = None) -> Json:
        return await _CURRENT_CHANNEL.get(self._default).send_raw_request(method, params)


class InProcessTransport:
    """An InProcessTransport calls a server directly. The server sees the protocol era of each client."""

    def __init__(self, server: Any, lifespan_state: Any, listener: Listener) -> None:
        self._server = server
        self._lifespan_state = lifespan_state
        self._listener = listener
        self._outbound = _Outbound(Channel(None, Origin(("", "")), None, listener))
        self._ids = count(1)
        self._runners: OrderedDict[tuple[str, str], ServerRunner[Any]] = OrderedDict()
        """Each legacy conversation has a runner, since a server keeps state for a legacy client."""
        self._connecting = asyncio.Lock()
        self._last_client: tuple[object, Connection] | None = None
        """This is how the latest modern request described its client, and the SDK's reading of that."""

    async def request(
        self, origin: Origin, ctx: Context | None, method: str, params: Json, listener: Listener | None = None
    ) -> Json:
        """Return the server's result. Raises `ProtocolError`."""
        channel = Channel(next(self._ids), origin, ctx, listener or self._listener)
        params = params | {"_meta": origin.meta}
        if messages.VERSION_KEY not in origin.meta:
            return await self._send(await self._runner_for(origin), origin, channel, method, params)
        connection = self._modern_connection(origin)
        try:
            runner = ServerRunner(self._server, connection, self._lifespan_state)
            return await self._send(runner, origin, channel, method, params)
        finally:
            await connection.exit_stack.aclose()

    async def initialize(self, origin: Origin, params: Json) -> None:
        """Open a connection of the legacy era. Raises `ProtocolError` if the server refuses the client."""
        # A client may be older than the output schemas that other clients of the same tools are promised.
        defaults = {"capabilities": origin.capabilities, "clientInfo": CLIENT_INFO}
        params = defaults | params | {"protocolVersion": LEGACY[0]}
        runner = ServerRunner(self._server, Connection.for_loop(self._outbound), self._lifespan_state)
        await self._send(runner, origin, Channel(0, origin, None, self._listener), "initialize", params)
        channel: Any = Channel(None, origin, None, self._listener)
        await runner.on_notify(channel, "notifications/initialized", None)
        await self.disconnect(origin.conversation)
        self._runners[origin.conversation] = runner
        if len(self._runners) > MAX_CONNECTIONS:
            await self.disconnect(next(iter(self._runners)))

    async def disconnect(self, conversation: tuple[str, str]) -> None:
        runner = self._runners.pop(conversation, None)
        if runner:
            await aclose_shielded(runner.connection)

    async def close(self) -> None:
        for conversation in list(self._runners):
            await self.disconnect(conversation)

    def _modern_connection(self, origin: Origin) -> Connection:
        """Return a new connection for one request. A client that describes itself as before is not reread."""
        client = origin.meta.get(messages.CLIENT_KEY)
        description = origin.conversation, client, origin.capabilities
        if self._last_client is None or self._last_client[0] != description:
            self._last_client = description, Connection.from_envelope(MODERN, client, origin.capabilities)
        _, parsed = self._last_client
        connection = Connection(self._outbound, protocol_version=MODERN, client_params=parsed.client_params)
        connection.client_capabilities = parsed.client_capabilities
        connection.initialized.set()
        return connection

    async def _runner_for(self, origin: Origin) -> ServerRunner[Any]:
        if origin.conversation not in self._runners:
            async with self._connecting:
                if origin.conversation not in self._runners:
                    await self.initialize(origin, {})
        self._runners.move_to_end(origin.conversation)
        return self._runners[origin.conversation]

    async def _send(
        self, runner: ServerRunner[Any], origin: Origin, channel: Any, method: str, params: Json
    ) -> Json:
        # These are set for the current task, and every request sets them all.
        set_transport(origin.transport)
        auth_context_var.set(origin.user)
        _CURRENT_CHANNEL.set(channel)
        try:
            with without_unrecorded_spans():
                return await runner.on_request(channel, method, params)
        except Exception as error:
            data = handler_exception_to_error_data(error)
            if data:
                raise ProtocolError(data.code, data.message, data.data) from None
            log.exception("%s failed on %s", self._server.name, method)
            raise ProtocolError(INTERNAL_ERROR, "Internal server error") from None


def _log_text(data: Any) -> str:
    """Return the text of a log message. FastMCP sends each as an object, with its text in `msg`."""
    if isinstance(data, dict) and "msg" in data and not data.get("extra"):
        return to_text(data["msg"])
    return to_text(data)
