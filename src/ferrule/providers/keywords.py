"""Classify JSON Schema's keywords, and find the types and values that several schemas allow at once."""

from collections.abc import Iterable
from typing import Any

from msgspec import json

from ferrule.core.data import Json

_NUMBER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
BOUNDS: dict[str | None, dict[str, tuple[type, ...]]] = {
    "string": {"minLength": (int,), "maxLength": (int,), "pattern": (str,), "format": (str,)},
    "number": dict.fromkeys(_NUMBER_BOUNDS, (int, float)),
    "integer": dict.fromkeys(_NUMBER_BOUNDS, (int, float)),
    "array": {"minItems": (int,), "maxItems": (int,), "uniqueItems": (bool,)},
    "object": {"minProperties": (int,), "maxProperties": (int,)},
}
"""BOUNDS gives the keywords that constrain each JSON type, and the Python types of their values."""

# These keywords hold schemas or name keys, so they are only ever exported as part of a description.
DESCRIBED_ONLY = {"not", "if", "then", "else", "contains", "prefixItems", "patternProperties"}
DESCRIBED_ONLY |= {"propertyNames", "dependencies", "dependentRequired", "dependentSchemas"}
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties", "patternProperties"}
_ARRAY_KEYWORDS = {"items", "prefixItems"}
VALUE_CONSTRAINTS = {"enum", "const"}.union(DESCRIBED_ONLY, *BOUNDS.values())
CONSTRAINTS = {"type"} | VALUE_CONSTRAINTS | _OBJECT_KEYWORDS | _ARRAY_KEYWORDS
COMBINATORS = {"$ref", "allOf", "anyOf", "oneOf"}
ANNOTATIONS = {"title": str, "description": str, "default": object, "examples": list, "deprecated": bool}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_TYPE_NAMES = (*_TYPES.values(), "null")


def type_of(value: Any) -> str:
    return _TYPES.get(type(value), "null")


def allowed_values(parts: list[Json]) -> list[Any] | None:
    """Return the values that every `enum` and `const` allows, or None if the parts have neither."""
    lists = [[part["const"]] for part in parts if "const" in part]
    lists += [part["enum"] for part in parts if isinstance(part.get("enum"), list)]
    if not lists:
        return None
    values, *others = lists
    for other in others:
        allowed = set(map(_hashable, other))
        values = [value for value in values if _hashable(value) in allowed]
    return values


def _hashable(value: Any) -> Any:
    return json.encode(value, order="sorted") if isinstance(value, dict | list) else value


def allowed_kinds(parts: list[Json]) -> Iterable[str | None]:
    """Return the types that all parts allow, or else the one that their keywords imply. None means any."""
    if len(parts) == 1:  # Nearly every schema states just one type.
        [part] = parts
        if part.get("type") in _TYPE_NAMES and "enum" not in part and "const" not in part:
            return [part["type"]]
    type_lists = []
    for part in parts:
        stated = part["type"] if isinstance(part.get("type"), list) else [part.get("type")]
        known = [kind for kind in stated if kind in _TYPE_NAMES]
        if known:
            type_lists.append(known)
    values = allowed_values(parts)
    if values is not None:
        type_lists.append([type_of(value) for value in values])
    if not type_lists:
        return [_implied_kind(parts)]
    kinds = list(dict.fromkeys(kind for type_list in type_lists for kind in type_list))
    for type_list in type_lists:
        allowed = {*type_list, "integer"} if "number" in type_list else set(type_list)
        kinds = [kind for kind in kinds if kind in allowed]
    if "number" in kinds and "integer" in kinds:
        kinds.remove("integer")
    return kinds


def _implied_kind(parts: list[Json]) -> str | None:
    keywords = {keyword for part in parts for keyword in part}
    if keywords & _OBJECT_KEYWORDS:
        return "object"
    return "array" if keywords & _ARRAY_KEYWORDS else None
