"""This module writes any schema in a provider's dialect. Unsupported keywords go into descriptions."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain
from typing import Any

from msgspec import Struct

from ferrule.core.data import Json, has_cycle, preview, to_text
from ferrule.core.names import MAX_LENGTH, distinct_name
from ferrule.core.schema.refs import has_reference, reference_to
from ferrule.providers.shapes import BOUNDS, Option, Reader, Shape, Slot, type_of

MAX_INLINE_DEPTH = 16
MAX_REPEATED_ENUM = 16
COMMON_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid")
"""Every provider's strict mode accepts these formats."""
_ANNOTATIONS = ("default", "examples", "deprecated")


class NotStrict(Exception):
    """NotStrict says why a schema cannot be made strict without restricting what the tool accepts."""


class Dialect(Struct, frozen=True, eq=False):
    """A Dialect describes what a provider accepts in a schema."""

    keeps: Callable[[str, Any], bool]
    """This function returns whether the provider accepts a keyword with a given value."""
    legal_key: re.Pattern[str] = re.compile(".*", re.DOTALL)
    strict: bool = False
    """In a strict dialect, objects are closed and every value has a type."""
    all_required: bool = False
    """If this is set, an optional property is written as required, and null stands for leaving it out."""
    loops: bool = True
    required_loops: bool = True
    """If this is set, a recursive schema may refer back to itself through required properties."""

    def keys(self, names: Iterable[str]) -> dict[str, str]:
        """Return the key that a model sees for each property of one object."""
        keys = {name: name for name in names}
        taken = set(keys)
        for name in [name for name in keys if not self.legal_key.fullmatch(name)]:
            key = _identifier(name)
            keys[name] = distinct_name(key, name) if key in taken else key
            taken.add(keys[name])
        return keys


