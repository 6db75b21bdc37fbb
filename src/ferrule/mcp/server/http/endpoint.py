"""Serve the MCP endpoint: read a request's message, find its conversation, and pass it to the server."""

from functools import lru_cache
from pathlib import Path

from ferrule.core.data import Json, as_table
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller
from ferrule.mcp.protocol.headers import check_header, check_standard_headers, mirrored, value_at
from ferrule.mcp.protocol.messages import (
    CONVERSATION_KEY,
    INVALID_PARAMS,
    LEGACY,
    VERSION_KEY,
    Message,
    ProtocolError,
    RequestId,
    UnexpectedBatchError,
    decode,
    split_batch,
)
from ferrule.mcp.server.connection import Connection
from ferrule.mcp.server.http.admission import Admission, RequestLimits
from ferrule.mcp.server.http.exchange import Exchange, HttpError
from ferrule.mcp.server.http.legacy_endpoint import SESSION_HEADER, LegacyEndpoint
from ferrule.mcp.server.http.login import Login
from ferrule.mcp.server.http.siblings import Siblings
from ferrule.mcp.server.server import Server
from ferrule.runtime.session import Session
from ferrule.runtime.upstreams import set_public_url

_LEGACY_VERSION_HEADERS = {None, *(version.encode() for version in LEGACY)}
_ACCEPTABLE_TYPES = (b"application/json", b"text/event-stream", b"*/*")


