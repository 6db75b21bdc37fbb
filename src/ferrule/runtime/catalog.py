"""This module indexes, by name, everything that a runtime offers."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakSet

from ferrule.core.errors import DefinitionError, NotFound, UnknownTool
from ferrule.core.names import suggest
from ferrule.core.resource import Prompt, Resource
from ferrule.core.skill import Entry, Item, Skill, key_of
from ferrule.core.tool import Tool
from ferrule.core.transform import Route, Toolset, Transform, TransformedSkill
from ferrule.core.upstream import Upstream
from ferrule.core.verdict import Caller
from ferrule.policy.policy import Policy
from ferrule.policy.rules import Rule
from ferrule.runtime.addresses import Addresses, UnlistedResources, prefix_of
from ferrule.runtime.apps import is_visible_to
from ferrule.runtime.bounds import paging_skill

MAX_CACHED_RULES = 16_384

Listener = Callable[[str, str | None], None]
"""A Listener gets the kind of list that changed, or `resources` and the URI of one that was updated."""


class Catalog:
    """A Catalog indexes the tools, resources and prompts of some skills, and follows their changes."""

    def __init__(self, policy: Policy, transforms: Iterable[Transform] = ()) -> None:
        self.policy = policy
        self.skills: dict[str, Skill] = {}
        self.tools: dict[str, Entry[Tool]] = {}
        self.resources: dict[str, Entry[Resource]] = {}
        self.prompts: dict[str, Entry[Prompt]] = {}
        self.listeners: list[Listener] = []
        self._transforms = tuple(transforms)
        self._names_by_former_name: dict[str, str] = {}
        self._removed_skills: WeakSet[Skill] = WeakSet()
        self._cached_rules: dict[object, tuple[Rule, ...]] = {}
        self.toolset: Toolset = _AllTools(self)
        """The toolset holds the tools that a model is shown and can call, after the transforms."""
        for transform in self._transforms:
            self.toolset = transform.wrap(self.toolset)

    @cached_property
    def paging(self) -> Skill:
        """Return the skill that pages long results. It can always be used, and is never listed."""
        return paging_skill()

    @cached_property
    def addresses(self) -> Addresses:
        pages = [Entry(self.paging, resource) for resource in self.paging.resources.values()]
        return Addresses([*pages, *self.resources.values()])

    @cached_property
    def tool_list(self) -> Sequence[Tool]:
        return [entry.item for entry in list(self.tools.values())]  # A thread may be running this.

    @cached_property
    def upstreams(self) -> Sequence[Upstream]:
        return [skill.upstream for skill in self.skills.values() if skill.upstream]

    def check_new(self, skill: Skill) -> None:
        """Raise `DefinitionError` unless this is a skill with a name that is free."""
        if not isinstance(skill, Skill):
            problem = "a runtime takes skills: put a tool in one with @skill.tool, or use ferrule.load"
            raise DefinitionError(f"{skill!r}", [problem])
        if skill.name in self.skills:
            raise DefinitionError(f"Skill {skill.name!r}", ["another skill has that name"])

    def add(self, skill: Skill) -> None:
        self.check_new(skill)
        self._offer(TransformedSkill(skill, self._transforms) if self._transforms else skill)

    def remove(self, name: str) -> Skill:
        skill = self._stop_offering(name)
        self.withdraw(skill)
        return skill

    def has_view_of(self, skill: Skill) -> bool:
        """Return whether the catalog offers a skill, under its own name or through a transform."""
        return any(offered.base is skill.base for offered in self.skills.values())

    def withdraw(self, skill: Skill) -> None:
        """Refuse the calls that still wait for a skill which is no longer offered."""
        self._removed_skills.add(skill)

    def replace(self, skills: Iterable[Skill], policy: Policy) -> None:
        """Offer other skills under another policy, or raise and change nothing. Waiting calls still run."""
        listeners = self.listeners[:]
        self.listeners.clear()
        earlier = [self._stop_offering(name) for name in list(self.skills)]
        try:
            for skill in skills:
                self.add(skill)
        except Exception:
            for name in list(self.skills):
                self._stop_offering(name)
            for skill in earlier:
                self._offer(skill)
            raise
        finally:
            self.listeners += listeners
        self.policy = policy
        self._cached_rules.clear()
        for kind in ("tools", "resources", "prompts"):
            self._notify(kind, None)

    def _offer(self, skill: Skill) -> None:
        self.skill_changed(skill, [], skill.items)
        skill.watchers.add(self)
        self._removed_skills -= {skill, skill.base}
        self.skills[skill.name] = skill

    def _stop_offering(self, name: str) -> Skill:
        skill = self.skills.pop(name)
        skill.watchers.discard(self)
        self.skill_changed(skill, skill.items, [])
        return skill

    def skill_changed(self, skill: Skill, removed: list[Item], added: list[Item]) -> None:
        added_keys = [_key(skill, item) for item in added]
        for kind, key in added_keys:
            self._check_no_clash(skill, kind, key)
        for item in removed:
            kind, key = _key(skill, item)
            del getattr(self, kind)[key]
        for (kind, key), item in zip(added_keys, added, strict=True):
            getattr(self, kind)[key] = Entry(skill, item)
            if isinstance(item, Tool) and item.former_name:
                self._names_by_former_name[item.former_name] = item.name
        for cached_name in ("addresses", "tool_list", "upstreams"):
            vars(self).pop(cached_name, None)
        self._cached_rules.clear()
        if self.listeners:
            for kind in {key_of(item)[0] for item in removed + added}:
                self._notify(kind, None)

    def resource_updated(self, uri: str) -> None:
        self._notify("resources", uri)

    def rules(self, tool_name: str, caller: Caller) -> tuple[Rule, ...]:
        """Return the rules for a caller's calls of a tool, under its present or its former name."""
        if not self.policy.rules:
            return ()
        # Claims differ from token to token, but what a rule can see of a caller seldom does.
        key = (tool_name, caller.identities) if self.policy.names_callers else tool_name
        rules = self._cached_rules.get(key)
        if rules is None:
            if len(self._cached_rules) >= MAX_CACHED_RULES:
                self._cached_rules.clear()
            rules = self._cached_rules[key] = self._find_rules(tool_name, caller)
        return rules

    def is_available(self, skill: Skill, tool: Tool) -> bool:
        """Return whether a tool that was called a while ago can still run."""
        is_replaced = self.skills.get(skill.name, skill) is not skill
        if is_replaced and tool.name in skill.tools and tool.name not in self.tools:
            return False  # A reload has kept its server running, but has left the tool out.
        is_removed = skill in self._removed_skills or skill.base in self._removed_skills
        return tool.is_enabled and not is_removed

    def offers(self, tool: Tool, caller: Caller) -> bool:
        """Return whether a caller is shown a tool: it is enabled, and neither hidden nor denied outright."""
        if not (tool.exists_for(caller.id) and tool.is_shown_to(caller)):
            return False
        return tool.is_enabled and not (self.policy.rules and self.policy.hides(tool, caller))

    async def refresh_tools(self, caller: Caller) -> None:
        """Ask the sources that decide it for themselves which tools a caller is shown."""
        for skill in list(self.skills.values()):
            if skill.tool_lister:
                await skill.tool_lister.refresh_tools(caller)

    def list_tools(self, caller: Caller) -> list[Tool]:
        return [tool for tool in self.toolset.tools if self.toolset.offers(tool, caller)]

    def list_resources(self, caller: Caller) -> list[Resource]:
        entries = [entry for entry in self.resources.values() if self.offers(entry.item.tool, caller)]
        return [
            self.addresses.listed(entry) for entry in entries if not isinstance(entry.item, UnlistedResources)
        ]

    def list_prompts(self, caller: Caller) -> list[Prompt]:
        return [entry.item for entry in self.prompts.values() if self.offers(entry.item.tool, caller)]

    def prompt(self, name: str, caller: Caller) -> Entry[Prompt]:
        """Find a prompt. Raises `NotFound`."""
        entry = self.prompts.get(name)
        if entry is None or not (entry.item.tool.is_enabled and entry.item.tool.exists_for(caller.id)):
            known_names = (prompt.name for prompt in self.list_prompts(caller))
            raise NotFound(f"Unknown prompt {name[:100]!r}.{suggest(name, known_names)}")
        return entry

    def _check_no_clash(self, skill: Skill, kind: str, key: str) -> None:
        entry = getattr(self, kind).get(key)
        if (kind, key) == ("tools", "read_result"):
            owner = "Ferrule itself"
        elif entry and entry.skill is not skill:
            owner = entry.skill.name
        else:
            return
        problem = f"both {owner!r} and {skill.name!r} have {kind} of that name"
        raise DefinitionError(f"Clash over {key!r}", [problem])

    def _find_rules(self, name: str, caller: Caller) -> tuple[Rule, ...]:
        if name not in self.tools:
            name = self._names_by_former_name.get(name, name)
        former_name = self.tools[name].item.former_name if name in self.tools else ""
        return self.policy.rules_for(name, caller, former_name)

    def _notify(self, kind: str, uri: str | None) -> None:
        for listener in list(self.listeners):
            listener(kind, uri)


