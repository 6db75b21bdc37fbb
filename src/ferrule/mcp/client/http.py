"""The HTTP transports: Streamable HTTP in both eras, and the old one with its single event stream."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import httpx2

from ferrule.core.data import Json
from ferrule.core.errors import ToolError
from ferrule.core.masking import log, mask
from ferrule.mcp.client.connection import CLIENT, Connection, Delivery, Headers
from ferrule.mcp.client.errors import Disconnected, Rejected, Unauthorized, Undelivered, Unreachable
from ferrule.mcp.client.oauth import Login
from ferrule.mcp.protocol.headers import NAMED_BY, encode_value
from ferrule.mcp.protocol.messages import (
    MAX_MESSAGE_BYTES,
    MODERN,
    ProtocolError,
    RequestId,
    decode,
    encode,
    too_large,
)
from ferrule.system.downloads import read_at_most

CONNECT_SECONDS = 10
LINGER_SECONDS = 1
MAX_RECONNECT_SECONDS = 30
_EVENTS = "text/event-stream"
_POST = {"content-type": "application/json", "accept": f"application/json, {_EVENTS}"}


class _HttpConnection(Connection):
    def __init__(self, url: str, headers: Headers, login: Login) -> None:
        super().__init__()
        self._url, self._login = httpx2.URL(url), login
        self._origin = _origin(self._url)  # Messages give no more than this: some paths are the secret.
        self._client = httpx2.AsyncClient(
            headers={"user-agent": "{name}/{version}".format(**CLIENT)},
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64),
            follow_redirects=True,
            event_hooks={"response": [self._check_redirect]},
        )
        self._client.headers.update(headers)

    def send(self, message: Json, headers: Headers | None = None) -> Delivery:
        return None if self.lost else self.spawn(self._deliver(message, headers or {}))

    async def close(self) -> None:
        await super().close()
        await self._client.aclose()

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
        """A response that is still to be read. What goes wrong meanwhile is a `ToolError`."""
        request = self._client.build_request(method, url, headers=headers, content=body)
        try:
            response = await self._login.send(self._client, request)
            try:
                yield response
            finally:
                await response.aclose()
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise Unreachable(f"cannot be reached at {self._origin}: {_cause(error)}.") from None
        except httpx2.HTTPError as error:
            raise Disconnected(f"broke off: {_cause(error)}.") from None
        except ProtocolError as error:
            raise ToolError(f"sent an answer that cannot be read. {error}") from None

    async def _check_redirect(self, response: httpx2.Response) -> None:
        """Headers hold credentials, so they stay on this origin. Other redirects would drop the body."""
        if response.has_redirect_location and _origin(response.url) == self._origin:
            target = response.url.join(response.headers["location"])
            if response.status_code not in (307, 308) or _origin(target) != self._origin:
                raise Unreachable(f"redirects to {target}. If you trust that URL, use it instead.")

    def _refusal(self, response: httpx2.Response, body: bytes) -> ToolError:
        said = " ".join(mask(body[:10_000].decode(errors="replace")).split())[:200]
        kind = response.headers.get("content-type", "no content type")
        text = f"answered HTTP {response.status_code} at {self._origin}"
        text += f" with {kind}, which is not MCP." if response.is_success else f": {said}" if said else "."
        if response.status_code == 401:
            return Unauthorized(
                f"{text} Give it a valid token, as with --header 'Authorization: Bearer ...'."
            )
        return Unauthorized(text) if response.status_code == 403 else Rejected(text)


class _Position:
    """How far an event stream has got, to resume it from there."""

    last_event = ""
    retry_seconds = 1.0


class StreamableConnection(_HttpConnection):
    _session = ""

    def send_cancellation(self, id: RequestId) -> None:
        if self.version != MODERN:  # In the modern era, closing the response is the cancellation.
            super().send_cancellation(id)

    def watch_session(self) -> None:
        self.spawn(self._watch())

    async def close(self) -> None:
        try:
            if self._session and not self.lost:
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
                    self._read_whole(response, await _body(response), id)
        except Undelivered as error:
            self.settle(id, error)
            self.lose(Disconnected(str(error)))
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

    def _read_whole(self, response: httpx2.Response, body: bytes, id: RequestId | None) -> None:
        status = response.status_code
        # The protocol says 404, and many servers say 400.
        if self._session and (status == 404 or (status == 400 and b"session" in body.lower())):
            raise Undelivered("has ended the session.")
        if id is None and response.is_success:
            return
        with suppress(ProtocolError):
            if status not in (401, 403):
                self.receive(decode(body), id)
        if id is None or self.is_waiting(id):
            raise self._refusal(response, body)

    async def _read_events(
        self, response: httpx2.Response, position: _Position, id: RequestId | None
    ) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                async for event in httpx2.EventSource(response, MAX_MESSAGE_BYTES):
                    position.last_event = event.id or position.last_event
                    if event.retry is not None:
                        position.retry_seconds = max(event.retry / 1000, 0.05)
                    if event.data.strip() and event.event == "message":
                        self.receive(decode(event.data.encode()), id)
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
                return  # It has no such stream, or the session is over, which the next call finds out.
            except ToolError:
                failures = min(failures + 1, 10)
            await asyncio.sleep(min(position.retry_seconds * 2**failures, MAX_RECONNECT_SECONDS))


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
                    elif event.event == "message" and event.data.strip():
                        self.receive(decode(event.data.encode()))
            raise Disconnected("closed its event stream.")
        except (ToolError, httpx2.InvalidURL) as error:
            self.lose(error if isinstance(error, ToolError) else Unreachable(f"gave a bad URL: {error}"))

    async def _post(self, message: Json, headers: Headers, id: RequestId | None) -> None:
        async with self._open("POST", self._endpoint or self._url, _POST, encode(message)) as response:
            body = await _body(response)
        if not response.is_success:
            raise self._refusal(response, body)


def _is_stream(response: httpx2.Response) -> bool:
    media_type = response.headers.get("content-type", "").lower()
    return response.status_code == 200 and media_type.startswith(_EVENTS)


async def _body(response: httpx2.Response) -> bytes:
    return await read_at_most(MAX_MESSAGE_BYTES, response.aiter_bytes(), too_large())


def _origin(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _cause(error: Exception) -> str:
    return str(error).removesuffix(".") or type(error).__name__
