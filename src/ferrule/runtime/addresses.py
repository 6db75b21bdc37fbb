"""Which resource a URI reads. Servers choose their own URIs, so two of them may choose the same one.

An imported resource can always be read at its server's prefix and its URI. The URI alone will do
while nothing else answers to it.
"""

from collections.abc import Callable
from copy import copy
from urllib.parse import quote

from ferrule.core.data import Json
from ferrule.core.errors import Invalid, NotFound
from ferrule.core.resource import Resource
from ferrule.core.skill import Entry, Skill
from ferrule.core.template import normal_uri
from ferrule.core.tool import Tool

SERVERS = "ferrule://servers/"
Match = tuple[Entry[Resource], Json]


class UnlistedResources(Resource):
    """UnlistedResources stand for the URIs that a server can read and does not list. Nor are they listed."""

    def __init__(self, tool: Tool, includes: Callable[[str], bool]) -> None:
        super().__init__("ferrule://unlisted", tool, pass_uri=True)
        self._includes = includes

    def match(self, uri: str) -> Json | None:
        return {"uri": uri} if self._includes(uri) else None


def prefix_of(skill: Skill, resource: Resource) -> str:
    return _server_prefix(skill) if resource.tool.imported else ""


class Addresses:
    """Resources by prefix, which is empty for all that are not imported. Made anew when they change."""

    def __init__(self, entries: list[Entry[Resource]]) -> None:
        self._exact: dict[str, dict[str, Entry[Resource]]] = {"": {}}
        self._by_normal_uri: dict[tuple[str, str], Entry[Resource]] = {}
        self._templates: dict[str, list[Entry[Resource]]] = {}
        for entry in entries:
            prefix = prefix_of(entry.skill, entry.item)
            self._exact.setdefault(prefix, {})[entry.item.uri] = entry
            self._by_normal_uri.setdefault((prefix, normal_uri(entry.item.uri)), entry)
            if entry.item.template or isinstance(entry.item, UnlistedResources):
                self._templates.setdefault(prefix, []).append(entry)

    def find(self, uri: str) -> Match:
        """The resource at a URI, and the arguments that read it. Raises `NotFound` or `Invalid`."""
        named, bare = self._split(uri)
        if match := self._match(named, bare):
            return match
        matches = {prefix: each for prefix in self._exact if not named and (each := self._match(prefix, uri))}
        if len(matches) > 1:
            choices = " or ".join(prefix + uri[:200] for prefix in sorted(matches))
            raise Invalid(f"Several servers offer {uri[:200]}. Read {choices}.")
        if not matches:
            raise NotFound(f"Resource not found: {uri[:200]}")
        return matches.popitem()[1]

    def address(self, skill: Skill, uri: str) -> str:
        """A server's URI, spelt so that it cannot lead to anybody else's resource."""
        own = _server_prefix(skill)
        others = self._exact.keys() - {own}
        is_taken = any(uri in self._exact[each] or self._match(each, uri) for each in others)
        return own + uri if is_taken or uri.startswith(SERVERS) else uri

    def listed(self, entry: Entry[Resource]) -> Resource:
        """A resource under the URI that hosts are given for it."""
        resource = entry.item
        if resource.tool.imported:
            resource = copy(resource)
            resource.uri = self.address(entry.skill, resource.uri)
        return resource

    def named(self, uri: str) -> Entry[Resource]:
        """The resource that is listed under a URI or a template. Raises `NotFound`."""
        named, bare = self._split(uri)
        for prefix in [named] if named else self._exact:
            if bare in self._exact[prefix]:
                entry = self._exact[prefix][bare]
                if named or self.listed(entry).uri == uri:
                    return entry
        raise NotFound(f"Unknown resource template {uri[:200]!r}.")

    def _split(self, uri: str) -> tuple[str, str]:
        prefix = next((each for each in self._exact if each and uri.startswith(each)), "")
        return prefix, uri.removeprefix(prefix)

    def _match(self, prefix: str, uri: str) -> Match | None:
        """An exact URI wins over a template."""
        known = self._exact[prefix]
        if uri not in known and uri.removesuffix("/") in known:
            uri = uri.removesuffix("/")  # Some clients write https://host as https://host/.
        exact = known.get(uri) or self._by_normal_uri.get((prefix, normal_uri(uri)))
        for entry in [exact] if exact else self._templates.get(prefix, ()):
            if (arguments := entry.item.match(uri)) is not None and entry.item.tool.is_enabled:
                return entry, arguments
        return None


def _server_prefix(skill: Skill) -> str:
    return f"{SERVERS}{quote(skill.name, safe='')}/"
