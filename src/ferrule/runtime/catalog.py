"""Everything that a runtime offers, by name."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar

from msgspec import Struct

from ferrule.core.errors import DefinitionError, NotFound
from ferrule.core.names import suggest
from ferrule.core.resource import Prompt, Resource
from ferrule.core.skill import Item, Skill, key_of
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller
from ferrule.policy.policy import Policy
from ferrule.runtime.addresses import Addresses, prefix_of
from ferrule.runtime.bounds import paging_skill

ItemT = TypeVar("ItemT", bound=Item)


class Entry(Struct, Generic[ItemT], frozen=True):
    skill: Skill
    item: ItemT


class Catalog:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.tools: dict[str, Entry[Tool]] = {}
        self.resources: dict[str, Entry[Resource]] = {}
        self.prompts: dict[str, Entry[Prompt]] = {}
        self.new_names: dict[str, str] = {}
        """What a config calls each tool that it has renamed."""
        self.listeners: list[Callable[[str, str | None], None]] = []
        """Told the kind of list that changed, or `resources` and the URI of one whose contents did."""

    @cached_property
    def paging(self) -> Skill:
        """The tool and the resource that page long results. They can always be used, and are not listed."""
        return paging_skill()

    @cached_property
    def addresses(self) -> Addresses:
        pages = [Entry(self.paging, each) for each in self.paging.resources.values()]
        return Addresses([*pages, *self.resources.values()])

    def skill_changed(self, skill: Skill, removed: list[Item], added: list[Item]) -> None:
        keys = [_key(skill, item) for item in added]
        for kind, key in keys:
            entry = getattr(self, kind).get(key)
            owner = entry.skill.name if entry and entry.skill is not skill else None
            if owner or (kind, key) == ("tools", "read_result"):
                problem = f"both {owner or 'Ferrule itself'!r} and {skill.name!r} have {kind} of that name"
                raise DefinitionError(f"Clash over {key!r}", [problem])
        for item in removed:
            kind, key = _key(skill, item)
            del getattr(self, kind)[key]
        for (kind, key), item in zip(keys, added, strict=True):
            getattr(self, kind)[key] = Entry(skill, item)
            if isinstance(item, Tool) and item.former_name:
                self.new_names[item.former_name] = item.name
        vars(self).pop("addresses", None)
        for kind in {key_of(item)[0] for item in removed + added} if self.listeners else ():
            self._tell(kind, None)

    def resource_updated(self, uri: str) -> None:
        self._tell("resources", uri)

    def _tell(self, kind: str, uri: str | None) -> None:
        for listener in [*self.listeners]:
            listener(kind, uri)

    def offers(self, tool: Tool, caller: Caller) -> bool:
        return tool.is_enabled and not (self.policy.rules and self.policy.hides(tool, caller))

    def offered(self, kind: str, caller: Caller) -> list[Any]:
        """The `resources` or `prompts` that a caller is shown."""
        entries = [entry for entry in getattr(self, kind).values() if self.offers(entry.item.tool, caller)]
        return [self.addresses.listed(entry) if kind == "resources" else entry.item for entry in entries]

    def listed(self, caller: Caller) -> list[Tool]:
        """The tools that a model is shown."""
        return [entry.item for entry in self.tools.values() if self.offers(entry.item, caller)]

    def route(self, name: str, arguments: Any, caller: Caller) -> tuple[Skill, Tool, Any]:
        """The tool that a model's call is really for, and its arguments."""
        entry = self.tools.get(name)
        if entry is None:
            if name in self.paging.tools:
                return self.paging, self.paging.tools[name], arguments
            known = (tool.name for tool in self.listed(caller))
            raise NotFound(f"Unknown tool {name[:100]!r}.{suggest(name, known)}")
        if not entry.item.is_enabled:
            raise NotFound(f"The tool {name!r} is disabled. {entry.item.why_disabled}".strip())
        return entry.skill, entry.item, arguments

    def prompt(self, name: str, caller: Caller) -> Entry[Prompt]:
        entry = self.prompts.get(name)
        if entry is None or not entry.item.tool.is_enabled:
            known = (each.name for each in self.offered("prompts", caller))
            raise NotFound(f"Unknown prompt {name[:100]!r}.{suggest(name, known)}")
        return entry


def _key(skill: Skill, item: Item) -> tuple[str, str]:
    kind, key = key_of(item)
    return kind, prefix_of(skill, item) + key if isinstance(item, Resource) else key
