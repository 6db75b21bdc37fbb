"""The subjects of a tool that declares none, guessed from its arguments and its schema."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from msgspec.structs import replace

from ferrule.core.data import Json, as_table, to_text
from ferrule.core.schema.refs import referred
from ferrule.core.subject import Subject

_SHELL_SYNTAX = re.compile(r"[;&|$`<>()\n]")
_WORDS = re.compile(r"[_-]|(?<=[a-z])(?=[A-Z])")
_SLASHES = re.compile(r"[/\\]")
_ONE_WORD = re.compile(r"[^\s[\]]+")
_COULD_BE_A_PLACE = re.compile(r"[^\n\0]{1,4096}")
_FILE_URL = re.compile(r"^file:(?://[^/]*|(?=/))", re.IGNORECASE)
_PATH_FORMATS = ("path", "file-path", "directory-path")
# By the last word of an argument's name.
_KINDS = {
    **dict.fromkeys(("path", "paths", "filepath", "file", "files", "filename", "dir", "directory"), "path"),
    **dict.fromkeys(("folder", "cwd", "src", "dst", "dest"), "path"),
    **dict.fromkeys(("url", "urls", "host", "hostname"), "host"),
    **dict.fromkeys(("command", "cmd"), "command"),
    # These often hold a slash, and are no path for all that.
    **dict.fromkeys(("type", "mimetype", "branch", "ref", "repo", "repository", "model", "timezone"), "text"),
    **dict.fromkeys(("content", "contents", "text", "body", "message", "data", "base64"), "text"),
}


def infer_subjects(arguments: Json, schema: Json, root: os.PathLike[str], folder: str = "") -> list[Subject]:
    """Deny and ask rules see every value, however deep, with the defaults and the keys of maps.

    An allow rule has to cover the paths, hosts and commands; or if there are none, the strings; or else the
    numbers. `folder` is another place where the tool's relative paths may start.
    """
    named: list[Subject] = []
    strings: list[Subject] = []
    numbers: list[Subject] = []
    readings: list[Subject] = []
    likely_paths: list[Subject] = []
    for kind, value in dict.fromkeys(_Walk(schema).arguments(arguments)):
        if not isinstance(value, str):
            numbers.append(Subject(to_text(value).removesuffix(".0")))
        elif kind == "command":
            named.append(Subject(value.strip(), opaque=bool(_SHELL_SYNTAX.search(value))))
        elif kind in ("path", "host"):
            named.append(Subject.host(value) if kind == "host" else _path(value, root, folder))
        else:
            strings.append(Subject(value, (value.strip(),), opaque=".." in _SLASHES.split(value)))
            if _COULD_BE_A_PLACE.fullmatch(value):
                is_word = _ONE_WORD.fullmatch(value)
                is_url = is_word and "://" in value and not _FILE_URL.match(value)
                readings.append(Subject.host(value) if is_url else _path(value, root, folder))
                if is_word and not (is_url or kind) and "/" in readings[-1].text:
                    likely_paths.append(readings[-1])
    if any(each.is_path for each in named):  # Beside one path, what looks like another probably is.
        named += likely_paths
    main = named or strings or numbers
    rest = (each for group in (strings, numbers, readings) if group is not main for each in group)
    return main + [replace(each, incidental=True, opaque=False) for each in rest]


def _path(value: str, root: os.PathLike[str], folder: str) -> Subject:
    path = unquote(_FILE_URL.sub("", value)) if _FILE_URL.match(value) else value
    subject = Subject.path(path, root)
    if not folder:
        return subject
    other = Subject.path(os.path.join(folder, path), root)
    return replace(subject, aliases=(*subject.aliases, other.text, *other.aliases))


class _Walk:
    """Yields each string and number with its kind, if its name or its format gives one."""

    def __init__(self, schema: Json) -> None:
        self._schema = schema

    def arguments(self, arguments: Json) -> Iterator[tuple[str | None, Any]]:
        parts = self._parts([self._schema])
        for name, value in arguments.items():
            yield from self._value(_kind(name), value, _stated(parts, name))

    def _value(self, kind: str | None, data: Any, schemas: list[Any]) -> Iterator[tuple[str | None, Any]]:
        parts = self._parts(schemas)
        if isinstance(data, dict):
            yield from self._object(kind, data, parts)
        elif isinstance(data, list | tuple):
            items = [each.get("items") for each in parts]
            for value in data:
                yield from self._value(kind, value, items)
        elif data is not None and not isinstance(data, bool):
            yield "path" if any(each.get("format") in _PATH_FORMATS for each in parts) else kind, data

    def _object(self, kind: str | None, data: Json, parts: list[Json]) -> Iterator[tuple[str | None, Any]]:
        fields = {name: each for part in parts for name, each in as_table(part.get("properties")).items()}
        for name, value in data.items():
            if name not in fields:  # The key of a map is data too, as in `files={"a.txt": "text"}`.
                yield kind, name
            yield from self._value(_kind(name), value, _stated(parts, name))
        for name in fields.keys() - data.keys():
            # With no schema, since the default of a recursive field would have defaults for ever.
            yield from self._value(_kind(name), as_table(fields[name]).get("default"), [])

    def _parts(self, schemas: list[Any]) -> list[Json]:
        """These schemas, and all that they refer to or combine."""
        parts: dict[int, Json] = {}
        pending = [*schemas]
        while pending:
            node = pending.pop()
            if isinstance(node, dict) and id(node) not in parts:
                parts[id(node)] = node
                pending += [each for key in ("anyOf", "oneOf", "allOf") for each in node.get(key, ())]
                if "$ref" in node:
                    pending.append(referred(self._schema, node["$ref"]))
        return [*parts.values()]


def _stated(parts: list[Json], name: str) -> list[Any]:
    return [as_table(part.get("properties")).get(name, part.get("additionalProperties")) for part in parts]


@lru_cache(maxsize=1024)
def _kind(name: str) -> str | None:
    return _KINDS.get(_WORDS.split(name)[-1].lower())
