"""Read any JSON Schema into a graph of shapes that has no `$ref`, `allOf` or nested union."""

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from msgspec import Struct

from ferrule.core.data import Json
from ferrule.core.schema.refs import definition_name, reference_of, resolve_local
from ferrule.providers.keywords import (
    ANNOTATIONS,
    BOUNDS,
    COMBINATORS,
    CONSTRAINTS,
    DESCRIBED_ONLY,
    VALUE_CONSTRAINTS,
    allowed_kinds,
    allowed_values,
    type_of,
)

MAX_OPTIONS = 256
MAX_SHAPES = 20_000
MAX_UNION_DEPTH = 64


class Option(Struct):
    """An Option is one branch of a union. Its `notes` are annotations, such as a description."""

    shape: "Shape"
    notes: Json = {}


class Choice(Struct):
    """A Choice lists the shapes that a property or an item may have. With no options, no value fits."""

    options: list[Option]
    notes: Json = {}

    @property
    def description(self) -> str:
        for notes in (self.notes, *(option.notes for option in self.options)):
            if notes.get("description"):
                return str(notes["description"])
        return ""

    def takes(self, kind: str) -> bool:
        return any(option.shape.takes(kind) for option in self.options)


def _any_of(choices: list[Choice]) -> Choice:
    """Return a choice with the options of all. Where their annotations differ, the first one's hold."""
    if len(choices) == 1:
        return choices[0]
    options = {option.shape: option for choice in choices for option in choice.options}
    notes: Json = {}
    for choice in reversed(choices):
        notes |= choice.notes
    return Choice(list(options.values()), notes)


class Shape:
    """A Shape is the set of values of one type that satisfy several schemas, its `parts`, at once.

    A `kind` of None allows any type. Properties and items are read lazily, since a schema may be recursive.
    """

    def __init__(self, reader: "Reader", kind: str | None, parts: list[Json]) -> None:
        self.reader = reader
        self.kind = kind
        self.parts = parts
        self.keywords = self._read_keywords()
        """These are the constraints other than the type, the properties and the items."""

    @property
    def name(self) -> str:
        """Return the name of the definition that the shape comes from."""
        names = self.reader.names
        return next((names[id(part)] for part in self.parts if id(part) in names), "shared")

    def takes(self, kind: str) -> bool:
        return self.kind in (None, kind) or (self.kind == "number" and kind == "integer")

    def _values(self, keyword: str, *types: type) -> list[Any]:
        """Return each part's value for a keyword, skipping values of the wrong type."""
        return [part[keyword] for part in self.parts if type(part.get(keyword)) in types]

    def _read_keywords(self) -> Json:
        keywords: Json = {}
        if not all(map(VALUE_CONSTRAINTS.isdisjoint, self.parts)):
            bounds = BOUNDS.get(self.kind, {})
            for part in self.parts:
                keywords |= {key: value for key, value in part.items() if key in DESCRIBED_ONLY}
            for keyword in (key for part in self.parts for key in part if key in bounds):
                values = self._values(keyword, *bounds[keyword])
                if values:  # Of several bounds, the tightest holds.
                    keywords[keyword] = min(values) if "max" in keyword.lower() else max(values)
            allowed = allowed_values(self.parts)
            if allowed is not None and self.kind != "null":
                keywords["enum"] = [value for value in allowed if self.takes(type_of(value))]
        if self.kind == "array":
            tuples = self._values("items", list)  # Older drafts write `prefixItems` this way.
            if tuples:
                keywords["prefixItems"] = tuples[0]
        return keywords

    @cached_property
    def required(self) -> set[str]:
        return {name for names in self._values("required", list) for name in names if isinstance(name, str)}

    @cached_property
    def properties(self) -> dict[str, Choice]:
        if self.kind != "object":
            return {}
        schemas: dict[str, list[Any]] = {}
        for declared in self._values("properties", dict):
            for name, schema in declared.items():
                schemas.setdefault(name, []).append(schema)
        for name in sorted(self.required - schemas.keys()):
            schemas[name] = self._values("additionalProperties", dict)
        properties = {}
        for name in schemas:
            choice = self.reader.choice(schemas[name])
            if choice.options:
                properties[name] = choice
            else:
                self.reader.losses.add(f"no value fits {name!r}")
        return properties

    @cached_property
    def additional(self) -> Choice | None:
        """Return the choice for the values of undeclared keys, or None if the schema does not say."""
        if self.kind != "object":
            return None
        stated = self._values("additionalProperties", dict, bool)
        if not stated:
            stated = self._values("unevaluatedProperties", bool)
        choices = [self.reader.choice(stated)] if stated else []
        for by_pattern in self._values("patternProperties", dict):
            choices += [self.reader.choice([schema]) for schema in by_pattern.values()]
        return _any_of(choices) if choices else None

    @cached_property
    def items(self) -> Choice | None:
        if self.kind != "array":
            return None
        prefix, rest = self.keywords.get("prefixItems"), self._values("items", dict, bool)
        choices = [self.reader.choice([schema]) for schema in prefix] if isinstance(prefix, list) else []
        if rest or not choices:
            choices.append(self.reader.choice(rest))
        return _any_of(choices)

    def children(self) -> list["Shape"]:
        """Return the shapes of the properties or items."""
        if self.kind == "object":
            choices = [*self.properties.values(), self.additional]
        elif self.kind == "array":
            choices = [self.items]
        else:
            return []
        return [option.shape for choice in choices if choice for option in choice.options]

    def graph(self) -> dict["Shape", list["Shape"]]:
        """Return a map from this shape, and from every shape within it, to its children."""
        graph: dict[Shape, list[Shape]] = {}
        reached = [self]
        for shape in reached:
            if shape not in graph:
                graph[shape] = shape.children()
                reached += graph[shape]
        return graph


