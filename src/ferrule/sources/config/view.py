"""A skill as seen through a config."""

from copy import copy
from typing import Any
from weakref import WeakSet

from ferrule.core.skill import Item, Skill, key_of
from ferrule.core.tool import Tool


class View(Skill):
    """Another skill with each item adapted, also those that it gains later. That skill is not changed."""

    def __init__(self, inner: Skill, name: str) -> None:
        self.inner, self.name = inner, name
        self.tools, self.resources, self.prompts, self.watchers = {}, {}, {}, WeakSet()
        self._shown: dict[tuple[str, str], Item] = {}
        self.refresh()
        inner.watchers.add(self)

    def __getattr__(self, name: str) -> Any:
        """Everything but the name and the items is the other skill's, as it is now."""
        return getattr(self.inner, name)

    def adapt(self, item: Item) -> Item | None:
        """What to show in place of an item, if anything."""
        return item

    def refresh(self) -> None:
        self.skill_changed(self.inner, self.inner.items, self.inner.items)

    def skill_changed(self, skill: Skill, removed: list[Item], added: list[Item]) -> None:
        gone = [key for key in map(key_of, removed) if key in self._shown]
        new = {key_of(item): adapted for item in added if (adapted := self.adapt(item))}
        self._change([self._shown[key] for key in gone], [*new.values()])
        for key in gone:
            del self._shown[key]
        self._shown |= new

    def resource_updated(self, uri: str) -> None:
        self.updated(uri)


def changed(item: Item, **options: Any) -> Item:
    """A copy of a tool with other options, or of a resource or prompt with such a copy behind it."""
    if isinstance(item, Tool):
        return item.replace(**options)
    item = copy(item)
    item.tool = item.tool.replace(**options)
    return item
