"""This module finds the subtypes of a schema that has a discriminator. The parent need not list them."""

from functools import cached_property
from typing import Any

from msgspec import Struct

from ferrule.core.data import Json, as_table
from ferrule.core.schema.refs import reference_of
from ferrule.sources.openapi.spec import Spec, Unusable, as_list


class Subtype(Struct):
    schema: Json
    tags: list[str]
    """These values of the discriminator select the subtype."""


def property_name(discriminator: Any) -> str:
    """Return the name of a discriminator's property. In Swagger 2.0, the discriminator is that name."""
    return str(discriminator.get("propertyName") if isinstance(discriminator, dict) else discriminator)


class Subtypes:
    """Subtypes finds the schemas of one OpenAPI file that extend a given schema."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        components = as_table(spec.root.get("components"))
        self._named = as_table(components.get("schemas") or spec.root.get("definitions"))
        self._named_ids = set(map(id, self._named.values()))

    def of(self, raw: Json, discriminator: Any) -> list[Subtype]:
        """Return the subtypes of a schema. The discriminator is the schema's own or is inherited."""
        parent = self._without_wrappers(raw)
        mapped: dict[int, Subtype] = {}
        for tag, target in as_table(as_table(discriminator).get("mapping")).items():
            if schema := self._find(str(target)):
                mapped.setdefault(id(schema), Subtype(schema, [])).tags.append(tag)
        # An inherited mapping also lists the schema's siblings.
        found = dict(mapped) if "discriminator" in parent else {}
        pending = [parent]
        seen = {id(parent)}
        while pending:
            for name, child in self._children.get(id(pending.pop()), ()):
                if id(child) not in seen:
                    seen.add(id(child))
                    pending.append(child)
                    tag = child.get("x-ms-discriminator-value") or child.get("x-discriminator-value") or name
                    found[id(child)] = mapped.get(id(child)) or Subtype(child, [str(tag)])
        found.pop(id(parent), None)
        return list(found.values())

    def _without_wrappers(self, raw: Json) -> Json:
        """Follow `$ref`s, and an `allOf` that only puts a note beside one."""
        seen = set()
        while id(raw) not in seen and id(raw) not in self._children and "discriminator" not in raw:
            seen.add(id(raw))
            parts = as_list(raw.get("allOf"))
            if (reference := reference_of(raw)) is not None:
                raw = as_table(self._spec.target(reference))
            elif len(parts) == 1 and "properties" not in raw and id(raw) not in self._named_ids:
                raw = as_table(parts[0])
        return raw

    def _find(self, name_or_ref: str) -> Json:
        try:
            return as_table(self._named.get(name_or_ref) or self._spec.target(name_or_ref))
        except Unusable:
            return {}  # A subtype that is missing is no reason to lose the operation.

    @cached_property
    def _children(self) -> dict[int, list[tuple[str, Json]]]:
        """Return the named schemas, keyed by the id of each schema that they extend."""
        children: dict[int, list[tuple[str, Json]]] = {}
        for name, schema in self._named.items():
            if reference := reference_of(schema):
                schema = self._find(reference)
            parts = as_list(as_table(schema).get("allOf"))
            for reference in filter(None, map(reference_of, parts)):
                parent = self._find(reference)
                if parent:
                    children.setdefault(id(parent), []).append((name, schema))
        return children
