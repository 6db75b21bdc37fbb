"""This module reads, writes and follows `$ref`, in a JSON Schema or an OpenAPI description."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from urllib.parse import unquote, urljoin

from ferrule.core.data import Json, as_table, has_cycle, to_text

_REFERENCE = re.compile(r'"\$ref":"(?:[^"]*/)?([^"/]+)"')


class BrokenReference(Exception):
    """A BrokenReference is a `$ref` that has no usable target."""


def reference_of(node: Any) -> str | None:
    """Return a node's `$ref`, or None. A property that is merely named `$ref` does not count."""
    reference = as_table(node).get("$ref")
    return reference if isinstance(reference, str) else None


def at_pointer(node: Any, steps: Iterable[str]) -> Any:
    """Return where the steps of a JSON Pointer lead. Raises `LookupError`, `TypeError` or `ValueError`."""
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        node = node[int(key) if isinstance(node, list) else key]
    return node


def resolve_local(schema: Json, reference: str) -> Any:
    """Return what a `$ref` within a schema leads to, or None."""
    address, *steps = unquote(reference).split("/")
    try:
        return at_pointer(schema, steps) if address == "#" else None
    except (LookupError, TypeError, ValueError):
        return None


def resolve(reference: str, read_document: Callable[[str], Any]) -> Any:
    """Return what a `$ref` leads to, in any document. Raises `BrokenReference`.

    `read_document` gets the part before the `#`, which is empty for the reference's own document.
    """
    address, _, pointer = reference.partition("#")
    document = read_document(address)
    if not pointer.strip("/"):
        return document
    try:
        return at_pointer(document, unquote(pointer).removeprefix("/").split("/"))
    except (LookupError, TypeError, ValueError):
        raise BrokenReference(f"$ref {reference} leads nowhere") from None


def follow(node: Json, find_target: Callable[[str], Any]) -> Json:
    """Return the object at the end of a chain of `$ref`s. Raises `BrokenReference` for a cycle."""
    seen = set()
    while (reference := reference_of(node)) is not None:
        if reference in seen:
            raise BrokenReference(f"$ref {reference} leads back to itself")
        seen.add(reference)
        node = with_target(node, as_table(find_target(reference)))
    return node


def objects_in(document: Any) -> Iterator[Json]:
    """Yield each object of a document once, even if YAML aliases put it in several places."""
    pending = [document]
    seen = set()
    while pending:
        node = pending.pop()
        if not isinstance(node, dict | list) or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, dict):
            pending.extend(node.values())
            yield node
        else:
            pending.extend(node)


def make_absolute(node: Json, base_uri: str) -> None:
    """Make a node's `$ref` absolute, so that the node means the same in any document."""
    if (reference := reference_of(node)) is not None:
        node["$ref"] = urljoin(base_uri, reference)


def target_of(node: Any, schema: Json) -> Any:
    """Return what the `$ref` of a node within a schema leads to, or None if it has no such target."""
    reference = reference_of(node)
    return None if reference is None else resolve_local(schema, reference)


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
