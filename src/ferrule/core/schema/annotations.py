"""This module looks inside type annotations, without importing pydantic."""

from collections.abc import Iterator
from typing import Any, get_args, get_origin, get_type_hints


def types_within(annotation: Any, *, fields: bool) -> Iterator[Any]:
    """Yield a type and the types that it is made of. With `fields`, include the types of classes' fields."""
    found = [annotation]
    seen = set()
    for part in found:  # The list grows as it is read, and keeps each part alive so that ids stay unique.
        if id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        if type(part) is type and not fields:
            continue
        found += get_args(part)
        found += [inner for inner in (get_origin(part), aliased(part)) if inner]
        if fields:
            found += fields_of(part).values()


def aliased(annotation: Any) -> Any:
    """Return the type that a `type` statement stands for, or None for any other annotation."""
    return annotation.__value__ if type(annotation).__name__ == "TypeAliasType" else None


def fields_of(annotation: Any) -> dict[str, Any]:
    if isinstance(annotation, type) and hasattr(annotation, "__annotations__") and not is_model(annotation):
        return get_type_hints(annotation, include_extras=True)
    return {}


def derived_fields(annotation: Any) -> list[str]:
    """Return the names of the fields that a dataclass sets for itself."""
    fields = getattr(annotation, "__dataclass_fields__", {})
    return [name for name, field in fields.items() if not field.init]


def needs_pydantic(annotation: Any) -> bool:
    """Return whether an annotation is a pydantic model, or a constraint that only pydantic applies."""
    is_metadata = type(annotation).__module__.startswith(("pydantic", "annotated_types"))
    return is_metadata or is_model(annotation)


def is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and hasattr(annotation, "__pydantic_validator__")


def has_plain_bytes(annotation: Any) -> bool:
    """Return whether a type has `bytes` outside a model and with no pydantic encoding. Those use base64."""
    parts = list(types_within(annotation, fields=False))
    return bytes in parts and not any(type(part).__name__ == "EncodedBytes" for part in parts)


def mentions(annotation: Any, classes: tuple[type, ...]) -> bool:
    if type(annotation) is type:
        return annotation in classes
    return any(part in classes for part in types_within(annotation, fields=False))
