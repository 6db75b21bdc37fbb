"""This module implements the HTTP transports: Streamable HTTP (modern and legacy) and the old HTTP+SSE."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import httpx2

from ferrule.core.data import Json
from ferrule.core.errors import ToolError
from ferrule.core.masking import log, mask
from ferrule.mcp.client.client import Client
from ferrule.mcp.client.connection import CLIENT, Connection, Delivery, Headers
from ferrule.mcp.client.errors import (
    Disconnected,
    Rejected,
    Unauthorized,
    Undelivered,
    Unreachable,
    unreadable,
)
from ferrule.mcp.client.network import http_client
from ferrule.mcp.client.oauth import Login
from ferrule.mcp.protocol.headers import NAMED_BY, encode_value
from ferrule.mcp.protocol.messages import (
    MAX_MESSAGE_BYTES,
    METHOD_NOT_FOUND,
    MODERN,
    Message,
    ProtocolError,
    RequestId,
    decode,
    encode,
    too_large,
)
from ferrule.system.downloads import read_at_most

CONNECT_SECONDS = 10
LINGER_SECONDS = 1
PROBE_SECONDS = 5
DRAIN_SECONDS = 5
MIN_RECONNECT_SECONDS, MAX_RECONNECT_SECONDS = 0.5, 30
_EVENTS = "text/event-stream"
_POST = {"content-type": "application/json", "accept": f"application/json, {_EVENTS}"}


class _HttpConnection(Connection):
    def __init__(self, url: str, headers: Headers, login: Login, client: Client) -> None:
        super().__init__(client)
        self._url, self._login = httpx2.URL(url), login
        self._origin = _origin(self._url)  # Errors show only the origin, because some URL paths are secret.
        self._http = http_client()
        self._http.timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS)
        self._http.follow_redirects = True
        self._http.event_hooks = {"request": [self._note_token], "response": [self._check_redirect]}
        self._http.headers["user-agent"] = "{name}/{version}".format(**CLIENT)
        self._http.headers.update(headers)

    def send(self, message: Json, headers: Headers | None = None) -> Delivery:
        return None if self.lost else self.spawn(self._deliver(message, headers or {}))

    async def close(self) -> None:
        await super().close()
        await self._http.aclose()

    async def _deliver(self, message: Json, headers: Headers) -> None:
        id = message.get("id") if "method" in message else None
        try:
            await self._post(message, headers, id)
        except Exception as error:
            if id is None:
                log.debug("A message to %s was not delivered: %s", self._origin, error)
            self.settle(id, error)

    @abstractmethod
    async def _post(self, message: Json, headers: Headers, id: RequestId | None) -> None:
        """Send a message, which is a request if it has an `id`."""

    @asynccontextmanager
    async def _open(
        self, method: str, url: httpx2.URL, headers: Headers, body: bytes | None = None
    ) -> AsyncIterator[httpx2.Response]:
        """Send an HTTP request and yield its unread response. Failures are raised as `ToolError`."""
        request = self._http.build_request(method, url, headers=headers, content=body)
        try:
            response = await self._login.send(self._http, request)
            try:
                yield response
            finally:
                await response.aclose()
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise Unreachable(f"cannot be reached at {self._origin}: {_cause(error)}.") from None
        except httpx2.HTTPError as error:
            raise Disconnected(f"broke off: {_cause(error)}.") from None
        except ProtocolError as error:
            raise unreadable(error) from None

    async def _note_token(self, request: httpx2.Request) -> None:
        self.client.credentials.add(request.headers.get("authorization", ""))

    def _receive_event(self, event: httpx2.ServerSentEvent, stream: RequestId | None = None) -> None:
        """Handle the MCP message in an event. Other events, such as keep-alives, only count as noise."""
        if event.event == "message" and '"jsonrpc"' in event.data:
            self.receive(decode(event.data.encode()), stream)
        else:
            self.count_noise()

    async def _check_redirect(self, response: httpx2.Response) -> None:
        """Refuse any redirect other than a 307 or 308 within the server's origin.

        The headers hold credentials, which must stay on this origin. Other statuses would drop the body.
        """
        if response.has_redirect_location and _origin(response.url) == self._origin:
            target = response.url.join(response.headers["location"])
            if response.status_code not in (307, 308) or _origin(target) != self._origin:
                raise Unreachable(f"redirects to {target}. If you trust that URL, use it instead.")

    def _refusal(self, response: httpx2.Response, body: bytes) -> ToolError:
        said = self.client.credentials.mask(body[:10_000].decode(errors="replace"))
        said = " ".join(mask(said).split())[:200]
        kind = response.headers.get("content-type", "no content type")
        text = f"answered HTTP {response.status_code} at {self._origin}"
        text += f" with {kind}, which is not MCP." if response.is_success else f": {said}" if said else "."
        if response.status_code == 401:
            return Unauthorized(
                f"{text} Give it a valid token, as with --header 'Authorization: Bearer ...'."
            )
        return Unauthorized(text) if response.status_code == 403 else Rejected(text)


class _Position:
    """A _Position records how far an event stream has been read, so that it can be resumed."""

    last_event = ""
    retry_seconds = 1.0


class StreamableConnection(_HttpConnection):
    _session = ""
    _has_session_ended = False

    def send_cancellation(self, id: RequestId) -> None:
        if self.version != MODERN:  # In the modern protocol, closing the response cancels the request.
            super().send_cancellation(id)

    def watch_session(self) -> None:
        self.spawn(self._watch())

    async def close(self) -> None:
        try:
            if self._has_session_ended:
                # Each call in flight needs its own response to learn whether it was refused.
                replies = [pending.reply for pending in self._pending.values() if pending.ctx]
                if replies:
                    await asyncio.wait(replies, timeout=DRAIN_SECONDS)
            elif self._session and not self.lost:
                with suppress(ToolError, TimeoutError):
                    async with (
                        asyncio.timeout(LINGER_SECONDS),
                        self._open("DELETE", self._url, self._state()),
                    ):
                        pass
        finally:
            await super().close()

    def _state(self) -> dict[str, str]:
        state = {"mcp-protocol-version": self.version, "mcp-session-id": self._session}
        return {name: value for name, value in state.items() if value}

    async def _post(self, message: Json, headers: Headers, id: RequestId | None) -> None:
        method, sent, position = message.get("method", ""), _POST | self._state(), _Position()
        if self.version == MODERN and method:
            sent |= {"mcp-method": method, **headers}
            if method in NAMED_BY:
                sent["mcp-name"] = encode_value(message["params"][NAMED_BY[method]])
        try:
            async with self._open("POST", self._url, sent, encode(message)) as response:
                if method == "initialize" and response.is_success:
                    self._session = response.headers.get("mcp-session-id", "")
                if _is_stream(response):
                    await self._read_events(response, position, id)
                else:
                    await self._read_whole(response, await _body(response), id)
        except Disconnected:
            if not position.last_event:
                raise
        while self.is_waiting(id):
            if self.version == MODERN or not position.last_event:
                raise Disconnected("closed the stream before it answered.")
            await asyncio.sleep(position.retry_seconds)
            try:
                await self._resume(position, id)
            except ToolError as error:
                raise Disconnected(str(error)) from None

    async def _read_whole(self, response: httpx2.Response, body: bytes, id: RequestId | None) -> None:
        status = response.status_code
        if self._session and status in (400, 404) and await self._was_turned_away(status, body, id):
            raise Undelivered("has ended the session.")
        if id is None and response.is_success:
            return
        with suppress(ProtocolError):
            if status not in (401, 403):
                self.receive(decode(body), id)
        if id is None or self.is_waiting(id):
            raise self._refusal(response, body)

    async def _was_turned_away(self, status: int, body: bytes, id: RequestId | None) -> bool:
        """Return whether a refusal proves that the session had ended, so that the request did not run.

        The protocol says so of a 404. But many servers say 400, and some give a tool's own failure either
        status. So where the refusal could be the tool's, a ping must be refused in the very same way.
        """
        answer = _message_in(body)
        if status == 404 and (answer is None or answer.id != id):
            self._end_session()
            return True
        ping = encode({"jsonrpc": "2.0", "id": next(self._ids), "method": "ping"})
        try:
            async with (
                asyncio.timeout(PROBE_SECONDS),
                self._open("POST", self._url, _POST | self._state(), ping) as probe,
            ):
                if probe.status_code != status:
                    return False
                probe_body = await _body(probe)
        except (ToolError, TimeoutError):
            return False
        probe_answer = _message_in(probe_body)
        if probe_answer and (probe_answer.error or {}).get("code") == METHOD_NOT_FOUND:
            return False  # The server does not support ping, but it still has the session.
        self._end_session()
        if answer and probe_answer:
            return answer.error == probe_answer.error
        return body == probe_body

    def _end_session(self) -> None:
        self._has_session_ended = True
        self.take_no_more(Disconnected("has ended the session."))

    async def _read_events(
        self, response: httpx2.Response, position: _Position, id: RequestId | None
    ) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                async for event in httpx2.EventSource(response, MAX_MESSAGE_BYTES):
                    position.last_event = event.id or position.last_event
                    if event.retry is not None:
                        position.retry_seconds = max(event.retry / 1000, 0.05)
                    self._receive_event(event, id)
                    if id is not None and not self.is_waiting(id) and deadline.when() is None:
                        # Read on to the end, so that the connection can be used again.
                        deadline.reschedule(self._loop.time() + LINGER_SECONDS)

    async def _resume(self, position: _Position, id: RequestId | None) -> None:
        headers = self._state() | {"accept": _EVENTS}
        headers |= {"last-event-id": position.last_event} if position.last_event else {}
        async with self._open("GET", self._url, headers) as response:
            if not _is_stream(response):
                raise self._refusal(response, await _body(response))
            await self._read_events(response, position, id)

    async def _watch(self) -> None:
        position, failures = _Position(), 0
        while True:
            try:
                await self._resume(position, None)
                failures = 0
            except (Rejected, Unauthorized):
                # The server has no such stream, or the session has ended, which the next call detects.
                return
            except ToolError:
                failures = min(failures + 1, 10)
            delay = max(position.retry_seconds, MIN_RECONNECT_SECONDS) * 2**failures
            await asyncio.sleep(min(delay, MAX_RECONNECT_SECONDS))


class SseConnection(_HttpConnection):
    async def start(self) -> None:
        self._endpoint: httpx2.URL | None = None
        self.spawn(self._read_events())
        await self.changed.wait()
        if self.lost:
            raise self.lost

    async def _read_events(self) -> None:
        try:
            async with self._open("GET", self._url, {"accept": _EVENTS}) as response:
                if not _is_stream(response):
                    raise self._refusal(response, await _body(response))
                async for event in httpx2.EventSource(response, MAX_MESSAGE_BYTES):
                    if event.event == "endpoint":
                        self._endpoint = self._url.join(event.data.strip())
                        if _origin(self._endpoint) != self._origin:
                            raise Unreachable(f"wants its messages sent to another origin, {self._endpoint}.")
                        self.changed.set()
                    else:
                        self._receive_event(event)
            raise Disconnected("closed its event stream.")
        except (ToolError, httpx2.InvalidURL) as error:
            self.lose(error if isinstance(error, ToolError) else Unreachable(f"gave a bad URL: {error}"))

    async def _post(self, message: Json, headers: Headers, id: RequestId | None) -> None:
        async with self._open("POST", self._endpoint or self._url, _POST, encode(message)) as response:
            body = await _body(response)
        if not response.is_success:
            raise self._refusal(response, body)


def _message_in(body: bytes) -> Message | None:
    try:
        return decode(body)
    except ProtocolError:
        return None


def _is_stream(response: httpx2.Response) -> bool:
    media_type = response.headers.get("content-type", "").lower()
    return response.status_code == 200 and media_type.startswith(_EVENTS)


async def _body(response: httpx2.Response) -> bytes:
    return await read_at_most(MAX_MESSAGE_BYTES, response.aiter_bytes(), too_large())


def _origin(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _cause(error: Exception) -> str:
    return str(error).removesuffix(".") or type(error).__name__
