"""Write any schema in a provider's dialect. Keywords that the dialect lacks go into descriptions."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain
from typing import Any

from msgspec import Struct

from ferrule.core.data import Json, has_cycle, preview, to_text
from ferrule.core.names import MAX_LENGTH, distinct_name
from ferrule.core.schema.refs import has_reference, reference_of, reference_to
from ferrule.providers.keywords import BOUNDS, type_of
from ferrule.providers.shapes import Choice, Option, Reader, Shape

MAX_INLINE_DEPTH = 16
MAX_REPEATED_ENUM = 16
COMMON_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
"""Every provider's strict mode accepts these formats."""
_ANNOTATIONS = {"default", "examples", "deprecated"}
_SIMPLE_KEYWORDS = _ANNOTATIONS.union(*BOUNDS.values())
_SCALARS = ("string", "integer", "number", "boolean")

Path = tuple[str, ...]
"""A Path leads to a place in the arguments. Each step is a key, or is empty for a list's or a map's items."""


class NotStrict(Exception):
    """NotStrict says why a schema cannot be made strict without restricting what the tool accepts."""


class Dialect(Struct, frozen=True, eq=False):
    """A Dialect describes what a provider accepts in a schema."""

    accepts: Callable[[str, Any], bool]
    """This function returns whether the provider accepts a keyword with a given value."""
    legal_key: re.Pattern[str] = re.compile(".*", re.DOTALL)
    strict: bool = False
    """In a strict dialect, objects are closed and every value has a type."""
    all_required: bool = False
    """If this is set, an optional property is written as required, and null stands for leaving it out."""
    allows_recursion: bool = True
    allows_required_recursion: bool = True
    """If this is set, a recursive schema may refer back to itself through required properties."""

    def keys(self, names: Iterable[str]) -> dict[str, str]:
        """Return the key that a model sees for each property of one object."""
        keys = {name: name for name in names}
        taken = set(keys)
        for name in keys:
            if not self.legal_key.fullmatch(name):
                key = _identifier(name)
                keys[name] = distinct_name(key, name) if key in taken else key
                taken.add(keys[name])
        return keys


def write(reader: Reader, dialect: Dialect) -> tuple[Json, list[str]]:
    """Return the schema written in a dialect, and a list of what it lost. Raises `NotStrict`."""
    writer = _Writer(reader.root(), dialect)
    written = writer.document()
    losses = sorted(reader.losses)
    if writer.described:
        losses.append(f"only described: {', '.join(sorted(writer.described))}")
    if writer.renamed:
        losses.append(f"keys renamed: {', '.join(sorted(writer.renamed))}")
    return written, losses


