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
from ferrule.sources.openapi.operation import VARIABLE


class Routes:
    def __init__(self, entries: list[Entry]) -> None:
        self._entries = entries

    def check(self, own: Entry, target: str) -> None:
        """Raise `ToolError` if a path's values, such as `bob/keys`, make it match another operation."""
        # Many servers decode a path before they route it.
        path, template = unquote(target.partition("?")[0]), _template(own)
        is_longer = path.count("/") != template.count("/")
        for other, entry in self._by_shape.get((own.method, path.count("/")), ()):
            # If two templates match, a server prefers the one with more literal characters.
            if (is_longer or _spelt_out(other) > _spelt_out(template)) and _fits(other, path):
                raise ToolError(f"With these values the path is {path[:200]}, which is {entry.route}.")

    @cached_property
    def _by_shape(self) -> dict[tuple[str, int], list[tuple[str, Entry]]]:
        shapes: dict[tuple[str, int], list[tuple[str, Entry]]] = {}
        for entry in self._entries:
            template = _template(entry)
            shapes.setdefault((entry.method, template.count("/")), []).append((template, entry))
        return shapes


def _template(entry: Entry) -> str:
    """Return an operation's path, with a NUL in place of each variable."""
    return VARIABLE.sub("\0", "/" + re.split("[?#]", entry.path)[0].removeprefix("/"))


def _spelt_out(template: str) -> int:
    return len(template) - template.count("\0")


def _fits(template: str, path: str) -> bool:
    globs = escape(template).replace("\0", "?*").split("/")
    return all(map(fnmatchcase, path.split("/"), globs))
