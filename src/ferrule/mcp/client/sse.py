"""This module implements the HTTP+SSE transport, which Streamable HTTP replaced in 2025."""

import httpx2

from ferrule.core.data import Json
from ferrule.core.errors import ToolError
from ferrule.mcp.client.connection import Headers
from ferrule.mcp.client.errors import (
    Disconnected,
    Unreachable,
)
from ferrule.mcp.client.http import (
    EVENT_STREAM,
    POST_HEADERS,
    HttpConnection,
    is_event_stream,
    origin_of,
    read_body,
)
from ferrule.mcp.protocol.messages import (
    MAX_MESSAGE_BYTES,
    RequestId,
    encode,
)


class SseConnection(HttpConnection):
    """An SseConnection reads all messages from one event stream, and posts to the URL that it names."""

    _endpoint: httpx2.URL | None = None

    async def start(self) -> None:
        """Open the stream, and wait until it names the URL for messages. Raises `ToolError`."""
        self.spawn(self._read_events())
        # This event is borrowed because it is also set when the connection is lost.
        await self.lists_changed.wait()
        if self.lost:
            raise self.lost

    async def _read_events(self) -> None:
        try:
            async with self._open("GET", self._url, {"accept": EVENT_STREAM}) as response:
                if not is_event_stream(response):
                    raise self._http_error(response, await read_body(response))
                async for event in httpx2.EventSource(response, MAX_MESSAGE_BYTES):
                    if event.event == "endpoint":
                        self._endpoint = self._url.join(event.data.strip())
                        if origin_of(self._endpoint) != self._origin:
                            raise Unreachable(f"wants its messages sent to another origin, {self._endpoint}.")
                        self.lists_changed.set()
                    else:
                        self._receive_event(event)
            raise Disconnected("closed its event stream.")
        except ToolError as error:
            self.lose(error)
        except httpx2.InvalidURL as error:
            self.lose(Unreachable(f"gave an invalid URL: {error}"))

    async def _post(self, message: Json, headers: Headers, id: RequestId | None) -> None:
        async with self._open("POST", self._endpoint or self._url, POST_HEADERS, encode(message)) as response:
            body = await read_body(response)
        if not response.is_success:
            raise self._http_error(response, body)
