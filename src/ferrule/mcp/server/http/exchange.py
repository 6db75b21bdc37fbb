"""One HTTP request and its response, over ASGI: JSON if nothing streams, and SSE if something does."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from functools import lru_cache
from ipaddress import ip_address
from typing import Any

from ferrule.core.data import Json
from ferrule.mcp.protocol import messages
from ferrule.mcp.protocol.messages import MAX_MESSAGE_BYTES, ProtocolError, encode, too_large
from ferrule.system.eager import Started, Starter

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Scope]]
Transmit = Callable[[Scope], Awaitable[None]]
Headers = Sequence[tuple[bytes, bytes]]

BODY_SECONDS = 10
SLOWEST_BYTES_PER_SECOND = 100_000
KEEP_ALIVE_SECONDS = 15
MAX_QUEUED = 1000
_JSON = (b"content-type", b"application/json")
_SSE = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_MODERN_STATUS = {messages.METHOD_NOT_FOUND: 404, messages.INTERNAL_ERROR: 200}


class HttpError(ProtocolError):
    def __init__(self, status: int, message: str, headers: Headers = ()) -> None:
        super().__init__(messages.INTERNAL_ERROR if status >= 500 else messages.INVALID_REQUEST, message)
        self.status, self.headers = status, headers


@lru_cache(maxsize=256)
def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Exchange:
    modern = False
    """Errors have an HTTP status of their own only in the modern era. Legacy clients expect 200."""
    received = 0
    _queue: deque[Json] | None = None
    _wake: asyncio.Event | None = None

    def __init__(self, scope: Scope, receive: Receive, transmit: Transmit) -> None:
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.receive, self.transmit = receive, transmit

    async def read_body(self, starter: Starter) -> bytes:
        """Most bodies arrive with their headers, and need no timer."""
        body = starter.start(self._read())
        if not isinstance(body, Started):
            return body
        start = starter.loop.time()
        try:
            while not body.done():
                left = start + BODY_SECONDS + self.received / SLOWEST_BYTES_PER_SECOND - starter.loop.time()
                if left <= 0:
                    raise HttpError(408, "The body arrived too slowly.", [(b"connection", b"close")])
                await asyncio.wait([body], timeout=left)
            return body.result()
        finally:
            body.cancel()

    async def _read(self) -> bytes:
        declared = self.headers.get(b"content-length", b"0")
        pieces = []
        while self.received <= MAX_MESSAGE_BYTES and int(declared) <= MAX_MESSAGE_BYTES:
            event = await self.receive()
            pieces.append(event.get("body", b""))
            self.received += len(pieces[-1])
            if not event.get("more_body") and self.received <= MAX_MESSAGE_BYTES:
                return b"".join(pieces)
        raise HttpError(413, str(too_large()), [(b"connection", b"close")])

    def always_send(self, headers: Headers) -> None:
        """Add headers to the response, whichever it turns out to be."""
        transmit = self.transmit

        def with_headers(event: Scope) -> Awaitable[None]:
            return transmit(
                {**event, "headers": [*event["headers"], *headers]} if "headers" in event else event
            )

        self.transmit = with_headers

    def send(self, message: Json) -> None:
        """Queue a message for the stream. A client that falls far behind loses notifications."""
        if self._queue is None:
            self._queue = deque()
        if len(self._queue) < MAX_QUEUED or "id" in message:
            self._queue.append(message)
        if self._wake:
            self._wake.set()

    async def respond(self, status: int, body: Json | None = None, headers: Headers = ()) -> None:
        data = b"" if body is None else encode(body)
        headers = [_JSON, (b"content-length", b"%d" % len(data)), *headers]
        await self.transmit(
            {"type": "http.response.start", "status": status, "headers": headers[body is None :]}
        )
        await self.transmit({"type": "http.response.body", "body": data})

    async def answer(self, reply: Json | asyncio.Future[Json] | None, headers: Headers = ()) -> None:
        if isinstance(reply, dict) and not self._queue:
            has_status = self.modern and "error" in reply
            status = _MODERN_STATUS.get(reply["error"]["code"], 400) if has_status else 200
            return await self.respond(status, reply, headers)
        if reply is None:
            return await self.respond(202)
        if isinstance(reply, dict):
            ready, reply = reply, asyncio.get_running_loop().create_future()
            reply.set_result(ready)
        return await self.follow(reply)

    async def follow(self, reply: asyncio.Future[Json], *, streaming: bool = False) -> None:
        """Wait for a reply, passing on what comes before it. A client that disconnects cancels it."""
        self._wake = wake = asyncio.Event()
        disconnect = asyncio.ensure_future(self._disconnected())
        reply.add_done_callback(lambda _: wake.set())
        disconnect.add_done_callback(lambda _: reply.cancel())
        try:
            if not (streaming or self._queue):
                await self._pause(wake)
            if reply.done() and not reply.cancelled() and not self._queue:
                return await self.answer(reply.result())
            await self.transmit({"type": "http.response.start", "status": 200, "headers": _SSE})
            while not reply.done():
                wake.clear()
                await self._emit(more=True)
                if not reply.done():
                    await self._pause(wake)
            if not reply.cancelled():
                self.send(reply.result())
            return await self._emit(more=False)
        finally:
            disconnect.cancel()
            reply.cancel()

    async def _disconnected(self) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass

    async def _pause(self, wake: asyncio.Event) -> None:
        timer = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, wake.set)
        try:
            await wake.wait()
        finally:
            timer.cancel()

    async def _emit(self, more: bool) -> None:
        queue, self._queue = self._queue or (), None
        body = b"".join(b"event: message\ndata: %b\n\n" % encode(each) for each in queue) or b":\n\n"
        await self.transmit({"type": "http.response.body", "body": body, "more_body": more})
