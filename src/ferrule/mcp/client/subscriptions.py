"""This module subscribes to a server's notifications that the contents of a resource have changed."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ferrule.core.errors import ToolError
from ferrule.mcp.client.connection import Connection
from ferrule.mcp.client.handshake import listen
from ferrule.mcp.protocol.messages import MODERN, ProtocolError

OVERLAP_SECONDS = 1


class ResourceSubscriptions:
    """ResourceSubscriptions tracks the subscribers to a server's URIs, across its connections."""

    def __init__(self) -> None:
        self._subscribers: dict[str, list[Callable[[], None]]] = {}
        self._stale_events: set[asyncio.Event] = set()
        """Each connection has one event here, which is set when its subscriptions are out of date."""

    def subscribe(self, uri: str, on_update: Callable[[], None]) -> Callable[[], None]:
        """Call `on_update` at each update of a URI. Return a function that unsubscribes."""
        if uri not in self._subscribers:
            self._update_connections()
        self._subscribers.setdefault(uri, []).append(on_update)
        return partial(self._unsubscribe, uri, on_update)

    def attach(self, connection: Connection) -> None:
        """Keep a new connection subscribed to the URIs that have subscribers, until it closes."""
        if not connection.capabilities.get("resources", {}).get("subscribe"):
            return
        stale = asyncio.Event()
        self._stale_events.add(stale)
        connection.on_resource_updated = self._notify
        if connection.version == MODERN:
            task = connection.spawn(self._keep_stream(connection, stale))
        else:
            task = connection.spawn(self._keep_subscriptions(connection, stale))
        task.add_done_callback(lambda _: self._stale_events.discard(stale))

    def _update_connections(self) -> None:
        for stale in self._stale_events:
            stale.set()

    def _unsubscribe(self, uri: str, on_update: Callable[[], None]) -> None:
        self._subscribers[uri].remove(on_update)
        if not self._subscribers[uri]:
            del self._subscribers[uri]
            self._update_connections()

    def _notify(self, uri: str) -> None:
        for on_update in list(self._subscribers.get(uri, ())):
            on_update()

    async def _keep_stream(self, connection: Connection, stale: asyncio.Event) -> None:
        """Keep a `subscriptions/listen` stream open for the subscribed URIs.

        A stream's URIs are fixed, so a change opens a new stream. The two overlap, so no update is missed.
        """
        while True:
            stale.clear()
            uris = list(self._subscribers)
            stream = None
            if uris:
                stream = connection.spawn(listen(connection, {"resourceSubscriptions": uris}))
            await stale.wait()
            if stream:
                asyncio.get_running_loop().call_later(OVERLAP_SECONDS, stream.cancel)

    async def _keep_subscriptions(self, connection: Connection, stale: asyncio.Event) -> None:
        """Send a legacy server a request for each URI that gains its first subscriber or loses its last."""
        subscribed: set[str] = set()
        while True:
            stale.clear()
            before, subscribed = subscribed, set(self._subscribers)
            for uri in before ^ subscribed:
                method = "resources/subscribe" if uri in subscribed else "resources/unsubscribe"
                with suppress(ToolError, ProtocolError):
                    await connection.request(method, {"uri": uri})
            await stale.wait()
