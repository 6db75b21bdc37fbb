"""This module holds what the two HTTP transports share: sending requests and reporting their failures."""

from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import httpx2

from ferrule.core.data import Json
from ferrule.core.errors import ToolError
from ferrule.core.masking import log, mask
from ferrule.mcp.client.client import CLIENT_INFO, Client
from ferrule.mcp.client.connection import Connection, Delivery, Headers
from ferrule.mcp.client.errors import (
    Disconnected,
    Rejected,
    Unauthorized,
    Unreachable,
    unreadable,
)
from ferrule.mcp.client.network import http_client
from ferrule.mcp.client.oauth import Login
from ferrule.mcp.protocol.messages import (
    MAX_MESSAGE_BYTES,
    ProtocolError,
    RequestId,
    decode,
    too_large,
)
from ferrule.system.downloads import read_at_most

CONNECT_SECONDS = 10
EVENT_STREAM = "text/event-stream"
POST_HEADERS = {"content-type": "application/json", "accept": f"application/json, {EVENT_STREAM}"}


class HttpConnection(Connection):
    """An HttpConnection is the base of both HTTP transports. It sends each message in its own task."""

    def __init__(self, url: str, headers: Headers, login: Login, client: Client) -> None:
        super().__init__(client)
        self._url = httpx2.URL(url)
        self._login = login
        self._origin = origin_of(self._url)  # Errors show only the origin, because some URL paths are secret.
        self._http = http_client()
        self._http.timeout = httpx2.Timeout(None, connect=CONNECT_SECONDS)
        self._http.follow_redirects = True
        self._http.event_hooks = {"request": [self._remember_token], "response": [self._check_redirect]}
        self._http.headers["user-agent"] = "{name}/{version}".format(**CLIENT_INFO)
        self._http.headers.update(headers)

    def send(self, message: Json, headers: Headers | None = None) -> Delivery:
        if self.lost:
            return None
        return self.spawn(self._post_or_fail(message, headers or {}))

    async def close(self) -> None:
        await super().close()
        await self._http.aclose()

    async def _post_or_fail(self, message: Json, headers: Headers) -> None:
        id = message.get("id") if "method" in message else None
        try:
            await self._post(message, headers, id)
        except Exception as error:
            if id is None:
                log.debug("A message to %s was not delivered: %s", self._origin, error)
            self.finish_request(id, error)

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

    async def _remember_token(self, request: httpx2.Request) -> None:
        self.client.credentials.add(request.headers.get("authorization", ""))

    def _receive_event(self, event: httpx2.ServerSentEvent, stream: RequestId | None = None) -> None:
        """Handle the MCP message in an event. Any other event, such as a keep-alive, is only counted."""
        if event.event == "message" and '"jsonrpc"' in event.data:
            self.receive(decode(event.data.encode()), stream)
        else:
            self.count_unsolicited()

    async def _check_redirect(self, response: httpx2.Response) -> None:
        """Refuse any redirect other than a 307 or 308 within the server's origin.

        The headers hold credentials, which must stay on this origin. Other statuses would drop the body.
        """
        if response.has_redirect_location and origin_of(response.url) == self._origin:
            target = response.url.join(response.headers["location"])
            if response.status_code not in (307, 308) or origin_of(target) != self._origin:
                raise Unreachable(f"redirects to {target}. If you trust that URL, use it instead.")

    def _http_error(self, response: httpx2.Response, body: bytes) -> ToolError:
        """Return the error for an HTTP response that holds no MCP message."""
        body_text = self.client.credentials.mask(body[:10_000].decode(errors="replace"))
        excerpt = " ".join(mask(body_text).split())[:200]
        message = f"answered HTTP {response.status_code} at {self._origin}"
        if response.is_success:
            content_type = response.headers.get("content-type", "no content type")
            return Rejected(f"{message} with {content_type}, which is not MCP.")
        message += f": {excerpt}" if excerpt else "."
        if response.status_code == 401:
            advice = "Give it a valid token, as with --header 'Authorization: Bearer ...'."
            return Unauthorized(f"{message} {advice}")
        if response.status_code == 403:
            return Unauthorized(message)
        return Rejected(message)


def is_event_stream(response: httpx2.Response) -> bool:
    media_type = response.headers.get("content-type", "").lower()
    return response.status_code == 200 and media_type.startswith(EVENT_STREAM)


async def read_body(response: httpx2.Response) -> bytes:
    return await read_at_most(MAX_MESSAGE_BYTES, response.aiter_bytes(), too_large())


def origin_of(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _cause(error: Exception) -> str:
    return str(error).removesuffix(".") or type(error).__name__