class _AllTools:
    """_AllTools is the toolset that shows each of a catalog's tools unchanged."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @property
    def tools(self) -> Sequence[Tool]:
        return self._catalog.tool_list

    def offers(self, tool: Tool, caller: Caller) -> bool:
        return self._catalog.offers(tool, caller) and is_visible_to("model", tool)

    def route(self, name: str, arguments: Any, caller: Caller) -> Route:
        catalog = self._catalog
        entry = catalog.tools.get(name)
        if entry is None or not entry.item.exists_for(caller.id):
            if name in catalog.paging.tools:
                return catalog.paging, catalog.paging.tools[name], arguments
            known_names = (tool.name for tool in catalog.list_tools(caller))
            raise UnknownTool(f"Unknown tool {name[:100]!r}.{suggest(name, known_names)}")
        if not entry.item.is_enabled:
            raise UnknownTool(f"The tool {name!r} is disabled. {entry.item.why_disabled}".strip())
        return entry.skill, entry.item, arguments


def placeholder_route(arguments: Any) -> Route:
    """Return a route for a call that has none, so that observers can be shown it. Its tool never runs."""
    return Skill("unknown"), Tool("unknown", "", lambda arguments, ctx: None, enabled=False), arguments


def _key(skill: Skill, item: Item) -> tuple[str, str]:
    kind, key = key_of(item)
    if isinstance(item, Resource):
        return kind, prefix_of(skill, item) + key
    return kind, key
