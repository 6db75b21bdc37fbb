"""This module lists, names and filters the operations of an OpenAPI file."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from msgspec import Struct

from ferrule.core.data import Json, as_table
from ferrule.core.errors import SetupError
from ferrule.core.names import distinct_name, legal_name, suggest
from ferrule.sources.openapi.spec import Spec, Unusable, as_list

READS = ("GET", "HEAD", "QUERY")
IDEMPOTENT = (*READS, "PUT", "DELETE", "OPTIONS", "TRACE")
METHODS = (*IDEMPOTENT, "POST", "PATCH")
_METHOD_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Entry(Struct):
    """An Entry is an operation as it is written in the file."""

    method: str
    path: str
    item: Json
    """The Path Item Object that holds the operation."""
    node: Json
    """The Operation Object."""
    name: str = ""
    """The name of its tool."""

    @property
    def route(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def tags(self) -> list[str]:
        return [str(tag).lower() for tag in as_list(self.node.get("tags"))]

    def matches(self, globs: list[str]) -> bool:
        names = self.name, self.name.partition("__")[2], self.node.get("operationId")
        spellings = *names, self.path, self.route
        return any(fnmatchcase(str(spelling), glob) for glob in globs for spelling in spellings if spelling)


def entries_of(spec: Spec, skill: str, problems: list[str]) -> list[Entry]:
    """Return the file's operations, and add a line to `problems` for each one that is skipped."""
    entries = list(_read_entries(spec, problems))
    _assign_names(entries, skill)
    return entries


def _read_entries(spec: Spec, problems: list[str]) -> Iterator[Entry]:
    for path, raw in (as_table(spec.root.get("paths")) | as_table(spec.root.get("x-ms-paths"))).items():
        try:
            item = {} if str(path).startswith("x-") else spec.follow(raw)
        except Unusable as error:
            problems.append(f"{path} is skipped: {error}")
            continue
        operations = [(key, node) for key, node in item.items() if str(key).upper() in METHODS]
        operations += as_table(item.get("additionalOperations")).items()
        for key, node in operations:
            method = key.upper()
            try:
                if key != method.lower() and method.lower() in item:
                    raise Unusable(f"{key} repeats {method.lower()}")
                if not _METHOD_NAME.fullmatch(method):
                    raise Unusable("that is not the name of a method")
                if not isinstance(node, dict):
                    raise Unusable("it is not an object")
                yield Entry(method, str(path), item, spec.follow(node))
            except Unusable as error:
                problems.append(f"{method} {path} is skipped: {error}")


def _assign_names(entries: list[Entry], skill: str) -> None:
    """Give each operation a unique tool name.

    All operations that share a name get a suffix, so names depend on neither the file's order nor filters.
    """
    for entry in entries:
        name = _as_identifier(str(entry.node.get("operationId") or "")) or _name_from_route(entry)
        entry.name = legal_name(f"{skill}__{name}")
    for entry in _clashing(entries):
        entry.name = legal_name(f"{entry.name}_{_name_from_route(entry)}")
    for entry in _clashing(entries):
        entry.name = distinct_name(entry.name, entry.route)


def _name_from_route(entry: Entry) -> str:
    return _as_identifier(f"{entry.method.lower()} {entry.path}")


def _clashing(entries: list[Entry]) -> list[Entry]:
    counts = Counter(entry.name for entry in entries)
    return [entry for entry in entries if counts[entry.name] > 1]


def _as_identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text).strip("_-")


def selected(
    entries: list[Entry], filters: Mapping[str, Iterable[str] | None], problems: list[str]
) -> list[Entry]:
    """Return the entries that pass the filters `tags`, `methods`, `include` and `exclude`.

    An empty filter matches nothing.
    """
    given = {}
    for key, values in filters.items():
        if values is not None:
            given[key] = [values] if isinstance(values, str) else list(values)
    for glob in (*given.get("include", ()), *given.get("exclude", ())):
        if not any(entry.matches([glob]) for entry in entries):
            problems.append(f"The filter {glob!r} matches no operation.")
    kept = [entry for entry in entries if not entry.matches(given.get("exclude", []))]
    if "tags" in given:
        tags = [tag.lower() for tag in given["tags"]]
        check_known("tag", tags, (tag for entry in entries for tag in entry.tags))
        kept = [entry for entry in kept if any(tag in tags for tag in entry.tags)]
    if "methods" in given:
        methods = [method.upper() for method in given["methods"]]
        check_known("method", methods, [*METHODS, *(entry.method for entry in entries)])
        kept = [entry for entry in kept if entry.method in methods]
    if "include" in given:
        kept = [entry for entry in kept if entry.matches(given["include"])]
    return kept


def check_known(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    """Raise `SetupError` if the user has given a name that the API does not have."""
    if not given:  # Collecting the known names takes a pass over every operation.
        return
    known_names = set(known)
    for name in given:
        if name not in known_names:
            raise SetupError(f"The API has no {what} {name!r}.{suggest(name, known_names)}")
