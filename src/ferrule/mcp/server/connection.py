"""Define what the server keeps for one client, and the stream on which it responds."""

import asyncio
from collections.abc import Mapping
from typing import Protocol

from ferrule.core.data import Json
from ferrule.core.verdict import Caller
from ferrule.mcp.protocol.messages import Message, RequestId, Send
from ferrule.mcp.server.subscriptions import Subscription


class ResponseStream(Protocol):
    """A ResponseStream carries what belongs to one request back to its client. Transports provide it."""

    @property
    def headers(self) -> Mapping[bytes, bytes]:
        """Return the request's HTTP headers, by their names in lower case."""

    def send(self, message: Json) -> None:
        """Send a notification or a request of the server's."""

    def finish(self, response: Json | list[Json] | None) -> None:
        """Send the response, or those of a batch, last. None means that the request was cancelled."""


class Cancellable(Protocol):
    def cancel(self) -> None: ...


class Connection:
    """A Connection is one client: a stdio process, a legacy HTTP session, or one modern HTTP request."""

    version: str | None = None
    """This is the protocol version that `initialize` agreed on. A modern client has none."""
    log_level: str | None = "info"
    subscription: Subscription | None = None
    listen_count = 0
    """This many of the running requests are `subscriptions/listen`, which stays open indefinitely."""
    client_name = ""
    """This is the name that the client gave in `initialize`."""

    def __init__(self, send: Send) -> None:
        self.send = send
        """This function sends a notification that belongs to no request."""
        self.capabilities: Json = {}
        self.running: dict[RequestId, Cancellable] = {}
        """These are the client's requests that have no response yet."""
        self.asked: dict[RequestId, asyncio.Future[tuple[Message, Caller]]] = {}
        """These are the server's requests to the client. Each gets the response, and who sent it."""
        self.call_count = 0
        """This counts the client's tool calls, resource reads and prompt requests. See handover.py."""
        self.inheriting_taint: asyncio.Task[None] | None = None
        """This task adds the taint that an earlier conversation handed over. Requests wait for it."""

    @property
    def is_working(self) -> bool:
        """Return whether a request is running whose response may come soon."""
        return len(self.running) > self.listen_count

    def close(self) -> None:
        for request in list(self.running.values()):
            request.cancel()
        if self.subscription:
            self.subscription.close()
