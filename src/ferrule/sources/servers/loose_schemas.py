"""This module checks arguments no more strictly than the server that wrote the schema would."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

from ferrule.core.data import Json, as_table
from ferrule.core.schema.keywords import compile_schema
from ferrule.core.schema.patterns import compiles, map_patterns
from ferrule.core.schema.refs import reference_of, target_of
from ferrule.core.schema.validation import Validator

MAX_DROPPED = 200
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties", "contains"),
    *("allOf", "anyOf", "oneOf", "then", "else"),
)


def loose_validator(schema: Json) -> Validator:
    """Return a validator for as much of a schema as is valid. The server checks the rest itself."""
    import jsonschema_rs

    schema = deepcopy(map_patterns(lambda pattern: pattern if compiles(pattern) else "", schema))
    _loosen(schema, schema)
    for _ in range(MAX_DROPPED):
        try:
            compile_schema(schema)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            has_dropped = _drop_keyword(schema, list(getattr(error, "instance_path", ())))
            if not has_dropped and schema.pop("$schema", None) is None:
                break
        else:
            return Validator(schema)
    return Validator({"type": "object"})


def _loosen(node: Any, root: Json) -> None:
    """Let a field that has a default be left out, and remove references that have no target."""
    if isinstance(node, list):
        for branch in node:
            _loosen(branch, root)
    if not isinstance(node, dict):
        return
    if reference_of(node) is not None and target_of(node, root) is None:
        del node["$ref"]
    if isinstance(node.get("required"), list):
        fields = as_table(node.get("properties")).items()
        defaulted = [name for name, field in fields if "default" in as_table(field)]
        node["required"] = [name for name in node["required"] if name not in defaulted]
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")  # Loosened branches may overlap, which `oneOf` would refuse.
    for keyword in _SCHEMAS:
        _loosen(node.get(keyword), root)
    for keyword in _SCHEMAS_BY_NAME:
        _loosen(list(as_table(node.get(keyword)).values()), root)


def _drop_keyword(schema: Json, path: list[Any]) -> bool:
    """Remove the innermost keyword on the path to a fault. Return whether there was one."""
    innermost: tuple[Json, str] | None = None
    node: Any = schema
    with suppress(LookupError, TypeError):
        for step in path:
            parent, node = node, node[step]
            if isinstance(parent, dict):
                innermost = parent, step
    if innermost is None:
        return False
    owner, keyword = innermost
    del owner[keyword]
    return True
