"""This module compiles a schema into a validator, either whole or one level at a time."""

from collections.abc import Callable
from typing import Any

from ferrule.core.data import Json, as_sequence
from ferrule.core.schema.patterns import map_patterns, with_any_letters
from ferrule.core.schema.refs import has_reference

# The walk in repair.py follows these keywords itself.
_DESCENDING = (
    *("$ref", "allOf", "anyOf", "oneOf", "if", "then", "else", "dependentSchemas"),
    *("properties", "patternProperties", "additionalProperties", "propertyNames"),
    *("items", "prefixItems", "additionalItems"),
)
# These keywords have no meaning once a subschema is taken out of its schema.
_CONTEXTUAL = (
    *("$id", "$defs", "definitions", "$dynamicRef", "$recursiveRef"),
    *("unevaluatedProperties", "unevaluatedItems"),
)


def compile_schema(schema: Json) -> Any:
    """Return jsonschema-rs's validator for a schema. Raises `ValueError` or its `ReferencingError`."""
    import jsonschema_rs

    # JSON Schema's drafts disagree on whether `format` is checked. Conversion to Python types checks it.
    # `mask` keeps the value, which may be huge, out of the library's messages.
    return jsonschema_rs.validator_for(
        map_patterns(with_any_letters, schema), offline=True, validate_formats=False, mask="the value"
    )


class LocalKeywords:
    """LocalKeywords check a value against one subschema, without the keywords that lead to further ones.

    They serve only to find and repair problems. The whole schema decides whether data is valid.
    """

    def __init__(self, subschema: Json, root: Json) -> None:
        self.types: list[str] = list(as_sequence(subschema.get("type", ())))
        self.choices: list[Any] = [subschema["const"]] if "const" in subschema else subschema.get("enum", [])
        dialect = {"$schema": root["$schema"]} if "$schema" in root else {}
        local = {
            keyword: value
            for keyword, value in subschema.items()
            if keyword not in _DESCENDING and keyword not in _CONTEXTUAL and not has_reference(value)
        }
        self.validator = compile_schema(dialect | local)
        self.has_type: Callable[[Any], bool]
        self.has_type = compile_schema(dialect | ({"type": self.types} if self.types else {})).is_valid
        self.key_patterns = [
            (compile_schema({"pattern": pattern}).is_valid, value_schema)
            for pattern, value_schema in subschema.get("patternProperties", {}).items()
        ]