def _identifier(name: str) -> str:
    words = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
    return (words if words[:1].isalpha() else f"_{words}")[:MAX_LENGTH]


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
    def __init__(self, root: Shape, dialect: Dialect) -> None:
        self.root, self.dialect = root, dialect
        self.described: set[str] = set()
        self.renamed: set[str] = set()
        self.names: dict[Shape, str] = {}
        self.defined: list[Shape] = []
        self.in_definitions = False
        self.graph = root.graph()
        self.uses = Counter(chain([root], *self.graph.values()))

    @cached_property
    def is_recursive(self) -> bool:
        return has_cycle(self.graph)

    def document(self) -> Json:
        if not self.dialect.loops and self.is_recursive:
            raise NotStrict("it is recursive")
        written = {"type": "object", "properties": {}} | self._body(self.root, ())
        self.in_definitions = True
        # The list grows while it is written, as definitions refer to more.
        definitions = {self.names[each]: self._body(each, (self.names[each],)) for each in self.defined}
        return written | {"$defs": definitions} if definitions else written

    def _slot(self, slot: Slot, path: tuple[str, ...], *, or_null: bool = False) -> Json:
        """Write a slot's schema. Each step of `path` is a key, or is empty for a list's or a map's items."""
        options = [self._option(each, path) for each in slot.options] + [{"type": "null"}] * or_null
        options = [*{to_text(each): each for each in options}.values()]
        if len(options) == 2 and options[1] == {"type": "null"} and _is_plain(options[0]):
            options = [options[0] | {"type": [options[0]["type"], "null"]}]
        notes = dict(slot.notes)
        if path and _letters(notes.get("title", "")) == _letters(path[-1]):
            notes.pop("title", None)
        return self._noted(options[0] if len(options) == 1 else {"anyOf": options}, notes)

    def _option(self, option: Option, path: tuple[str, ...]) -> Json:
        shape = option.shape
        is_bulky = shape.properties or len(shape.keywords.get("enum", ())) > MAX_REPEATED_ENUM
        is_bulky = is_bulky or any(self.graph[child] for child in self.graph[shape])
        if not is_bulky or (self.uses[shape] == 1 and len(path) < MAX_INLINE_DEPTH):
            return self._noted(self._body(shape, path), option.notes)
        if shape not in self.names:
            self.defined.append(shape)
            self.names[shape] = f"{_identifier(shape.name)}_{len(self.defined)}"
        return self._noted({"$ref": reference_to(self.names[shape])}, option.notes)

    def _body(self, shape: Shape, path: tuple[str, ...]) -> Json:
        if shape.kind is None and self.dialect.strict:
            raise NotStrict(f"{_spell(path)} takes any value")
        node: Json = {"type": shape.kind} if shape.kind else {}
        if shape.kind == "object":
            node |= self._object(shape, path)
        elif shape.items and shape.items.options:
            node["items"] = self._slot(shape.items, (*path, ""))
        elif shape.items:
            node = self._noted(node | {"items": {"type": "null"}}, {"maxItems": 0})
        return self._noted(node, shape.keywords)

    def _object(self, shape: Shape, path: tuple[str, ...]) -> Json:
        keys, properties, required = self.dialect.keys(shape.properties), {}, []
        for name, slot in shape.properties.items():
            key, is_optional = keys[name], name not in shape.required
            if key != name:
                self.renamed.add(f"{name!r} to {key}")
            or_null = is_optional and self.dialect.all_required
            if or_null and not null_is_absence(slot) and all(each.shape.kind for each in slot.options):
                # In an update, null often clears a field that leaving out would keep.
                raise NotStrict(f"{_spell((*path, name))} can be null or left out, which may differ")
            properties[key] = self._slot(slot, (*path, name), or_null=or_null)
            if not is_optional and self._may_loop(properties[key]):
                properties[key] = self._noted(properties[key], {"required": True})
            elif or_null or not is_optional:
                required.append(key)
        node: Json = {"properties": properties}
        if required or self.dialect.all_required:
            node["required"] = required
        others = shape.others
        takes_nothing = not path and any("properties" in part for part in shape.parts)
        if self.dialect.strict and (others.options if others else not (properties or takes_nothing)):
            raise NotStrict(f"{_spell(path)} takes any keys")
        if others and others.options:
            node["additionalProperties"] = self._slot(others, (*path, "")) or True
        elif others or self.dialect.strict:
            node["additionalProperties"] = False
        return node

    def _may_loop(self, node: Json) -> bool:
        is_barred = self.in_definitions and not self.dialect.required_loops
        return is_barred and self.is_recursive and has_reference(node)

    def _noted(self, node: Json, keywords: Json) -> Json:
        """Return a node with keywords added. Those that the dialect lacks are appended to its description."""
        kept: Json = {}
        said = [keywords.get("description", ""), node.get("description", "")]
        for keyword, value in keywords.items():
            if keyword == "description" or (keyword == "default" and value is None):
                continue
            if keyword == "title" or (_is_writable(keyword, value) and self.dialect.keeps(keyword, value)):
                kept[keyword] = value
            else:
                said.append(f"({keyword}: {preview(value, 500)})")
                self.described.update([keyword] if keyword not in _ANNOTATIONS else ())
        if any(said):
            kept["description"] = " ".join(dict.fromkeys(filter(None, said)))
        # Neither OpenAI nor Gemini takes a keyword beside a reference.
        return ({"anyOf": [node]} if kept and "$ref" in node else node) | kept


def null_is_absence(slot: Slot) -> bool:
    """Return whether null in an optional property can only mean that the property is left out."""
    return not slot.takes("null") or slot.notes.get("default", ...) is None


def _is_writable(keyword: str, value: Any) -> bool:
    if keyword == "enum":
        return not any(type_of(each) in ("object", "array") for each in value)
    return keyword in _ANNOTATIONS or any(keyword in each for each in BOUNDS.values())


def _is_plain(node: Json) -> bool:
    return node.get("type") in ("string", "integer", "number", "boolean") and "enum" not in node


def _letters(text: str) -> str:
    return "".join(filter(str.isalnum, text)).lower()


def _spell(path: tuple[str, ...]) -> str:
    return repr("".join(f".{step}" if step else "[]" for step in path).removeprefix(".")) if path else "it"
