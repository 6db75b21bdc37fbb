"""What a config does to a skill: which tools it keeps, what they are called, and how far they are trusted."""

from fnmatch import fnmatchcase

from ferrule.core.data import Json
from ferrule.core.names import legal_name, suggest
from ferrule.core.resource import Resource
from ferrule.core.skill import Item, Skill, tool_of
from ferrule.core.tool import Tool
from ferrule.sources.config.view import View, changed

FOR_EVERY_TOOL = ("timeout", "untrusted", "private", "open_world")


class Tailored(View):
    """`settings` is a checked `[skills.NAME]` table. With `is_alone`, it is for this skill and no other."""

    def __init__(self, inner: Skill, name: str, settings: Json, is_alone: bool) -> None:
        self._include: list[str] | None = settings.get("include")
        self._exclude: list[str] = settings.get("exclude", [])
        self._by_tool: dict[str, Json] = settings.get("tools", {})
        self._for_all = {key: settings[key] for key in FOR_EVERY_TOOL if key in settings}
        self._is_alone = is_alone
        if "description" in settings:
            self.description = settings["description"]
        super().__init__(inner, name)

    def adapt(self, item: Item) -> Item | None:
        if not self._keeps(item):
            return None
        return self._changed(item) if isinstance(item, Tool) else changed(item, **self._for_all)

    def _keeps(self, item: Item) -> bool:
        # A `ui://` page is how a tool shows its result, so it need not be included by name.
        is_page = isinstance(item, Resource) and item.uri.startswith("ui://")
        is_included = self._include is None or is_page or self._matches(item, self._include)
        return is_included and not self._matches(item, self._exclude)

    def _changed(self, tool: Tool) -> Tool:
        changes = dict(self._for_all)
        for name in self._names(tool):
            changes |= self._by_tool.get(name, {})
        if "name" in changes:
            changes["former_name"] = tool.former_name or tool.name
        if changes.get("read_only"):
            changes.setdefault("destructive", False)
        elif changes.get("destructive"):
            changes["read_only"] = False
        return tool.replace(**changes) if changes else tool

    def _matches(self, item: Item, globs: list[str]) -> bool:
        return any(fnmatchcase(name, glob) for glob in globs for name in self._names(item))

    def _names(self, item: Item) -> list[str]:
        """A config may use the source's own name, Ferrule's with or without its prefix, or a URI."""
        tool = tool_of(item)
        bare = tool.name.removeprefix(legal_name(f"{self.inner.name}__"))
        uris = [item.uri] if isinstance(item, Resource) else []
        return [tool.source_name or bare, bare, tool.name, *uris]

    @property
    def problems(self) -> list[str]:  # type: ignore[override]
        left_out = {tool.name for tool in self.inner.tools.values() if not self._keeps(tool)}
        found = [each for each in self.inner.problems if each.partition(" ")[0] not in left_out]
        if not (self._is_alone and self.inner.tools):
            return found
        names = [name for item in self.inner.items for name in self._names(item)]
        globs = [*(self._include or ()), *self._exclude]
        unused = [glob for glob in globs if not any(fnmatchcase(name, glob) for name in names)]
        unused += [name for name in self._by_tool if name not in names]
        return found + [f"the config's {each!r} matches no tool.{suggest(each, names)}" for each in unused]
