"""This module implements the Streamable HTTP transport, for modern and legacy servers."""

import asyncio
from contextlib import suppress

import httpx2

from ferrule.core.data import Json
from ferrule.core.errors import ToolError
from ferrule.mcp.client.connection import Headers
from ferrule.mcp.client.errors import (
    Disconnected,
    Rejected,
    Unauthorized,
    Undelivered,
)
from ferrule.mcp.client.http import (
    EVENT_STREAM,
    POST_HEADERS,
    HttpConnection,
    is_event_stream,
    read_body,
)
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
)

LINGER_SECONDS = 1
PROBE_SECONDS = 5
DRAIN_SECONDS = 5
MIN_RECONNECT_SECONDS, MAX_RECONNECT_SECONDS = 0.5, 30


class _StreamPosition:
    """A _StreamPosition records how far an event stream has been read, so that it can be resumed."""

    last_event_id = ""
    retry_seconds = 1.0


class StreamableConnection(HttpConnection):
    """A StreamableConnection posts each message, and reads the reply from that POST's response."""

    _session_id = ""
    _has_session_ended = False

    def send_cancellation(self, id: RequestId) -> None:
        if self.version != MODERN:  # In the modern protocol, closing the response cancels the request.
            super().send_cancellation(id)

    def open_session_stream(self) -> None:
        self.spawn(self._keep_session_stream())

    async def close(self) -> None:
        try:
            if self._has_session_ended:
                # Each call in flight needs its own response to learn whether it was refused.
                replies = [pending.reply for pending in self._pending.values() if pending.ctx]
                if replies:
                    await asyncio.wait(replies, timeout=DRAIN_SECONDS)
            elif self._session_id and not self.lost:
                with suppress(ToolError, TimeoutError):
                    async with (
                        asyncio.timeout(LINGER_SECONDS),
                        self._open("DELETE", self._url, self._session_headers()),
                    ):
                        pass
        finally:
            await super().close()

    def _session_headers(self) -> dict[str, str]:
        headers = {"mcp-protocol-version": self.version, "mcp-session-id": self._session_id}
        return {name: value for name, value in headers.items() if value}

    async def _post(self, message: Json, headers: Headers, id: RequestId | None) -> None:
        method = message.get("method", "")
        all_headers = POST_HEADERS | self._session_headers()
        if self.version == MODERN and method:
            all_headers |= {"mcp-method": method, **headers}
            if method in NAMED_BY:
                all_headers["mcp-name"] = encode_value(message["params"][NAMED_BY[method]])
        position = _StreamPosition()
        try:
            async with self._open("POST", self._url, all_headers, encode(message)) as response:
                if method == "initialize" and response.is_success:
                    self._session_id = response.headers.get("mcp-session-id", "")
                if is_event_stream(response):
                    await self._read_events(response, position, id)
                else:
                    await self._handle_plain_response(response, await read_body(response), id)
        except Disconnected:
            if not position.last_event_id:
                raise
        await self._resume_until_answered(position, id)

    async def _resume_until_answered(self, position: _StreamPosition, id: RequestId | None) -> None:
        """Open a broken stream again while its request is waiting. Only legacy streams can be resumed."""
        while self.is_waiting(id):
            if self.version == MODERN or not position.last_event_id:
                raise Disconnected("closed the stream before it answered.")
            await asyncio.sleep(position.retry_seconds)
            try:
                await self._resume(position, id)
            except ToolError as error:
                raise Disconnected(str(error)) from None

    async def _handle_plain_response(
        self, response: httpx2.Response, body: bytes, id: RequestId | None
    ) -> None:
        status = response.status_code
        may_have_ended = bool(self._session_id) and status in (400, 404)
        if may_have_ended and await self._proves_session_ended(status, body, id):
            raise Undelivered("has ended the session.")
        if id is None and response.is_success:
            return
        with suppress(ProtocolError):
            if status not in (401, 403):
                self.receive(decode(body), id)
        if id is None or self.is_waiting(id):
            raise self._http_error(response, body)

    async def _proves_session_ended(self, status: int, body: bytes, id: RequestId | None) -> bool:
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
                self._open("POST", self._url, POST_HEADERS | self._session_headers(), ping) as probe,
            ):
                if probe.status_code != status:
                    return False
                probe_body = await read_body(probe)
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
        self.refuse_new_requests(Disconnected("has ended the session."))

    async def _read_events(
        self, response: httpx2.Response, position: _StreamPosition, id: RequestId | None
    ) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                async for event in httpx2.EventSource(response, MAX_MESSAGE_BYTES):
                    position.last_event_id = event.id or position.last_event_id
                    if event.retry is not None:
                        position.retry_seconds = max(event.retry / 1000, 0.05)
                    self._receive_event(event, id)
                    if id is not None and not self.is_waiting(id) and deadline.when() is None:
                        # Read on to the end, so that the connection can be used again.
                        deadline.reschedule(self._loop.time() + LINGER_SECONDS)

    async def _resume(self, position: _StreamPosition, id: RequestId | None) -> None:
        headers = self._session_headers() | {"accept": EVENT_STREAM}
        if position.last_event_id:
            headers["last-event-id"] = position.last_event_id
        async with self._open("GET", self._url, headers) as response:
            if not is_event_stream(response):
                raise self._http_error(response, await read_body(response))
            await self._read_events(response, position, id)

    async def _keep_session_stream(self) -> None:
        position = _StreamPosition()
        failures = 0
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


def _message_in(body: bytes) -> Message | None:
    try:
        return decode(body)
    except ProtocolError:
        return None
