"""Everything that a runtime offers, by name."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Generic, TypeVar

from msgspec import Struct

from ferrule.core.data import Json
from ferrule.core.errors import DefinitionError, NotFound
from ferrule.core.names import suggest
from ferrule.core.resource import Prompt, Resource
from ferrule.core.skill import Item, Skill, key_of
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller
from ferrule.runtime.bounds import paging_skill
from ferrule.runtime.policy import Policy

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
        self.listeners: list[Callable[[str, str | None], None]] = []
        """Told the kind of list that changed, or `resources` and the URI of one whose contents did."""

    @cached_property
    def paging(self) -> Skill:
        """The tool and the resource that page long results. They can always be used, and are not listed."""
        return paging_skill()

    def skill_changed(self, skill: Skill, removed: list[Item], added: list[Item]) -> None:
        for kind, key in map(key_of, added):
            entry = getattr(self, kind).get(key)
            owner = entry.skill.name if entry and entry.skill is not skill else None
            if owner or (kind, key) == ("tools", "read_result"):
                problem = f"both {owner or 'Ferrule itself'!r} and {skill.name!r} have {kind} of that name"
                raise DefinitionError(f"Clash over {key!r}", [problem])
        for kind, key in map(key_of, removed):
            del getattr(self, kind)[key]
        for item in added:
            kind, key = key_of(item)
            getattr(self, kind)[key] = Entry(skill, item)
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
        return [entry.item for entry in getattr(self, kind).values() if self.offers(entry.item.tool, caller)]

    def listed(self, caller: Caller) -> list[Tool]:
        """The tools that a model is shown."""
        return [entry.item for entry in self.tools.values() if self.offers(entry.item, caller)]

    def route(self, name: str, arguments: Any, caller: Caller) -> tuple[Skill, Tool, Any]:
        """The tool that a model's call is really for, and its arguments."""
        entry = self.tools.get(name)
        if entry is None:
            if name in self.paging.tools:
                return self.paging, self.paging.tools[name], arguments
            raise NotFound(
                f"Unknown tool {name[:100]!r}.{suggest(name, (t.name for t in self.listed(caller)))}"
            )
        if not entry.item.is_enabled:
            raise NotFound(f"The tool {name!r} is disabled. {entry.item.why_disabled}".strip())
        return entry.skill, entry.item, arguments

    def prompt(self, name: str, caller: Caller) -> Entry[Prompt]:
        entry = self.prompts.get(name)
        if entry is None or not entry.item.tool.is_enabled:
            known = (each.name for each in self.offered("prompts", caller))
            raise NotFound(f"Unknown prompt {name[:100]!r}.{suggest(name, known)}")
        return entry

    def resource(self, uri: str) -> tuple[Entry[Resource], Json]:
        """The resource at a URI, and the arguments that read it. An exact URI wins over a template."""
        if uri not in self.resources and uri.removesuffix("/") in self.resources:
            uri = uri.removesuffix("/")  # Some clients write https://host as https://host/.
        exact = [self.resources[uri]] if uri in self.resources else []
        pages = [Entry(self.paging, each) for each in self.paging.resources.values()]
        for entry in exact or (*pages, *self.resources.values()):
            if (arguments := entry.item.match(uri)) is not None and entry.item.tool.is_enabled:
                return entry, arguments
        raise NotFound(f"Resource not found: {uri[:200]}")
