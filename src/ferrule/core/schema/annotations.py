"""Looking inside type annotations, without importing pydantic."""

from collections.abc import Iterator
from typing import Any, get_args, get_origin, get_type_hints


def types_within(annotation: Any, *, fields: bool) -> Iterator[Any]:
    """A type and all that it is made of, through aliases and generics, and with `fields` through classes."""
    found, seen = [annotation], set()
    for each in found:  # It grows as it is read, which also keeps each id in use.
        if id(each) not in seen:
            seen.add(id(each))
            yield each
            if type(each) is not type or fields:
                found += [*get_args(each), *filter(None, [get_origin(each), aliased(each)])]
                found += fields_of(each).values() if fields else ()


def aliased(annotation: Any) -> Any:
    """What a `type` statement stands for."""
    return annotation.__value__ if type(annotation).__name__ == "TypeAliasType" else None


def fields_of(annotation: Any) -> dict[str, Any]:
    if isinstance(annotation, type) and hasattr(annotation, "__annotations__") and not is_model(annotation):
        return get_type_hints(annotation, include_extras=True)
    return {}


def derived_fields(annotation: Any) -> list[str]:
    return [name for name, each in getattr(annotation, "__dataclass_fields__", {}).items() if not each.init]


def is_pydantics(annotation: Any) -> bool:
    is_metadata = type(annotation).__module__.startswith(("pydantic", "annotated_types"))
    return is_metadata or is_model(annotation)


def is_model(annotation: Any) -> bool:
    return isinstance(annotation, type) and hasattr(annotation, "__pydantic_validator__")


def has_plain_bytes(annotation: Any) -> bool:
    """Outside a model, and with no encoding of pydantic's. Those are base64, as they are without pydantic."""
    parts = [*types_within(annotation, fields=False)]
    return bytes in parts and not any(type(each).__name__ == "EncodedBytes" for each in parts)


def mentions(annotation: Any, classes: tuple[type, ...]) -> bool:
    if type(annotation) is type:
        return annotation in classes
    return any(each in classes for each in types_within(annotation, fields=False))
