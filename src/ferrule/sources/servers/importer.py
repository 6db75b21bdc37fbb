"""This module builds a server's items, and reuses those whose definitions have not changed.

Each caller's instance may add to a server's lists, so building all the items for each would be quadratic.
"""

from collections.abc import Callable
from typing import TypeVar, cast

from ferrule.core.data import Json
from ferrule.core.skill import Item
from ferrule.sources.servers.objects import import_items
from ferrule.sources.servers.offers import Offer

ItemT = TypeVar("ItemT", bound=Item)
_Key = tuple[str, str, int]
"""A _Key holds the kind of list, the item's name and the identity of its definition."""


class Importer:
    """An Importer builds one version of a server's items.

    Args:
        settings: Whatever else the items depend on. If this has changed, no item is reused.
        previous: The importer that built the last version.
        problems: The list to which the reason is added when a definition is left out.
    """

    def __init__(
        self, prefix: str, settings: object, previous: "Importer | None", problems: list[str]
    ) -> None:
        self._prefix = prefix
        self._settings = settings
        self._problems = problems
        self._built: dict[_Key, tuple[Offer, Item]] = {}
        self._reusable: dict[_Key, tuple[Offer, Item]] = {}
        if previous and previous._settings == settings:
            self._reusable = previous._built

    def items(self, kind: str, offers: list[Offer], build: Callable[[Offer, str], ItemT]) -> list[ItemT]:
        """Return an item for each offer that is valid. `build` gets an offer and the item's name."""
        offer_by_id = {id(offer.definition): offer for offer in offers}

        def item_for(definition: Json, name: str) -> ItemT:
            offer = offer_by_id[id(definition)]
            key = (kind, name, id(definition))
            old_offer, old_item = self._reusable.get(key, (None, None))
            item = cast(ItemT, old_item) if old_offer == offer else build(offer, name)
            self._built[key] = (offer, item)
            return item

        definitions = [offer.definition for offer in offers]
        return list(import_items(definitions, kind, self._prefix, item_for, self._problems))

    def definitions_by_name(self, kind: str) -> dict[str, list[Json]]:
        """Return the definitions of one kind that became items, keyed by the server's own names."""
        definitions: dict[str, list[Json]] = {}
        for (item_kind, _, _), (offer, _) in self._built.items():
            if item_kind == kind:
                definitions.setdefault(offer.definition["name"], []).append(offer.definition)
        return definitions
