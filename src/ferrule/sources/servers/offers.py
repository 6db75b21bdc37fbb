"""This module merges the lists of a server's instances, and records who may see each definition."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ferrule.core.data import as_table, to_text
from ferrule.sources.servers.listing import Listing

MAX_CALLERS = 1000
"""The lists of this many callers' own instances are kept, even after those instances have stopped."""


class Offer(Struct):
    """An Offer is a tool, resource or prompt as its server defined it."""

    definition: Any
    callers: set[str] | None = None
    """The callers whose own instances offer this definition. None means that everybody may see it."""


class Offers:
    """Offers merges the common listing with the extra definitions of each caller's own instance.

    A name has one definition. Unless that is a common one, it is shown only to the callers whose own
    instances gave exactly that definition, since it may reveal their data.
    """

    def __init__(self, publish: Callable[[], None]) -> None:
        self.common = Listing()
        self.needs_login = False
        self._publish = publish
        self._own: dict[str, Listing] = {}

    def knows(self, caller_id: str) -> bool:
        return caller_id in self._own

    def set_common(self, listings: list[Listing]) -> None:
        """Merge listings into the common one. The first is the main instance's, and the others add to it."""
        common = listings[0]
        for listing in listings[1:]:
            lists = dict(common.lists)
            for kind, definitions in _additions(common, listing).lists.items():
                lists[kind] = lists.get(kind, []) + definitions
            common = replace(common, lists=lists)
        if common != self.common:
            self.common = common
            try:
                self._publish()
            except Exception:
                self.common = Listing()
                raise

    def set_own(self, caller_id: str, listing: Listing) -> None:
        own = _additions(self.common, listing)
        previous = self._own.pop(caller_id, Listing())
        self._own[caller_id] = own
        has_changed = own.lists != previous.lists
        if len(self._own) > MAX_CALLERS:
            oldest = self._own.pop(next(iter(self._own)))
            has_changed = has_changed or bool(oldest.lists)
        if has_changed:
            self._publish()

    def require_login(self) -> None:
        if not self.needs_login:
            self.needs_login = True
            self._publish()

    def features(self) -> Listing:
        """Return a listing that shows the server's features. It is a caller's if the common one is empty."""
        return self.common if self.common.lists else next(iter(self._own.values()), self.common)

    def of_kind(self, kind: str) -> list[Offer]:
        """Return the common definitions of one list, followed by those that only some callers have."""
        common = self.common.lists.get(kind, [])
        common_keys = _keys(common)
        own_offers: dict[str, Offer] = {}
        for caller_id, listing in self._own.items():
            for definition in listing.lists.get(kind, []):
                if _key(definition) not in common_keys:
                    offer = own_offers.setdefault(_key(definition), Offer(definition, set()))
                    if offer.callers is not None and offer.definition == definition:
                        offer.callers.add(caller_id)
        return [Offer(definition) for definition in common] + list(own_offers.values())


def _additions(common: Listing, listing: Listing) -> Listing:
    """Return a listing without the names that the common one has."""
    lists = {}
    for kind, definitions in listing.lists.items():
        common_keys = _keys(common.lists.get(kind, []))
        others = [definition for definition in definitions if _key(definition) not in common_keys]
        if others:
            lists[kind] = others
    return replace(listing, lists=lists)


def _keys(definitions: Iterable[Any]) -> set[str]:
    return set(map(_key, definitions))


def _key(definition: Any) -> str:
    fields = as_table(definition)
    return to_text(fields.get("uri") or fields.get("uriTemplate") or fields.get("name"))
