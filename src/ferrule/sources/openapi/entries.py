"""This module lists, names and filters the operations of an OpenAPI file."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from msgspec import Struct

from ferrule.core.data import Json, as_table
from ferrule.core.errors import SetupError
from ferrule.core.names import distinct_name, legal_name, suggest
from ferrule.sources.openapi.spec import Spec, Unusable, listing

READS = ("GET", "HEAD", "QUERY")
IDEMPOTENT = (*READS, "PUT", "DELETE", "OPTIONS", "TRACE")
METHODS = (*IDEMPOTENT, "POST", "PATCH")
_METHOD_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class Entry(Struct):
    """An Entry is an operation as it is written in the file."""

    method: str
    path: str
    item: Json
    node: Json
    name: str = ""

    @property
    def route(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def tags(self) -> list[str]:
        return [str(tag).lower() for tag in listing(self.node.get("tags"))]

    def matches(self, globs: list[str]) -> bool:
        names = self.name, self.name.partition("__")[2], self.node.get("operationId")
        spellings = *names, self.path, self.route
        return any(fnmatchcase(str(each), glob) for glob in globs for each in spellings if each)


def entries_of(file: Spec, skill: str, problems: list[str]) -> list[Entry]:
    return _named([*_listed(file, problems)], skill)


def _listed(file: Spec, problems: list[str]) -> Iterator[Entry]:
    for path, raw in (as_table(file.root.get("paths")) | as_table(file.root.get("x-ms-paths"))).items():
        try:
            item = {} if str(path).startswith("x-") else file.follow(raw)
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
                yield Entry(method, str(path), item, file.follow(node))
            except Unusable as error:
                problems.append(f"{method} {path} is skipped: {error}")


def _named(entries: list[Entry], skill: str) -> list[Entry]:
    """Give each operation a unique tool name.

    All operations that share a name get a suffix, so names depend on neither the file's order nor filters.
    """
    for each in entries:
        own = _tidy(str(each.node.get("operationId") or "")) or _tidy(f"{each.method.lower()} {each.path}")
        each.name = legal_name(f"{skill}__{own}")
    for each in _clashing(entries):
        each.name = legal_name(f"{each.name}_{_tidy(f'{each.method.lower()} {each.path}')}")
    for each in _clashing(entries):
        each.name = distinct_name(each.name, each.route)
    return entries


def _clashing(entries: list[Entry]) -> list[Entry]:
    counts = Counter(each.name for each in entries)
    return [each for each in entries if counts[each.name] > 1]


def _tidy(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text).strip("_-")


def selected(
    entries: list[Entry], filters: Mapping[str, Iterable[str] | None], problems: list[str]
) -> list[Entry]:
    """Return the entries that pass the filters `tags`, `methods`, `include` and `exclude`.

    An empty filter matches nothing.
    """
    given = {
        key: [each] if isinstance(each, str) else [*each] for key, each in filters.items() if each is not None
    }
    for glob in (*given.get("include", ()), *given.get("exclude", ())):
        if not any(each.matches([glob]) for each in entries):
            problems.append(f"The filter {glob!r} matches no operation.")
    kept = [each for each in entries if not each.matches(given.get("exclude", []))]
    if "tags" in given:
        tags = [tag.lower() for tag in given["tags"]]
        check_known("tag", tags, (tag for each in entries for tag in each.tags))
        kept = [each for each in kept if any(tag in tags for tag in each.tags)]
    if "methods" in given:
        methods = [method.upper() for method in given["methods"]]
        check_known("method", methods, [*METHODS, *(entry.method for entry in entries)])
        kept = [each for each in kept if each.method in methods]
    return [each for each in kept if "include" not in given or each.matches(given["include"])]


def check_known(what: str, given: Iterable[str], known: Iterable[str]) -> None:
    names = set(known) if given else set()
    for each in given:
        if each not in names:
            raise SetupError(f"The API has no {what} {each!r}.{suggest(each, names)}")
