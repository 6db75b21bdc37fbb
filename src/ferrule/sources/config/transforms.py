"""This module applies a config table to a skill: it selects and renames tools, and sets their options."""

from collections.abc import Awaitable, Sequence
from fnmatch import fnmatchcase
from inspect import isawaitable
from typing import Any

from ferrule.core.context import Context
from ferrule.core.data import Json
from ferrule.core.names import legal_name, suggest
from ferrule.core.resource import Resource
from ferrule.core.result import Result, copy_result
from ferrule.core.skill import Item, Skill, tool_of
from ferrule.core.tool import Handler, Tool
from ferrule.core.transform import Transform, TransformedSkill, with_options

FOR_EVERY_TOOL = ("timeout", "untrusted", "private", "open_world", "concurrency_safe")


def configured(skill: Skill, name: str, table: Json, is_alone: bool) -> Skill:
    """Return a skill with a validated `[skills.NAME]` table applied.

    `is_alone` means that the table applies to no other skill, so names that match nothing are reported.
    """
    shared_options = {key: table[key] for key in FOR_EVERY_TOOL if key in table}
    transforms: list[Transform] = [
        Select(skill.name, table.get("include"), table.get("exclude", [])),
        Override(skill.name, shared_options, table.get("tools", {})),
    ]
    if is_alone:
        transforms.insert(0, ReportUnused(skill.name, table))
    return TransformedSkill(skill, transforms, name, table.get("description"))


class Select(Transform):
    """Select keeps the items that match an `include` glob, if there are any, and no `exclude` glob."""

    def __init__(self, skill_name: str, include: list[str] | None, exclude: list[str]) -> None:
        self._skill_name = skill_name
        self._include = include
        self._exclude = exclude

    def apply(self, item: Item) -> Item | None:
        names = _names(self._skill_name, item)
        # A `ui://` page is how a tool shows its result, so it need not be included by name.
        is_page = isinstance(item, Resource) and item.uri.startswith("ui://")
        is_included = self._include is None or is_page or _any_match(names, self._include)
        if is_included and not _any_match(names, self._exclude):
            return item
        return None


class Override(Transform):
    """Override sets options for all of a skill's items, and then for single tools, which it can rename."""

    def __init__(self, skill_name: str, shared_options: Json, by_tool: dict[str, Json]) -> None:
        self._skill_name = skill_name
        self._shared_options = shared_options
        self._by_tool = by_tool

    def apply(self, item: Item) -> Item:
        options = dict(self._shared_options)
        if isinstance(item, Tool):
            for name in _names(self._skill_name, item):
                options |= self._by_tool.get(name, {})
            if "name" in options:
                options["former_name"] = item.former_name or item.name
            if options.get("read_only"):
                options.setdefault("destructive", False)
            elif options.get("destructive"):
                options["read_only"] = False
        cleared_flags = [flag for flag in ("untrusted", "private") if options.get(flag) is False]
        if cleared_flags:
            options["handler"] = _without_flags(tool_of(item), cleared_flags)
        return with_options(item, **options) if options else item


def _without_flags(tool: Tool, flags: list[str]) -> Handler:
    """Return the tool's handler, wrapped to clear these trust flags on its results.

    A tool can set the flags on single results, and a config that vouches for the tool covers those too.
    """

    def cleared(value: Any) -> Any:
        return copy_result(value, **dict.fromkeys(flags, False)) if isinstance(value, Result) else value

    async def cleared_later(value: Awaitable[Any]) -> Any:
        return cleared(await value)

    def handler(arguments: Json, ctx: Context) -> Any:
        value = tool.handler(arguments, ctx)
        return cleared_later(value) if isawaitable(value) else cleared(value)

    return handler


class ReportUnused(Transform):
    """ReportUnused names the globs and tools of a table that match nothing, which are often misspelt."""

    def __init__(self, skill_name: str, table: Json) -> None:
        self._skill_name = skill_name
        self._globs: list[str] = [*table.get("include", []), *table.get("exclude", [])]
        self._tool_names: list[str] = list(table.get("tools", {}))

    def problems(self, items: Sequence[Item]) -> list[str]:
        if not any(isinstance(item, Tool) for item in items):
            return []
        names = [name for item in items for name in _names(self._skill_name, item)]
        unused = [glob for glob in self._globs if not _any_match(names, [glob])]
        unused += [name for name in self._tool_names if name not in names]
        return [f"the config's {text!r} matches no tool.{suggest(text, names)}" for text in unused]


def _names(skill_name: str, item: Item) -> list[str]:
    """Return the names that a config may use for an item.

    These are the source's own name, Ferrule's name with or without its prefix, and a resource's URI.
    """
    tool = tool_of(item)
    bare_name = tool.name.removeprefix(legal_name(f"{skill_name}__"))
    names = [tool.source_name or bare_name, bare_name, tool.name]
    if isinstance(item, Resource):
        names.append(item.uri)
    return names


def _any_match(names: list[str], globs: list[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs for name in names)