class McpEndpoint:
    """An McpEndpoint serves clients of both eras at one URL."""

    def __init__(self, server: Server, admission: Admission, siblings: Siblings | None) -> None:
        self._server = server
        self._catalog = server.runtime.catalog
        self._admission = admission
        self._siblings = siblings
        self._session = lru_cache(maxsize=1024)(self._new_session)
        self._upstreams_with_url: object = None
        self.limits = RequestLimits()
        self.legacy = LegacyEndpoint(server, self._session, siblings.prefix if siblings else "")

    async def serve(self, exchange: Exchange) -> None:
        caller = await self._admission.admit(exchange)
        login = self._admission.login
        if login and self._upstreams_with_url is not self._catalog.upstreams:
            self._upstreams_with_url = self._catalog.upstreams
            set_public_url(self._catalog, self._public_url(login, exchange))
        method = exchange.scope["method"]
        if self._siblings and (worker := self._other_worker(self._siblings, exchange, caller)):
            await self._siblings.forward(worker, method, exchange, await exchange.read_body())
        elif method == "POST":
            size = exchange.expected_bytes()
            self.limits.enter(caller.id, size)
            try:
                await self._post(exchange, caller)
            finally:
                self.limits.leave(caller.id, size)
        elif method == "GET" and SESSION_HEADER in exchange.headers:
            await self.legacy.stream(exchange, caller)
        elif method == "DELETE" and SESSION_HEADER in exchange.headers:
            await self.legacy.delete(exchange, caller)
        else:
            raise HttpError(405, "MCP messages are sent with POST.", [(b"allow", b"POST")])

    async def _post(self, exchange: Exchange, caller: Caller) -> None:
        headers = exchange.headers
        _check_media_types(headers.get(b"content-type", b""), headers.get(b"accept", b"*/*"))
        try:
            body = await exchange.read_body()
            message = decode(body)
        except UnexpectedBatchError:
            return await self._post_batch(split_batch(body), exchange, caller)
        del body  # It may be large, and the call may run for long.
        params = message.params or {}
        meta = as_table(params.get("_meta"))
        conversation_id = f"host:{meta[CONVERSATION_KEY]}"[:300] if CONVERSATION_KEY in meta else ""
        try:
            if VERSION_KEY in meta:
                exchange.modern = True
                self._check_headers(headers, message, params)
                connection = Connection(exchange.send)
            elif message.method == "initialize":
                return await self.legacy.initialize(message, exchange, caller)
            elif headers.get(b"mcp-protocol-version") in _LEGACY_VERSION_HEADERS:
                connection = legacy_session = await self.legacy.find(exchange, caller)
                conversation_id = conversation_id or legacy_session.conversation_id
            elif message.id is None and SESSION_HEADER not in headers:
                return await exchange.respond(202)  # A modern notification has no `_meta`.
            else:
                raise ProtocolError(
                    INVALID_PARAMS, f"Send {VERSION_KEY} in `_meta`, or speak one of {LEGACY}."
                )
        except ProtocolError as error:
            error.id = message.id
            raise
        if not self._server.receive(message, connection, self._session(caller, conversation_id), exchange):
            return await exchange.respond(202)
        try:
            return await exchange.deliver()
        finally:
            if not exchange.has_response:
                _cancel_abandoned(connection, message.id)

    async def _post_batch(self, items: list[bytes], exchange: Exchange, caller: Caller) -> None:
        connection = Connection(exchange.send)  # With no session, each message gets an error.
        conversation_id = ""
        if SESSION_HEADER in exchange.headers:
            connection = legacy_session = await self.legacy.find(exchange, caller)
            conversation_id = legacy_session.conversation_id
        session = self._session(caller, conversation_id)
        request_ids: list[RequestId] = []
        self.limits.enter(caller.id, size=0, count=len(items))
        try:
            request_ids = self._server.receive_batch(items, connection, session, exchange)
            if request_ids:
                await exchange.deliver()
            else:
                errors = await exchange.wait_for_response()
                await exchange.respond(400 if errors else 202, errors)
        finally:
            self.limits.leave(caller.id, size=0, count=len(items))
            if not exchange.has_response:
                for id in request_ids:
                    _cancel_abandoned(connection, id)

    def _check_headers(self, headers: dict[bytes, bytes], message: Message, params: Json) -> None:
        """Raise `ProtocolError` unless the headers of a modern message agree with its body."""
        if message.id is not None:
            check_standard_headers(headers, message, params)
        if message.method != "tools/call":
            return
        entry = self._catalog.tools.get(str(params.get("name")))
        if entry:
            for name, path in _parameter_headers(entry.item):
                check_header(headers, name, value_at(params.get("arguments"), path))

    def _other_worker(self, siblings: Siblings, exchange: Exchange, caller: Caller) -> Path | None:
        """Return the socket of the worker that must serve a request, or None if this one can."""
        if SESSION_HEADER in exchange.headers:
            return siblings.worker_of_session(exchange.headers[SESSION_HEADER])
        if self._admission.login and self._catalog.upstreams:
            return siblings.worker_of_caller(caller.id)
        return None

    def _public_url(self, login: Login, exchange: Exchange) -> str | None:
        """Return the URL at which a browser reaches the app. The Host header cannot be trusted for that."""
        if login.public_url:
            return login.public_url
        address, port = self._siblings.address if self._siblings else exchange.server_address
        if address == "127.0.0.1":
            return f"http://{address}:{port}{exchange.scope.get('root_path', '')}"
        return None

    def _new_session(self, caller: Caller, conversation_id: str) -> Session:
        # Requests that name no conversation may come from any number of clients, so they never queue.
        return self._server.runtime.session(caller=caller, id=conversation_id, ordered=bool(conversation_id))


def _cancel_abandoned(connection: Connection, id: RequestId | None) -> None:
    """Cancel a request whose client has disconnected, if it is still running."""
    if id in connection.running:
        connection.running[id].cancel()


@lru_cache(maxsize=64)
def _check_media_types(content_type: bytes, accept: bytes) -> None:
    if content_type.partition(b";")[0].strip().lower() != b"application/json":
        raise HttpError(415, "The Content-Type must be application/json.")
    if not any(media_type in accept.lower() for media_type in _ACCEPTABLE_TYPES):
        raise HttpError(406, "The client must accept application/json and text/event-stream.")


@lru_cache(maxsize=4096)
def _parameter_headers(tool: Tool) -> list[tuple[bytes, tuple[str, ...]]]:
    """Return each header that repeats one of a tool's arguments, with the path of that argument."""
    return [(f"mcp-param-{name}".lower().encode(), path) for name, path in mirrored(tool.schema)]
