"""What lasts between one client's requests, and the way back to that client."""

import asyncio
from collections.abc import Mapping
from typing import Protocol

from ferrule.core.data import Json
from ferrule.mcp.protocol.messages import Message, RequestId, Send
from ferrule.mcp.server.subscriptions import Subscription


class ResponseStream(Protocol):
    """A ResponseStream carries what belongs to one request back to its client. Transports provide it."""

    @property
    def headers(self) -> Mapping[bytes, bytes]:
        """The request's HTTP headers, by their names in lower case."""

    def send(self, message: Json) -> None:
        """Send a notification or a request of the server's."""

    def finish(self, response: Json | None) -> None:
        """Send the response, which is the last message. None means that the request was cancelled."""


class Cancellable(Protocol):
    def cancel(self) -> None: ...


class Connection:
    """A Connection is one client: a stdio process, a legacy HTTP session, or one modern HTTP request."""

    version: str | None = None
    """The protocol version, if the client has used the legacy handshake."""
    log_level: str | None = "info"
    subscription: Subscription | None = None
    client_name = ""
    """What the client called itself in the legacy handshake."""
    call_count = 0
    """How many tools, resources and prompts the client has asked for."""
    inheriting: asyncio.Task[None] | None = None
    """Adds the marks that an earlier conversation has left. Requests wait for it."""

    def __init__(self, send: Send) -> None:
        self.send = send
        """Sends a notification that belongs to no request."""
        self.capabilities: Json = {}
        self.running: dict[RequestId, Cancellable] = {}
        """The client's requests that have no response yet."""
        self.asked: dict[RequestId, asyncio.Future[Message]] = {}
        """The server's requests that have no response yet."""

    def close(self) -> None:
        for request in list(self.running.values()):
            request.cancel()
        if self.subscription:
            self.subscription.close()
