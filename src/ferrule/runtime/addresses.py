"""This module finds the resource that a URI reads. Two servers may use the same URI.

An imported resource can always be read at its server's prefix followed by its URI. The URI alone is enough
while no other resource matches it.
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
PAGES = "ui://ferrule/servers/"
"""This stands for SERVERS in the address of an MCP Apps page, which must have the `ui` scheme."""
Match = tuple[Entry[Resource], Json]


class UnlistedResources(Resource):
    """UnlistedResources serves the URIs that a server can read but does not list. It is not listed."""

    def __init__(self, tool: Tool, includes: Callable[[str], bool]) -> None:
        super().__init__("ferrule://unlisted", tool, pass_uri=True)
        self._includes = includes

    def match(self, uri: str) -> Json | None:
        return {"uri": uri} if self._includes(uri) else None


def prefix_of(skill: Skill, resource: Resource) -> str:
    """Return the prefix at which a resource can always be read. It is empty unless that is imported."""
    return _server_prefix(skill) if resource.tool.imported else ""


class Addresses:
    """Addresses indexes resources by prefix and URI. The catalog builds it again when they change."""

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
        """Return the resource at a URI, and the arguments that read it. Raises `NotFound` or `Invalid`."""
        prefix, bare_uri = self._split(uri)
        match = self._match(prefix, bare_uri)
        if match:
            return match
        matches = {} if prefix else self._matches_by_prefix(uri)
        if len(matches) > 1:
            choices = " or ".join(prefix + uri[:200] for prefix in sorted(matches))
            raise Invalid(f"Several servers offer {uri[:200]}. Read {choices}.")
        if not matches:
            raise NotFound(f"Resource not found: {uri[:200]}")
        return matches.popitem()[1]

    def address(self, skill: Skill, uri: str) -> str:
        """Return a server's URI, with the server's prefix if it could lead to another's resource."""
        own_prefix = _server_prefix(skill)
        others = self._exact.keys() - {own_prefix}
        is_taken = any(uri in self._exact[prefix] or self._match(prefix, uri) for prefix in others)
        if not is_taken and not uri.startswith((SERVERS, PAGES)):
            return uri
        if uri.startswith("ui://"):
            return PAGES + own_prefix.removeprefix(SERVERS) + uri
        return own_prefix + uri

    def listed(self, entry: Entry[Resource]) -> Resource:
        """Return a resource with the URI that hosts are given for it."""
        resource = entry.item
        if resource.tool.imported:
            resource = copy(resource)
            resource.uri = self.address(entry.skill, resource.uri)
        return resource

    def named(self, uri: str) -> Entry[Resource]:
        """Return the resource that is listed under a URI or a template. Raises `NotFound`."""
        given_prefix, bare_uri = self._split(uri)
        prefixes = [given_prefix] if given_prefix else list(self._exact)
        for prefix in prefixes:
            entry = self._exact[prefix].get(bare_uri)
            if entry and (given_prefix or self.listed(entry).uri == uri):
                return entry
        raise NotFound(f"Unknown resource template {uri[:200]!r}.")

    def _split(self, uri: str) -> tuple[str, str]:
        """Return the server's prefix that a URI starts with, or an empty one, and the rest of the URI."""
        address = SERVERS + uri.removeprefix(PAGES) if uri.startswith(PAGES) else uri
        for prefix in self._exact:
            if prefix and address.startswith(prefix):
                return prefix, address.removeprefix(prefix)
        return "", uri

    def _matches_by_prefix(self, uri: str) -> dict[str, Match]:
        matches = {prefix: self._match(prefix, uri) for prefix in self._exact}
        return {prefix: match for prefix, match in matches.items() if match}

    def _match(self, prefix: str, uri: str) -> Match | None:
        """Return the resource with this prefix that matches a URI. An exact URI wins over a template."""
        known = self._exact[prefix]
        if uri not in known and uri.removesuffix("/") in known:
            uri = uri.removesuffix("/")  # Some clients write https://host as https://host/.
        exact = known.get(uri) or self._by_normal_uri.get((prefix, normal_uri(uri)))
        candidates = [exact] if exact else self._templates.get(prefix, [])
        for entry in candidates:
            arguments = entry.item.match(uri)
            if arguments is not None and entry.item.tool.is_enabled:
                return entry, arguments
        return None


def _server_prefix(skill: Skill) -> str:
    return f"{SERVERS}{quote(skill.name, safe='')}/"
