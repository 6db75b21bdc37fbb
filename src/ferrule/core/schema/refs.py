"""This module reads, writes and follows `$ref` within one JSON Schema."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from ferrule.core.data import Json, has_cycle, to_text

_REFERENCE = re.compile(r'"\$ref":"(?:[^"]*/)?([^"/]+)"')


def at_pointer(node: Any, steps: Iterable[str]) -> Any:
    """Return where the steps of a JSON Pointer lead. Raises `LookupError`, `TypeError` or `ValueError`."""
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        node = node[int(key) if isinstance(node, list) else key]
    return node


def referred(schema: Json, reference: str) -> Any:
    """Return what a `$ref` within a schema leads to, or None."""
    address, *steps = unquote(reference).split("/")
    try:
        return at_pointer(schema, steps) if address == "#" else None
    except (LookupError, TypeError, ValueError):
        return None


def definition_name(reference: str) -> str:
    """Return the last step of a reference, such as `Pet` for `#/$defs/Pet`."""
    return reference.rpartition("/")[2]


def reference_to(name: str) -> str:
    """Return the reference to a definition in `$defs`. The name must need no escaping."""
    return f"#/$defs/{name}"


def with_target(node: Json, target: Json) -> Json:
    """Return a node with a target in place of its `$ref`. The node's own keywords override the target's."""
    return target | {keyword: value for keyword, value in node.items() if keyword != "$ref"}


def with_definition(node: Json, definitions: Json) -> Json:
    """Return a node with the definition that its `$ref` names in place of that `$ref`."""
    return with_target(node, definitions[definition_name(node["$ref"])])


def has_reference(node: Any) -> bool:
    """Return whether `$ref` occurs anywhere within a part of a schema."""
    return '"$ref"' in to_text(node)


def has_recursive_union(schema: Json) -> bool:
    """Return whether a schema has a union and definitions that refer to each other in a cycle."""
    whole = to_text(schema)
    if '"anyOf"' not in whole and '"oneOf"' not in whole:
        return False
    definitions = schema.get("$defs") or schema.get("definitions") or {}
    texts = {name: to_text(definition) for name, definition in definitions.items()} | {"#": whole}
    return has_cycle({name: set(_REFERENCE.findall(text)) for name, text in texts.items()})
