"""This module reads any JSON Schema into a graph that has no `$ref`, `allOf` or nested union."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any
from urllib.parse import unquote

from msgspec import Struct, json

from ferrule.core.data import Json
from ferrule.core.schema.refs import definition_name, referred

MAX_OPTIONS = 256
MAX_SHAPES = 20_000

_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
BOUNDS: dict[str | None, dict[str, tuple[type, ...]]] = {
    "string": {"minLength": (int,), "maxLength": (int,), "pattern": (str,), "format": (str,)},
    "number": dict.fromkeys(_NUMBERS, (int, float)),
    "integer": dict.fromkeys(_NUMBERS, (int, float)),
    "array": {"minItems": (int,), "maxItems": (int,), "uniqueItems": (bool,)},
    "object": {"minProperties": (int,), "maxProperties": (int,)},
}
"""BOUNDS gives the keywords that constrain each JSON type, and the Python types of their values."""

# These keywords hold schemas or name keys, so they are only ever exported as part of a description.
_INTRICATE = {"not", "if", "then", "else", "contains", "prefixItems", "patternProperties", "propertyNames"}
_INTRICATE |= {"dependencies", "dependentRequired", "dependentSchemas"}
_OF_OBJECTS = {"properties", "required", "additionalProperties", "patternProperties"}
_OF_ARRAYS = {"items", "prefixItems"}
_CONSTRAINING = {"type", "enum", "const"}.union(_OF_OBJECTS, _OF_ARRAYS, _INTRICATE, *BOUNDS.values())
_NOTES = {"title": str, "description": str, "default": object, "examples": list, "deprecated": bool}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_TYPE_NAMES = (*_TYPES.values(), "null")

Unions = list[list[Any]]


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


class Option(Struct):
    shape: "Shape"
    notes: Json = {}


class Slot(Struct):
    """A Slot is a place for a value that has one of the options' shapes. With no options, no value fits."""

    options: list[Option]
    notes: Json = {}

    @property
    def description(self) -> str:
        notes = (self.notes, *(each.notes for each in self.options))
        return next((each["description"] for each in notes if each.get("description")), "")

    def takes(self, kind: str) -> bool:
        return any(each.shape.takes(kind) for each in self.options)


def either(slots: Iterable[Slot]) -> Slot:
    slots = list(slots)
    options = {option.shape: option for slot in slots for option in slot.options}
    return Slot(
        [*options.values()], {key: value for slot in slots[::-1] for key, value in slot.notes.items()}
    )


class Shape:
    """A Shape is the set of values of one type that satisfy several schemas at once.

    A `kind` of None allows any type. Properties and items are read lazily.
    """

    def __init__(self, reader: "Reader", kind: str | None, parts: list[Json]) -> None:
        self.reader, self.kind, self.parts = reader, kind, parts
        self.name = next((reader.names[id(part)] for part in parts if id(part) in reader.names), "shared")

    def takes(self, kind: str) -> bool:
        return self.kind in (None, kind) or (self.kind, kind) == ("number", "integer")

    def _all(self, keyword: str, *types: type) -> list[Any]:
        return [part[keyword] for part in self.parts if type(part.get(keyword)) in types]

    @cached_property
    def keywords(self) -> Json:
        """Return the shape's constraints, apart from its type, properties and items."""
        found = {key: value for part in self.parts for key, value in part.items() if key in _INTRICATE}
        bounds = BOUNDS.get(self.kind, {})
        for keyword in (key for part in self.parts for key in part if key in bounds):
            if values := self._all(keyword, *bounds[keyword]):
                found[keyword] = min(values) if "max" in keyword.lower() else max(values)
        if (allowed := _enum(self.parts)) is not None and self.kind != "null":
            found["enum"] = [each for each in allowed if self.takes(type_of(each))]
        if self.kind == "array" and (tuples := self._all("items", list)):
            found["prefixItems"] = tuples[0]
        return found

    @cached_property
    def required(self) -> set[str]:
        return {name for names in self._all("required", list) for name in names if isinstance(name, str)}

    @cached_property
    def properties(self) -> dict[str, Slot]:
        if self.kind != "object":
            return {}
        schemas: dict[str, list[Any]] = {}
        for listed in self._all("properties", dict):
            for name, schema in listed.items():
                schemas.setdefault(name, []).append(schema)
        for name in sorted(self.required - schemas.keys()):
            schemas[name] = self._all("additionalProperties", dict)
        slots = {name: self.reader.slot(each) for name, each in schemas.items()}
        self.reader.losses.update(f"no value fits {name!r}" for name in slots if not slots[name].options)
        return {name: slot for name, slot in slots.items() if slot.options}

    @cached_property
    def others(self) -> Slot | None:
        """Return the slot for the values of undeclared keys, or None if the schema does not say."""
        if self.kind != "object":
            return None
        stated = self._all("additionalProperties", dict, bool) or self._all("unevaluatedProperties", bool)
        slots = [self.reader.slot(stated)] if stated else []
        slots += [
            self.reader.slot([each]) for by in self._all("patternProperties", dict) for each in by.values()
        ]
        return either(slots) if slots else None

    @cached_property
    def items(self) -> Slot | None:
        if self.kind != "array":
            return None
        rest, first = self._all("items", dict, bool), self.keywords.get("prefixItems")
        slots = [self.reader.slot([each]) for each in first] if isinstance(first, list) else []
        return either([*slots, self.reader.slot(rest)] if rest or not slots else slots)

    def graph(self) -> dict["Shape", list["Shape"]]:
        """Return a map from this shape, and from every shape within it, to the shapes directly inside."""
        graph: dict[Shape, list[Shape]] = {}
        reached = [self]
        for shape in reached:
            if shape not in graph:
                slots = filter(None, (*shape.properties.values(), shape.others, shape.items))
                graph[shape] = [option.shape for slot in slots for option in slot.options]
                reached += graph[shape]
        return graph


