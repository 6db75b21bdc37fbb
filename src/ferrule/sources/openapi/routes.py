"""This module checks that a server would route a request to the tool's own operation.

Rules apply to tools, so a request must not reach another tool's operation.
"""

import re
from fnmatch import fnmatchcase
from functools import cached_property
from glob import escape
from urllib.parse import unquote

from ferrule.core.errors import ToolError
from ferrule.sources.openapi.entries import Entry
from ferrule.sources.openapi.spec import VARIABLE


class Routes:
    """Routes matches a request's path against the paths of all of an API's operations."""

    def __init__(self, entries: list[Entry]) -> None:
        self._entries = entries

    def check(self, operation: Entry, target: str) -> None:
        """Raise `ToolError` if a path's values, such as `bob/keys`, make it match another operation."""
        path = unquote(target.partition("?")[0])  # Many servers decode a path before they route it.
        own_template = _template(operation)
        has_extra_segments = path.count("/") != own_template.count("/")
        for template, entry in self._by_method_and_depth.get((operation.method, path.count("/")), ()):
            # If two templates match, a server prefers the one with more literal characters.
            is_preferred = has_extra_segments or _literal_length(template) > _literal_length(own_template)
            if is_preferred and _matches(template, path):
                raise ToolError(f"With these values the path is {path[:200]}, which is {entry.route}.")

    @cached_property
    def _by_method_and_depth(self) -> dict[tuple[str, int], list[tuple[str, Entry]]]:
        groups: dict[tuple[str, int], list[tuple[str, Entry]]] = {}
        for entry in self._entries:
            template = _template(entry)
            groups.setdefault((entry.method, template.count("/")), []).append((template, entry))
        return groups


def _template(entry: Entry) -> str:
    """Return an operation's path, with a NUL in place of each variable."""
    return VARIABLE.sub("\0", "/" + re.split("[?#]", entry.path)[0].removeprefix("/"))


def _literal_length(template: str) -> int:
    return len(template) - template.count("\0")


def _matches(template: str, path: str) -> bool:
    globs = escape(template).replace("\0", "?*").split("/")
    return all(map(fnmatchcase, path.split("/"), globs))
