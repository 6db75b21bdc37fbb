"""This module finds a call's subjects: the strings and numbers in its arguments, which rules match."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from msgspec.structs import replace

from ferrule.core.data import Json, as_sequence, as_table, to_text
from ferrule.core.schema.refs import target_of
from ferrule.core.subject import Subject

MAX_PATH = 4096
_SHELL_SYNTAX = re.compile(r"[;&|$`<>()\n]")
_WORDS = re.compile(r"[_-]|(?<=[a-z])(?=[A-Z])")
_URL = re.compile(r"[A-Za-z][A-Za-z\d+.-]*://\S+")
_FILE_URL = re.compile(r"^file:(?://[^/]*|(?=/))", re.IGNORECASE)
_REDUNDANT_SEGMENTS = re.compile(r"/(?:\.?/)++")
_PATH_FORMATS = ("path", "file-path", "directory-path")
# The last word of an argument's name gives its kind. Arguments with other names are still subject to rules.
_KINDS = {
    **dict.fromkeys(("path", "paths", "filepath", "file", "files", "filename", "dir", "directory"), "path"),
    **dict.fromkeys(("folder", "cwd", "src", "dst", "dest"), "path"),
    **dict.fromkeys(("url", "urls", "host", "hostname"), "host"),
    **dict.fromkeys(("command", "cmd"), "command"),
}


def infer_subjects(arguments: Json, schema: Json, root: os.PathLike[str], folder: str = "") -> list[Subject]:
    """Return a subject for each string and number, with the defaults and the keys of maps.

    An allow rule has to cover every string, or the numbers if there is none. `folder` is another place
    where the tool's relative paths may start.
    """
    strings: list[Subject] = []
    numbers: list[Subject] = []
    for kind, value in dict.fromkeys(_Walk(schema).arguments(arguments)):
        if isinstance(value, str):
            strings.append(_string(kind, value, root, folder))
        else:
            numbers.append(Subject(to_text(value).removesuffix(".0"), is_number=True))
    return strings + [replace(number, incidental=bool(strings)) for number in numbers]


def string_parameters(schema: Json) -> tuple[list[str], list[str]]:
    """Return the parameters that are paths, hosts or commands, and the others that can hold a string."""
    places, others = [], []
    for name, field in as_table(schema.get("properties")).items():
        field = as_table(field)
        branches = [as_table(branch) for branch in field.get("anyOf", [field])]
        types = [kind for branch in branches for kind in as_sequence(branch.get("type", "string"))]
        if all(kind in ("integer", "number", "boolean", "null") for kind in types):
            continue
        if _kind(name) or any(branch.get("format") in _PATH_FORMATS for branch in branches):
            places.append(name)
        else:
            others.append(name)
    return places, others


def _string(kind: str | None, value: str, root: os.PathLike[str], folder: str) -> Subject:
    if kind == "command":
        return Subject(value.strip(), opaque=bool(_SHELL_SYNTAX.search(value)))
    if kind == "path":
        return _path(value, root, folder)
    if kind == "host" or (_URL.fullmatch(value.strip()) and not _FILE_URL.match(value.strip())):
        host = Subject.host(value.strip())
        # `x://../secrets/key` looks like a URL, and a tool that normalizes paths would open the file.
        if kind != "host" and "/../" in value:
            return replace(host, opaque=True)
        return host
    return Subject(value, (value.strip(),), reading=_as_path_if_possible(value, root, folder))


def _as_path_if_possible(value: str, root: os.PathLike[str], folder: str) -> Subject | None:
    """Return a string as a path subject, or None if it cannot be a path.

    A tool may normalize a path before it opens it, so the length limit ignores padding such as `/./`.
    """
    if len(value) > MAX_PATH:
        value = _REDUNDANT_SEGMENTS.sub("/", value)
    is_prose = len(value.strip()) > MAX_PATH or "\n" in value.strip()
    if is_prose and "../" in value:
        value = os.path.normpath(value)
        is_prose = len(value.strip()) > MAX_PATH
    if is_prose or not value or "\0" in value:
        return None
    return _path(value, root, folder)


def _path(value: str, root: os.PathLike[str], folder: str) -> Subject:
    paths = [_path_in_file_url(value), _path_in_file_url(value.strip())]
    if folder:
        paths += [os.path.join(folder, path) for path in paths]
    subject, *others = (Subject.path(path, root) for path in dict.fromkeys(paths))
    aliases = [alias for other in others for alias in (other.text, *other.aliases)]
    return replace(subject, aliases=(*subject.aliases, *aliases)) if aliases else subject


def _path_in_file_url(text: str) -> str:
    """Return the path in a `file:` URL, and any other text unchanged."""
    if _FILE_URL.match(text):
        return unquote(_FILE_URL.sub("", text))
    return text


class _Walk:
    """A _Walk yields each string and number in the arguments, with any kind that its name or format gives."""

    def __init__(self, schema: Json) -> None:
        self._schema = schema

    def arguments(self, arguments: Json) -> Iterator[tuple[str | None, Any]]:
        parts = self._parts([self._schema])
        for name, value in arguments.items():
            yield from self._value(_kind(name), value, _property_schemas(parts, name))

    def _value(self, kind: str | None, data: Any, schemas: list[Any]) -> Iterator[tuple[str | None, Any]]:
        parts = self._parts(schemas)
        if isinstance(data, dict):
            yield from self._object(kind, data, parts)
        elif isinstance(data, list | tuple):
            items = [part.get("items") for part in parts]
            for value in data:
                yield from self._value(kind, value, items)
        elif data is not None and not isinstance(data, bool):
            if any(part.get("format") in _PATH_FORMATS for part in parts):
                kind = "path"
            yield kind, data

    def _object(self, kind: str | None, data: Json, parts: list[Json]) -> Iterator[tuple[str | None, Any]]:
        fields: Json = {}
        for part in parts:
            fields |= as_table(part.get("properties"))
        for name, value in data.items():
            if name not in fields:  # The key of a map is data too, as in `files={"a.txt": "text"}`.
                yield kind, name
            yield from self._value(_kind(name), value, _property_schemas(parts, name))
        for name in fields.keys() - data.keys():
            # A default is walked without its schema, or a recursive field would yield defaults for ever.
            yield from self._value(_kind(name), as_table(fields[name]).get("default"), [])

    def _parts(self, schemas: list[Any]) -> list[Json]:
        """Return the schemas, and every schema that they refer to or combine."""
        parts: dict[int, Json] = {}
        pending = list(schemas)
        while pending:
            node = pending.pop()
            if isinstance(node, dict) and id(node) not in parts:
                parts[id(node)] = node
                for keyword in ("anyOf", "oneOf", "allOf"):
                    pending += node.get(keyword, ())
                pending.append(target_of(node, self._schema))
        return list(parts.values())


def _property_schemas(parts: list[Json], name: str) -> list[Any]:
    return [as_table(part.get("properties")).get(name, part.get("additionalProperties")) for part in parts]


@lru_cache(maxsize=1024)
def _kind(name: str) -> str | None:
    return _KINDS.get(_WORDS.split(name)[-1].lower())
