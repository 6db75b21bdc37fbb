"""Measure a strict schema in the terms of the providers' size limits."""

from collections import defaultdict

from ferrule.core.data import Json
from ferrule.core.schema.refs import reference_of, resolve_local
from ferrule.providers.schemas import NotStrict

MAX_LEVELS = 10
LONG_ENUM = 250

Size = dict[str, int]
"""A Size maps the name of each limit to a count."""


def measure(schema: Json) -> Size:
    """Return a schema's size. A definition counts at each use. Raises `NotStrict` if it is too deep."""
    size = defaultdict(int, tools=1)
    _Measurer(schema).add(schema, size, 0)
    return dict(size)


class _Measurer:
    def __init__(self, schema: Json) -> None:
        self._schema = schema
        self._definitions: dict[str, tuple[Size, int]] = {}

    def add(self, node: Json, size: Size, levels_above: int) -> int:
        """Add a node and its contents to a size. Return how many levels of objects and lists it has."""
        if reference := reference_of(node):
            definition_size, levels = self._definition(reference, levels_above)
            for limit, count in definition_size.items():
                size[limit] += count
            _require_depth(levels_above + levels)
            return levels
        _add_own_counts(node, size)
        own_level = 1 if node.get("type") in ("object", "array") else 0
        _require_depth(levels_above + own_level)
        children = [*node.get("properties", {}).values(), *node.get("anyOf", ())]
        if "items" in node:
            children.append(node["items"])
        levels_below = 0
        for child in children:
            levels_below = max(levels_below, self.add(child, size, levels_above + own_level))
        return own_level + levels_below

    def _definition(self, reference: str, levels_above: int) -> tuple[Size, int]:
        if reference not in self._definitions:
            self._definitions[reference] = {"characters": len(reference)}, 0  # This entry ends a cycle.
            size: Size = defaultdict(int)
            levels = self.add(resolve_local(self._schema, reference), size, levels_above)
            self._definitions[reference] = size, levels
        return self._definitions[reference]


def _require_depth(levels: int) -> None:
    if levels > MAX_LEVELS:
        raise NotStrict(f"it has more than {MAX_LEVELS} levels")


def _add_own_counts(node: Json, size: Size) -> None:
    if "anyOf" in node or isinstance(node.get("type"), list):
        size["union parameters"] += 1
    if "properties" in node:
        size["properties"] += len(node["properties"])
        size["optional parameters"] += len(node["properties"]) - len(node.get("required", ()))
        _add_literals(list(node["properties"]), size)
    if "enum" in node:
        values = [str(value) for value in node["enum"]]
        size["enum values"] += len(values)
        if len(values) > LONG_ENUM:
            size["characters in long enums"] += sum(map(len, values))
        _add_literals(values, size)


def _add_literals(literals: list[str], size: Size) -> None:
    text = "".join(literals)
    size["characters"] += len(text)
    # OpenAI refuses these characters in the literals of a strict schema.
    size["quotes or line breaks in names"] += text.count('"') + text.count("\n")
