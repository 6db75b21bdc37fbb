"""Read one HTTP request over ASGI, and send its response: as JSON, or as SSE if something streams."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from functools import lru_cache
from ipaddress import ip_address
from typing import Any

from ferrule.core.data import Json
from ferrule.mcp.protocol import messages
from ferrule.mcp.protocol.messages import MAX_MESSAGE_BYTES, ProtocolError, encode, too_large
from ferrule.system.tasks import resolve_future
from ferrule.system.ticker import Ticker

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Scope]]
Transmit = Callable[[Scope], Awaitable[None]]
Headers = Sequence[tuple[bytes, bytes]]
Body = Json | list[Json]
"""A Body is one JSON-RPC message, or the responses to a batch."""

BODY_SECONDS = 10
SLOWEST_BYTES_PER_SECOND = 100_000
KEEP_ALIVE_SECONDS = 15
MAX_QUEUED = 1000
CHUNKED_BYTES = 2**20
"""A body of unknown length counts as this size towards its caller's limit."""
_JSON_HEADER = (b"content-type", b"application/json")
_SSE_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_MODERN_STATUS = {messages.METHOD_NOT_FOUND: 404, messages.INTERNAL_ERROR: 200}


class HttpError(ProtocolError):
    """An HttpError is a JSON-RPC error that has an HTTP status of its own."""

    def __init__(self, status: int, message: str, headers: Headers = ()) -> None:
        super().__init__(messages.INTERNAL_ERROR if status >= 500 else messages.INVALID_REQUEST, message)
        self.status = status
        self.headers = headers


