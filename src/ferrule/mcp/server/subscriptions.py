"""Notify a client when a list or a resource changes."""

from collections.abc import Callable, Iterable
from functools import partial

from ferrule.core.data import Json
from ferrule.mcp.protocol.messages import INVALID_PARAMS, ProtocolError
from ferrule.runtime.session import Session

MAX_URIS = 10_000
MAX_URI_CHARACTERS = 1_000_000


class Subscription:
    """A Subscription sends notifications about some kinds of list and some resources, until it is closed."""

    def __init__(self, session: Session, notify: Callable[[str, Json], None], kinds: Iterable[str]) -> None:
        self.uris: set[str] = set()
        self._session = session
        # A change may be made in another thread, but notifications are sent on the loop.
        self._notify = partial(session.runtime.dispatcher.loop.call, notify)
        self._kinds = set(kinds)
        self._unfollow: dict[str, Callable[[], None]] = {}
        """Each of these functions tells an upstream server to stop reporting updates of a URI."""
        self._listeners = session.runtime.catalog.listeners
        self._listeners.append(self._on_change)

    async def watch(self, uris: list[str]) -> None:
        if len(self.uris) + len(uris) > MAX_URIS or not all(isinstance(uri, str) for uri in uris):
            raise ProtocolError(INVALID_PARAMS, f"A subscription takes up to {MAX_URIS} URIs, as strings.")
        if sum(map(len, self.uris.union(uris))) > MAX_URI_CHARACTERS:
            raise ProtocolError(INVALID_PARAMS, "The URIs of this subscription are too long.")
        self.uris.update(uris)
        for uri in uris:
            unfollow = await self._session.follow(uri, partial(self._on_change, "resources", uri))
            if unfollow and uri in self.uris and uri not in self._unfollow:
                self._unfollow[uri] = unfollow
            elif unfollow:
                unfollow()  # The URI was followed already, or the client unsubscribed during the wait.

    def unwatch(self, uri: str) -> None:
        self.uris.discard(uri)
        if uri in self._unfollow:
            self._unfollow.pop(uri)()

    def close(self) -> None:
        for uri in list(self.uris):
            self.unwatch(uri)
        if self._on_change in self._listeners:
            self._listeners.remove(self._on_change)

    def _on_change(self, kind: str, uri: str | None) -> None:
        if uri is None and kind in self._kinds:
            self._notify(f"notifications/{kind}/list_changed", {})
        elif uri in self.uris:
            self._notify("notifications/resources/updated", {"uri": uri})
