"""Telling a client that a list or a resource has changed."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial

from ferrule.core.data import Json
from ferrule.mcp.protocol.messages import INVALID_PARAMS, SUBSCRIPTION_KEY, ProtocolError
from ferrule.mcp.server.request import Request
from ferrule.runtime.session import Session

KINDS = ("tools", "resources", "prompts")
MAX_URIS = 10_000


class Subscription:
    def __init__(self, session: Session, notify: Callable[[str, Json], None], kinds: Iterable[str]) -> None:
        self.uris: set[str] = set()
        self._session, self._runtime = session, session.runtime
        self._notify, self._kinds = notify, set(kinds)
        self._stops: dict[str, Callable[[], None]] = {}
        self._runtime.catalog.listeners.append(self._changed)

    async def watch(self, uris: list[str]) -> None:
        if len(self.uris) + len(uris) > MAX_URIS or not all(isinstance(uri, str) for uri in uris):
            raise ProtocolError(INVALID_PARAMS, f"A subscription takes up to {MAX_URIS} URIs, as strings.")
        self.uris.update(uris)
        for uri in uris:
            stop = await self._session.follow(uri, partial(self._changed, "resources", uri))
            if stop and uri in self.uris and uri not in self._stops:
                self._stops[uri] = stop
            elif stop:
                stop()  # It was followed already, or dropped meanwhile.

    def unwatch(self, uri: str) -> None:
        self.uris.discard(uri)
        if uri in self._stops:
            self._stops.pop(uri)()

    def close(self) -> None:
        for uri in [*self.uris]:
            self.unwatch(uri)
        if self._changed in self._runtime.catalog.listeners:
            self._runtime.catalog.listeners.remove(self._changed)

    def _changed(self, kind: str, uri: str | None) -> None:
        if uri is None and kind in self._kinds:
            self._runtime.starter.soon(self._notify, f"notifications/{kind}/list_changed", {})
        elif uri in self.uris:
            self._runtime.starter.soon(self._notify, "notifications/resources/updated", {"uri": uri})


async def listen(request: Request) -> Json:
    """The modern era's stream. It lasts until the client cancels it or the server stops."""
    wanted = request.param("notifications", dict, {})
    kinds = [kind for kind in KINDS if wanted.get(f"{kind}ListChanged") is True]
    uris = wanted.get("resourceSubscriptions") or []
    meta = {"_meta": {SUBSCRIPTION_KEY: request.id}}
    subscription = Subscription(
        request.session, lambda method, params: request.notify(method, params | meta), kinds
    )
    try:
        await subscription.watch(uris if isinstance(uris, list) else [uris])
        agreed: Json = {f"{kind}ListChanged": True for kind in kinds}
        agreed |= {"resourceSubscriptions": sorted(subscription.uris)} if uris else {}
        request.notify("notifications/subscriptions/acknowledged", {"notifications": agreed, **meta})
        await asyncio.shield(request.server.stopping)
    finally:
        subscription.close()
    return dict(meta)


async def subscribe(request: Request) -> Json:
    if request.peer.subscription:
        await request.peer.subscription.watch([request.param("uri", str)])
    return {}


async def unsubscribe(request: Request) -> Json:
    if request.peer.subscription:
        request.peer.subscription.unwatch(request.param("uri", str))
    return {}
