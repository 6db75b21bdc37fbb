"""This module defines transforms, which change what is offered without changing the skills themselves."""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any, Protocol
from weakref import WeakSet

from ferrule.core.skill import Item, Skill, key_of
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller

Route = tuple[Skill, Tool, Any]
"""A Route is the tool that a call is for, with its skill and its arguments."""


class Toolset(Protocol):
    """A Toolset is the tools that a model is shown, and the way from a name to the tool that runs."""

    @property
    def tools(self) -> Sequence[Tool]:
        """Return all the tools, for any caller. The result is the same object until the tools change."""

    def offers(self, tool: Tool, caller: Caller) -> bool:
        """Return whether a caller is shown a tool."""

    def route(self, name: str, arguments: Any, caller: Caller) -> Route:
        """Find the tool that a call is for. Raises `ToolError`."""


class Transform:
    """A Transform changes a catalog. Override the methods that you need; transforms apply in order."""

    def apply(self, item: Item) -> Item | None:
        """Return what to offer in place of a tool, resource or prompt, or None to leave it out."""
        return item

    def problems(self, items: Sequence[Item]) -> list[str]:
        """Return what a person should be told about the items that this transform was given."""
        return []

    def wrap(self, toolset: Toolset) -> Toolset:
        """Return the toolset that a model gets in place of a runtime's whole toolset."""
        return toolset


class TransformedSkill(Skill):
    """A TransformedSkill is a live view of another skill, with transforms applied to each item."""

    def __init__(
        self,
        inner: Skill,
        transforms: Iterable[Transform],
        name: str | None = None,
        description: str | None = None,
    ) -> None:
        self.inner = inner
        self.transforms = tuple(transforms)
        self.name = name or inner.name
        if description is not None:
            self.description = description
        self.tools = {}
        self.resources = {}
        self.prompts = {}
        self.watchers = WeakSet()
        self._offered: dict[tuple[str, str], Item] = {}
        self.refresh()
        inner.watchers.add(self)

    def __getattr__(self, name: str) -> Any:
        """Get anything but the name and the items from the inner skill."""
        return getattr(self.inner, name)

    @property
    def problems(self) -> list[str]:  # type: ignore[override]
        items = self.inner.items
        found = self.inner.problems
        for transform in self.transforms:
            # A problem starts with its tool's name, and one about a tool that is left out is just noise.
            left_out = {item.name for item in items if transform.apply(item) is None}
            found = [problem for problem in found if problem.partition(" ")[0] not in left_out]
            found += transform.problems(items)
            items = [changed for item in items if (changed := transform.apply(item))]
        return found

    def refresh(self) -> None:
        """Apply the transforms again, because one of them has changed."""
        self.skill_changed(self.inner, self.inner.items, self.inner.items)

    def skill_changed(self, skill: Skill, removed: list[Item], added: list[Item]) -> None:
        removed_keys = [key for key in map(key_of, removed) if key in self._offered]
        new_items = {key_of(item): changed for item in added if (changed := self._apply(item))}
        self._change([self._offered[key] for key in removed_keys], list(new_items.values()))
        for key in removed_keys:
            del self._offered[key]
        self._offered |= new_items

    def resource_updated(self, uri: str) -> None:
        self.updated(uri)

    def _apply(self, item: Item) -> Item | None:
        for transform in self.transforms:
            changed = transform.apply(item)
            if changed is None:
                return None
            item = changed
        return item


def with_options(item: Item, **options: Any) -> Item:
    """Copy a tool with other options, or a resource or prompt with such a copy behind it."""
    if isinstance(item, Tool):
        return item.replace(**options)
    item = copy(item)
    item.tool = item.tool.replace(**options)
    return item