@lru_cache(maxsize=256)
def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Exchange:
    """An Exchange reads one HTTP request, and is the `ResponseStream` of the MCP request in it.

    Most exchanges end in milliseconds. So the deadline for the body, and the watch for a disconnect, start
    only after a tick of the ticker.
    """

    modern = False
    """Errors have an HTTP status of their own only in the modern era. Legacy clients expect 200."""
    _received_bytes = 0
    _is_finished = False
    _response: Body | None = None
    _queue: deque[Body] | None = None
    _waiter: asyncio.Future[None] | None = None
    _watcher: asyncio.Task[None] | None = None
    _is_too_slow = False

    def __init__(self, scope: Scope, receive: Receive, transmit: Transmit, ticker: Ticker) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.receive = receive
        self.transmit = transmit
        self._ticker = ticker

    @property
    def has_response(self) -> bool:
        return self._response is not None

    @property
    def server_address(self) -> tuple[str, int | None]:
        """Return the local address and port at which the request arrived."""
        return self.scope.get("server") or ("", None)

    def expected_bytes(self) -> int:
        """Return the size that the body is said to have, or a guess if it comes in chunks."""
        if b"content-length" in self.headers:
            return min(int(self.headers[b"content-length"]), MAX_MESSAGE_BYTES)
        return CHUNKED_BYTES

    async def read_body(self) -> bytes:
        """Return the request's body. Raises `HttpError` if it is too large or too slow."""
        task = asyncio.current_task()
        assert task
        self._ticker.start(self, self._enforce_body_deadline, task)
        try:
            return await self._read_body()
        except asyncio.CancelledError:
            if self._is_too_slow and not task.uncancel():
                raise HttpError(408, "The body arrived too slowly.", [(b"connection", b"close")]) from None
            raise
        finally:
            self._stop_watching()

    def always_send(self, headers: Headers) -> None:
        """Add headers to the response, whichever it turns out to be."""
        transmit = self.transmit

        def transmit_with_headers(event: Scope) -> Awaitable[None]:
            if "headers" in event:
                event = {**event, "headers": [*event["headers"], *headers]}
            return transmit(event)

        self.transmit = transmit_with_headers

    def send(self, message: Json) -> None:
        """Queue a message for the stream. A client that falls far behind loses notifications."""
        if self._queue is None:
            self._queue = deque()
        if len(self._queue) < MAX_QUEUED or "id" in message:
            self._queue.append(message)
        self._wake()

    def finish(self, response: Body | None) -> None:
        if not self._is_finished:
            self._is_finished = True
            self._response = response
            self._wake()

    def respond(self, status: int, body: Body | None = None, headers: Headers = ()) -> Awaitable[None]:
        if body is None:
            return self.respond_with_bytes(status, b"", headers)
        return self.respond_with_bytes(status, encode(body), [*headers, _JSON_HEADER])

    async def respond_with_text(self, status: int, text: str) -> None:
        headers = [(b"content-type", b"text/plain; charset=utf-8"), (b"cache-control", b"no-store")]
        await self.respond_with_bytes(status, text.encode(), headers)

    async def respond_with_bytes(self, status: int, data: bytes, headers: Headers) -> None:
        headers = [(b"content-length", b"%d" % len(data)), *headers]
        await self.transmit({"type": "http.response.start", "status": status, "headers": headers})
        await self.transmit({"type": "http.response.body", "body": data})

    async def wait_for_response(self) -> Body | None:
        """Wait for the response to a request that takes no time and sends nothing before it."""
        while not self._is_finished:
            await self._wait()
        return self._response

    async def deliver(self, *, as_stream: bool = False) -> None:
        """Send the response, and what comes before it. Return early if the client disconnects."""
        try:
            if as_stream:
                self._watch_connection()
            elif not self._is_finished:
                self._ticker.start(self, self._watch_connection)
                if not self._queue:
                    await self._wait()
            if self._response is not None and not self._queue:
                await self.respond(self._status_of(self._response), self._response)
            else:
                await self._stream_events()
        finally:
            self._stop_watching()

    async def _read_body(self) -> bytes:
        declared_bytes = int(self.headers.get(b"content-length", b"0"))
        pieces = []
        while declared_bytes <= MAX_MESSAGE_BYTES:
            event = await self.receive()
            pieces.append(event.get("body", b""))
            self._received_bytes += len(pieces[-1])
            if self._received_bytes > MAX_MESSAGE_BYTES:
                break
            if not event.get("more_body"):
                return b"".join(pieces)
        raise HttpError(413, str(too_large()), [(b"connection", b"close")])

    def _status_of(self, response: Body) -> int:
        if self.modern and isinstance(response, dict) and "error" in response:
            return _MODERN_STATUS.get(response["error"]["code"], 400)
        return 200

    async def _stream_events(self) -> None:
        await self.transmit({"type": "http.response.start", "status": 200, "headers": _SSE_HEADERS})
        while not self._is_finished:
            await self._transmit_queue(more=True)
            if not (self._is_finished or self._queue):
                await self._wait()
        if self._response is not None:
            self._queue = self._queue or deque()
            self._queue.append(self._response)
        await self._transmit_queue(more=False)

    async def _transmit_queue(self, more: bool) -> None:
        queue = self._queue or ()
        self._queue = None
        events = b"".join(b"event: message\ndata: %b\n\n" % encode(message) for message in queue)
        keep_alive = b":\n\n"
        await self.transmit({"type": "http.response.body", "body": events or keep_alive, "more_body": more})

    def _wait(self) -> asyncio.Future[None]:
        self._waiter = self._ticker.loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter:
            resolve_future(self._waiter, None)

    def _enforce_body_deadline(self, reader: asyncio.Task[Any]) -> None:
        async def enforce() -> None:
            loop = self._ticker.loop
            started = loop.time()
            while True:
                allowed_seconds = BODY_SECONDS + self._received_bytes / SLOWEST_BYTES_PER_SECOND
                remaining = started + allowed_seconds - loop.time()
                if remaining <= 0:
                    break
                await asyncio.sleep(remaining)
            self._is_too_slow = True
            reader.cancel()

        self._watcher = asyncio.create_task(enforce())

    def _watch_connection(self) -> None:
        async def watch() -> None:
            while True:
                try:
                    async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                        event = await self.receive()
                except TimeoutError:
                    self._wake()  # With nothing in the queue, that sends a keep-alive.
                    continue
                if event["type"] == "http.disconnect":
                    self.finish(None)
                    return

        self._watcher = asyncio.create_task(watch())

    def _stop_watching(self) -> None:
        self._ticker.cancel(self)
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None