class _Flattened(NamedTuple):
    """A _Flattened holds what some schemas say once `$ref` and `allOf` are followed."""

    parts: list[Json]
    unions: list[list[Any]]
    notes: Json


class Reader:
    """A Reader reads one schema. The same parts give the same `Shape`, so recursion becomes a cycle."""

    def __init__(self, schema: Json) -> None:
        self.schema = schema
        self.names: dict[int, str] = {}
        """This maps the `id` of each target of a reference to its name."""
        self.losses: set[str] = set()
        """These say what the shapes leave out of the schema."""
        self._shapes: dict[tuple[Any, ...], Shape] = {}

    def root(self) -> Shape:
        """Return the arguments as one object shape, since no provider takes a union at the root."""
        options = self.choice([self.schema]).options
        shapes = [option.shape for option in options if option.shape.kind == "object"]
        if len(shapes) == 1:
            return shapes[0]
        self.losses.add("the alternatives at its root are merged")
        merged = Shape(self, "object", [])
        names = dict.fromkeys(name for shape in shapes for name in shape.properties)
        merged.properties = {
            name: _any_of([shape.properties[name] for shape in shapes if name in shape.properties])
            for name in names
        }
        merged.required = {name for name in names if all(name in shape.required for shape in shapes)}
        additional = [shape.additional for shape in shapes if shape.additional]
        merged.additional = _any_of(additional) if additional else None
        merged.keywords = {"anyOf": [{"required": sorted(shape.required)} for shape in shapes]}
        return merged

    def choice(self, schemas: list[Any]) -> Choice:
        """Return the choice for the values that satisfy all of the schemas."""
        parts, unions, notes = self._flatten(schemas)
        if not unions and len(self._shapes) <= MAX_SHAPES:
            return Choice([Option(self._shape(kind, parts)) for kind in allowed_kinds(parts)], notes)
        # One long union is no larger than its schema. Only combinations of unions need a limit.
        limit = MAX_OPTIONS + sum(map(len, unions))
        combinations = list(islice(self._combinations(parts, unions, {}, []), limit + 1))
        if len(combinations) > limit or len(self._shapes) > MAX_SHAPES:
            self.losses.add("a part is too large to spell out")
            combinations = [([], {})]
        options = {}
        for branch_parts, branch_notes in filter(None, combinations):
            for kind in allowed_kinds(branch_parts):
                shape = self._shape(kind, branch_parts)
                options[shape] = Option(shape, branch_notes)
        return Choice(list(options.values()), notes)

    def _flatten(self, schemas: list[Any]) -> _Flattened:
        parts: list[Json] = []
        unions: list[list[Any]] = []
        notes: Json = {}
        pending, seen = list(schemas), set()
        for node in pending:
            if node is False:
                unions.append([])  # No value fits a union with no branches.
            if not isinstance(node, dict) or id(node) in seen:
                continue
            seen.add(id(node))
            for keyword, value in node.items():
                if keyword in ANNOTATIONS and isinstance(value, ANNOTATIONS[keyword]):
                    notes.setdefault(keyword, value)
            if not CONSTRAINTS.isdisjoint(node):
                parts.append(node)
            if COMBINATORS.isdisjoint(node):
                continue
            unions += [node[key] for key in ("anyOf", "oneOf") if isinstance(node.get(key), list)]
            reference = reference_of(node)
            if reference is not None:
                pending.append(self._target(reference))
            if isinstance(node.get("allOf"), list):
                pending += node["allOf"]
        return _Flattened(parts, unions, notes)

    def _combinations(
        self, parts: list[Json], unions: list[list[Any]], notes: Json, decided: list[int]
    ) -> Iterator[tuple[list[Json], Json] | None]:
        """Yield each way to take one branch of every union. A dead end yields None, so it is counted too."""
        # A branch may refer to its base, and so bring up a union that has been decided already.
        unions = [union for union in unions if id(union) not in decided]
        if [] in unions:
            yield None
        elif not unions or len(decided) > MAX_UNION_DEPTH:
            yield list({id(part): part for part in parts}.values()), notes
        else:
            union, *rest = unions
            for schema in union:
                branch = self._flatten([schema])
                yield from self._combinations(
                    parts + branch.parts, rest + branch.unions, notes | branch.notes, [*decided, id(union)]
                )

    def _shape(self, kind: str | None, parts: list[Json]) -> Shape:
        key = (kind, *sorted(map(id, parts)))
        if key not in self._shapes:
            self._shapes[key] = Shape(self, kind, parts)
        return self._shapes[key]

    def _target(self, reference: str) -> Any:
        """Return the schema that a reference leads to. One that leads nowhere allows any value."""
        target = resolve_local(self.schema, reference)
        if target is None:
            self.losses.add(f"the reference {reference[:100]!r} is not followed")
            return True
        self.names[id(target)] = "root" if target is self.schema else definition_name(reference)
        return target