class _Writer:
    """A _Writer writes one schema. Every method returns a new node, which its caller may change."""

    def __init__(self, root: Shape, dialect: Dialect) -> None:
        self.root = root
        self.dialect = dialect
        self.described: set[str] = set()
        self.renamed: set[str] = set()
        self.definitions: list[Shape] = []
        self.definition_names: dict[Shape, str] = {}
        self.in_definitions = False
        self.graph = root.graph()
        self.uses = Counter(chain([root], *self.graph.values()))

    @cached_property
    def is_recursive(self) -> bool:
        has_shared_shape = self.uses.total() > len(self.uses)  # A cycle needs one, and this test is quicker.
        return has_shared_shape and has_cycle(self.graph)

    def document(self) -> Json:
        if not self.dialect.allows_recursion and self.is_recursive:
            raise NotStrict("it is recursive")
        document: Json = {"type": "object", "properties": {}} | self._shape(self.root, ())
        self.in_definitions = True
        for shape in self.definitions:  # The list grows while it is written, as definitions refer to more.
            name = self.definition_names[shape]
            document.setdefault("$defs", {})[name] = self._shape(shape, (name,))
        return document

    def _choice(self, choice: Choice, path: Path, *, or_null: bool = False) -> Json:
        nodes = [self._option(option, path) for option in choice.options]
        if or_null:
            nodes.append({"type": "null"})
        notes = choice.notes
        if "title" in notes and _letters(notes["title"]) == _letters(path[-1]):
            notes = {keyword: value for keyword, value in notes.items() if keyword != "title"}
        return self._with_keywords(_union(nodes), notes)

    def _option(self, option: Option, path: Path) -> Json:
        shape = option.shape
        is_used_once = self.uses[shape] == 1 and len(path) < MAX_INLINE_DEPTH
        if is_used_once or self._is_small(shape):
            return self._with_keywords(self._shape(shape, path), option.notes)
        if shape not in self.definition_names:
            self.definitions.append(shape)
            self.definition_names[shape] = f"{_identifier(shape.name)}_{len(self.definitions)}"
        return self._with_keywords({"$ref": reference_to(self.definition_names[shape])}, option.notes)

    def _is_small(self, shape: Shape) -> bool:
        """Return whether a shape can be repeated wherever it is used, with no definition."""
        if shape.properties or len(shape.keywords.get("enum", ())) > MAX_REPEATED_ENUM:
            return False
        return not any(self.graph[child] for child in self.graph[shape])

    def _shape(self, shape: Shape, path: Path) -> Json:
        if shape.kind is None and self.dialect.strict:
            raise NotStrict(f"{_path_text(path)} takes any value")
        node: Json = {"type": shape.kind} if shape.kind else {}
        if shape.kind == "object":
            node |= self._properties(shape, path) | self._additional_properties(shape, path)
        elif shape.kind == "array" and shape.items and shape.items.options:
            node["items"] = self._choice(shape.items, (*path, ""))
        elif shape.kind == "array":
            node = self._with_keywords(node | {"items": {"type": "null"}}, {"maxItems": 0})
        return self._with_keywords(node, shape.keywords)

    def _properties(self, shape: Shape, path: Path) -> Json:
        keys = self.dialect.keys(shape.properties)
        properties, required = {}, []
        for name, choice in shape.properties.items():
            key, is_required = keys[name], name in shape.required
            if key != name:
                self.renamed.add(f"{name!r} to {key}")
            or_null = self.dialect.all_required and not is_required
            is_typed = all(option.shape.kind for option in choice.options)  # If not, `_shape` says so.
            if or_null and is_typed and not null_means_absent(choice):
                # In an update, null often clears a field that leaving out would keep.
                raise NotStrict(f"{_path_text((*path, name))} can be null or left out, which may differ")
            properties[key] = self._choice(choice, (*path, name), or_null=or_null)
            if is_required and self._cannot_be_required(properties[key]):
                properties[key] = self._with_keywords(properties[key], {"required": True})
            elif is_required or or_null:
                required.append(key)
        if required or self.dialect.all_required:
            return {"properties": properties, "required": required}
        return {"properties": properties}

    def _additional_properties(self, shape: Shape, path: Path) -> Json:
        additional = shape.additional
        if additional and additional.options:
            if self.dialect.strict:
                raise NotStrict(f"{_path_text(path)} takes any keys")
            values = self._choice(additional, (*path, ""))
            return {"additionalProperties": values or True}  # `true` is the usual way to write `{}` here.
        if self.dialect.strict and not additional and not shape.properties:
            is_tool_without_parameters = not path and any("properties" in part for part in shape.parts)
            if not is_tool_without_parameters:
                raise NotStrict(f"{_path_text(path)} takes any keys")
        return {"additionalProperties": False} if additional or self.dialect.strict else {}

    def _cannot_be_required(self, node: Json) -> bool:
        if self.dialect.allows_required_recursion or not self.in_definitions:
            return False
        return self.is_recursive and has_reference(node)

    def _with_keywords(self, node: Json, keywords: Json) -> Json:
        """Return a node with keywords added. Those that the dialect lacks are appended to its description."""
        if not keywords:
            return node
        added: Json = {}
        sentences = [keywords.get("description"), node.get("description")]
        for keyword, value in keywords.items():
            if keyword == "description" or (keyword == "default" and value is None):
                continue
            if keyword == "title" or (_is_simple(keyword, value) and self.dialect.accepts(keyword, value)):
                added[keyword] = value
                continue
            sentences.append(f"({keyword}: {preview(value, 500)})")
            if keyword not in _ANNOTATIONS:
                self.described.add(keyword)
        if any(sentences):
            added["description"] = " ".join(dict.fromkeys(filter(None, sentences)))
        if added and reference_of(node):
            return {"anyOf": [node]} | added  # Neither OpenAI nor Gemini takes a keyword beside a reference.
        return node | added


def null_means_absent(choice: Choice) -> bool:
    """Return whether null in an optional property can only mean that the property is left out."""
    defaults_to_null = "default" in choice.notes and choice.notes["default"] is None
    return defaults_to_null or not choice.takes("null")


def _union(nodes: list[Json]) -> Json:
    """Return the shortest schema for the values that fit any of the nodes."""
    if len(nodes) > 1:
        nodes = list({to_text(node): node for node in nodes}.values())
    if len(nodes) == 1:
        return nodes[0]
    first = nodes[0]
    if nodes[1:] == [{"type": "null"}] and first.get("type") in _SCALARS and "enum" not in first:
        return first | {"type": [first["type"], "null"]}
    return {"anyOf": nodes}


def _is_simple(keyword: str, value: Any) -> bool:
    """Return whether a keyword can be copied as it is, since it holds no schema and names no key."""
    if keyword == "enum":
        return not any(type_of(member) in ("object", "array") for member in value)
    return keyword in _SIMPLE_KEYWORDS


def _identifier(name: str) -> str:
    words = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
    if not words[:1].isalpha():
        words = f"_{words}"
    return words[:MAX_LENGTH]


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text)).lower()


def _path_text(path: Path) -> str:
    if not path:
        return "it"
    return repr("".join(f".{step}" if step else "[]" for step in path).removeprefix("."))
