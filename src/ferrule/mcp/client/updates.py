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


class Updates:
    """Updates tracks the subscribers to a server's URIs, and subscribes again on each new connection."""

    def __init__(self) -> None:
        self._followers: dict[str, list[Callable[[], None]]] = {}
        self._stale: set[asyncio.Event] = set()
        """Each connection has one event here, which is set when its subscriptions are out of date."""

    def follow(self, uri: str, changed: Callable[[], None]) -> Callable[[], None]:
        """Call `changed` at each update of a URI. Return a function that unsubscribes."""
        if uri not in self._followers:
            self._resubscribe()
        self._followers.setdefault(uri, []).append(changed)
        return partial(self._leave, uri, changed)

    def attach(self, connection: Connection) -> None:
        if connection.capabilities.get("resources", {}).get("subscribe"):
            stale = asyncio.Event()
            self._stale.add(stale)
            connection.updated = self._tell
            keep = self._keep_stream if connection.version == MODERN else self._keep_subscriptions
            connection.spawn(keep(connection, stale)).add_done_callback(lambda _: self._stale.discard(stale))

    def _resubscribe(self) -> None:
        for stale in self._stale:
            stale.set()

    def _leave(self, uri: str, changed: Callable[[], None]) -> None:
        self._followers[uri].remove(changed)
        if not self._followers[uri]:
            del self._followers[uri]
            self._resubscribe()

    def _tell(self, uri: str) -> None:
        for changed in [*self._followers.get(uri, ())]:
            changed()

    async def _keep_stream(self, connection: Connection, stale: asyncio.Event) -> None:
        """Keep a `subscriptions/listen` stream open for the subscribed URIs.

        A stream's URIs are fixed, so a change opens a new stream. The two overlap, so no update is missed.
        """
        while True:
            stale.clear()
            uris = [*self._followers]
            stream = connection.spawn(listen(connection, {"resourceSubscriptions": uris})) if uris else None
            await stale.wait()
            if stream:
                asyncio.get_running_loop().call_later(OVERLAP_SECONDS, stream.cancel)

    async def _keep_subscriptions(self, connection: Connection, stale: asyncio.Event) -> None:
        subscribed: set[str] = set()
        while True:
            stale.clear()
            before, subscribed = subscribed, set(self._followers)
            for uri in before ^ subscribed:
                method = "resources/subscribe" if uri in subscribed else "resources/unsubscribe"
                with suppress(ToolError, ProtocolError):
                    await connection.request(method, {"uri": uri})
            await stale.wait()