class Reader:
    """A Reader reads one schema. The same parts give the same `Shape`, so recursion becomes a cycle."""

    def __init__(self, schema: Json) -> None:
        self.schema = schema
        self.names: dict[int, str] = {}
        self.losses: set[str] = set()
        self._shapes: dict[tuple[Any, ...], Shape] = {}

    def root(self) -> Shape:
        """Return the arguments as one object shape, since no provider takes a union at the root."""
        shapes = [each.shape for each in self.slot([self.schema]).options if each.shape.kind == "object"]
        if len(shapes) == 1:
            return shapes[0]
        self.losses.add("the alternatives at its root are merged")
        merged = Shape(self, "object", [])
        names = dict.fromkeys(name for shape in shapes for name in shape.properties)
        merged.properties = {
            name: either(shape.properties[name] for shape in shapes if name in shape.properties)
            for name in names
        }
        merged.required = {name for name in names if all(name in shape.required for shape in shapes)}
        others = [shape.others for shape in shapes if shape.others]
        merged.others = either(others) if others else None
        merged.keywords = {"anyOf": [{"required": sorted(shape.required)} for shape in shapes]}
        return merged

    def slot(self, schemas: list[Any]) -> Slot:
        """Return the slot for the values that satisfy all of the schemas."""
        parts, unions, notes = self._gather(schemas)
        # One long union is no larger than its schema. Only combinations of unions need a limit.
        most = MAX_OPTIONS + sum(map(len, unions))
        tried = list(islice(self._choices(parts, unions, {}, []), most + 1))
        choices = [each for each in tried if each]
        if len(tried) > most or len(self._shapes) > MAX_SHAPES:
            self.losses.add("a part is too large to spell out")
            choices = [([], {})]
        options = {
            shape: Option(shape, own)
            for parts, own in choices
            for shape in (self._shape(kind, parts) for kind in _kinds(parts))
        }
        return Slot([*options.values()], notes)

    def _gather(self, schemas: list[Any]) -> tuple[list[Json], Unions, Json]:
        """Follow `$ref` and `allOf`, and return the constraining parts, the unions and the annotations."""
        parts: list[Json] = []
        unions: Unions = []
        notes: Json = {}
        pending, seen = list(schemas), set()
        for node in pending:
            if node is False:
                unions.append([])
            if not isinstance(node, dict) or id(node) in seen:
                continue
            seen.add(id(node))
            notes = {key: node[key] for key in node if isinstance(node[key], _NOTES.get(key, ()))} | notes
            if not _CONSTRAINING.isdisjoint(node):
                parts.append(node)
            unions += [node[key] for key in ("anyOf", "oneOf") if isinstance(node.get(key), list)]
            if isinstance(node.get("$ref"), str):
                pending.append(self._resolve(node["$ref"]))
            if isinstance(node.get("allOf"), list):
                pending += node["allOf"]
        return parts, unions, notes

    def _choices(
        self, parts: list[Json], unions: Unions, notes: Json, made: list[int]
    ) -> Iterator[tuple[list[Json], Json] | None]:
        """Yield each way to take one branch of every union. A dead end yields None, so it is counted too."""
        unions = [each for each in unions if id(each) not in made]  # A branch may name its base's union.
        if not all(unions):
            yield None
            return
        if not unions or len(made) > 64:
            yield [*{id(part): part for part in parts}.values()], notes
            return
        for branch in unions[0]:
            more, inner, own = self._gather([branch])
            yield from self._choices(parts + more, unions[1:] + inner, notes | own, [*made, id(unions[0])])

    def _shape(self, kind: str | None, parts: list[Json]) -> Shape:
        key = (kind, *sorted(map(id, parts)))
        if key not in self._shapes:
            self._shapes[key] = Shape(self, kind, parts)
        return self._shapes[key]

    def _resolve(self, reference: str) -> Any:
        node = referred(self.schema, reference)
        if node is None:
            self.losses.add(f"the reference {reference[:100]!r} is not followed")
            return True
        self.names[id(node)] = "root" if reference == "#" else definition_name(unquote(reference))
        return node


def _enum(parts: list[Json]) -> list[Any] | None:
    lists = [[part["const"]] for part in parts if "const" in part]
    lists += [part["enum"] for part in parts if isinstance(part.get("enum"), list)]
    if not lists:
        return None
    others = [set(map(_hashable, each)) for each in lists[1:]]
    return [value for value in lists[0] if all(_hashable(value) in each for each in others)]


def _hashable(value: Any) -> Any:
    return json.encode(value, order="sorted") if isinstance(value, dict | list) else value


def _kinds(parts: list[Json]) -> list[str | None]:
    """Return the types that all parts allow, or else the one that their keywords imply. None means any."""
    stated = [each if isinstance(each, list) else [each] for each in (part.get("type") for part in parts)]
    stated = [known for each in stated if (known := [kind for kind in each if kind in _TYPE_NAMES])]
    if (values := _enum(parts)) is not None:
        stated.append([type_of(value) for value in values])
    if not stated:
        keywords = {keyword for part in parts for keyword in part}
        return ["object" if keywords & _OF_OBJECTS else "array" if keywords & _OF_ARRAYS else None]
    named = dict.fromkeys(kind for each in stated for kind in each)
    kinds = [
        kind
        for kind in named
        if all(kind in each or (kind == "integer" and "number" in each) for each in stated)
    ]
    return [kind for kind in kinds if kind != "integer" or "number" not in kinds]
