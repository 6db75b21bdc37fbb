"""This module describes a Python type as a JSON Schema, and converts between that type and JSON data."""

import datetime
import sys
from collections.abc import Callable, Iterator
from decimal import Decimal
from enum import EnumType
from functools import lru_cache
from pathlib import PurePath
from types import NoneType
from typing import Annotated, Any, get_args, get_origin

import msgspec

from ferrule.core.data import Json, as_sequence, int_if_whole, map_leaves, to_data
from ferrule.core.errors import Invalid
from ferrule.core.schema.annotations import (
    aliased,
    derived_fields,
    fields_of,
    has_plain_bytes,
    is_model,
    needs_pydantic,
    types_within,
)
from ferrule.core.schema.refs import (
    definition_name,
    has_recursive_union,
    reference_of,
    reference_to,
    with_definition,
)

Convert = Callable[[Any], Any]
"""A Convert raises `ValueError` for data that fits the schema but not the type, such as a 13th month."""

_FORMATS: dict[Any, str] = {datetime.datetime: "date-time", datetime.time: "time"}
_BASE64: Any = {"val_json_bytes": "base64", "ser_json_bytes": "base64"}


def describe_type(annotation: Any, definitions: Json, *, output: bool = False) -> tuple[Json, Convert]:
    """Return a type's schema and its converter, which reads JSON data or, with `output`, writes it.

    The type's named parts are added to `definitions`, which becomes the schema's `$defs`.
    """
    try:
        hash(annotation)
    except TypeError:
        schema, named, convert = _generate(annotation, "", output)
    else:
        shared, convert = _generate_cached(annotation, repr(annotation), output)
        schema, named = to_data(shared)
    if any(definitions.get(name, definition) != definition for name, definition in named.items()):
        # Two classes have the same name, so this type's definitions get a suffix.
        schema, named, convert = _generate(annotation, str(len(definitions)), output)
    definitions.update(named)
    return schema, convert


@lru_cache(maxsize=1024)
def _generate_cached(annotation: Any, spelling: str, output: bool) -> tuple[list[Json], Convert]:
    """Cache a type's schema, since tools share types. `spelling` tells `A | B` from the equal `B | A`."""
    schema, named, convert = _generate(annotation, "", output)
    return [schema, named], convert


def inline_root(schema: Json, definitions: Json) -> Json:
    """Return a self-contained schema with a type at its root, as MCP requires."""
    if reference := reference_of(schema):
        name = definition_name(reference)
        schema = with_definition(schema, definitions)
        if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):
            definitions = {key: value for key, value in definitions.items() if key != name}
    return {**schema, "$defs": definitions} if definitions else schema


def _generate(annotation: Any, suffix: str, output: bool) -> tuple[Json, Json, Convert]:
    try:
        schema, convert = _with_msgspec(annotation, suffix, output)
    except (TypeError, RecursionError):
        schema, convert = _with_pydantic(annotation, suffix, output)
    named = {name + suffix: definition for name, definition in schema.pop("$defs", {}).items()}
    if not output:
        for part in types_within(annotation, fields=True):
            for name in derived_fields(part):
                part_schema = named.get(part.__name__ + suffix, schema)
                part_schema.get("properties", {}).pop(name, None)
    _add_notes(annotation, schema, named, set())
    return schema, named, convert


def _with_msgspec(annotation: Any, suffix: str, output: bool) -> tuple[Json, Convert]:
    is_pydantic_loaded = "pydantic" in sys.modules or "annotated_types" in sys.modules
    if is_pydantic_loaded and any(map(needs_pydantic, types_within(annotation, fields=True))):
        raise TypeError("msgspec would ignore pydantic's constraints")
    if not output and any(map(derived_fields, types_within(annotation, fields=True))):
        raise TypeError("msgspec would ask for the fields that a dataclass sets for itself")
    template = reference_to("{name}" + suffix)
    schema = msgspec.json.schema(annotation, schema_hook=_path_schema, ref_template=template)
    _forbid_extra_keys(schema)

    def convert(data: Any) -> Any:
        try:
            return msgspec.convert(data, annotation, str_keys=True, dec_hook=_to_path)
        except msgspec.ValidationError:
            # JSON Schema counts 1.0 as an integer. msgspec's lax mode would also read "2024" as a timestamp.
            whole = map_leaves(int_if_whole, data)
            return msgspec.convert(whole, annotation, str_keys=True, dec_hook=_to_path)

    return schema, to_data if output else convert


def _path_schema(cls: type) -> Json:
    if not (isinstance(cls, type) and issubclass(cls, PurePath)):
        raise TypeError(f"msgspec has no schema for {cls}")
    return {"type": "string", "format": "path"}


def _to_path(cls: type, text: str) -> Any:
    return cls(text)


def _with_pydantic(annotation: Any, suffix: str, output: bool) -> tuple[Json, Convert]:
    import pydantic

    config = _BASE64 if has_plain_bytes(annotation) else None
    try:
        adapter = pydantic.TypeAdapter(annotation, config=config)
        template = reference_to("{model}" + suffix)
        schema = adapter.json_schema(ref_template=template, mode="serialization" if output else "validation")
    except pydantic.PydanticUserError as error:
        reason = f": {error.message}" if error.code == "typed-dict-version" else ""
        raise TypeError(f"{getattr(annotation, '__name__', annotation)} has no JSON form{reason}") from None

    validator: Any = adapter
    if not output and has_recursive_union(schema):
        from ferrule.core.schema.unions import linear_validator

        validator = linear_validator(adapter.core_schema, config, _forbid_extra_keys)

    def convert(data: Any) -> Any:
        try:
            return validator.validate_json(msgspec.json.encode(data))
        except pydantic.ValidationError as error:
            place, problem = _first_error(error)
            if place:
                problem += f" - at `$.{place}`"  # msgspec's errors have this form.
            raise ValueError(problem) from None

    models = tuple(filter(is_model, types_within(annotation, fields=True))) if output else ()

    def dump(value: Any) -> Any:
        if isinstance(value, Iterator):
            value = list(value)
        # A dict or ORM row must become the model first, to get its defaults and serializers (SecretStr's).
        if models and not all(isinstance(item, models) for item in as_sequence(value)):
            try:
                value = adapter.validate_python(value, from_attributes=True, by_name=True)
            except pydantic.ValidationError as error:
                raise Invalid(": ".join(filter(None, _first_error(error)))) from None
        return adapter.dump_python(value, mode="json", by_alias=True, warnings=False, fallback=to_data)

    if not (output and _chooses_its_keys(adapter.core_schema)):
        _forbid_extra_keys(schema)
    return schema, dump if output else convert


def _first_error(error: Any) -> tuple[str, str]:
    from ferrule.core.schema.unions import TAG_PREFIX

    first = error.errors(include_input=False)[0]
    steps = [str(step) for step in first["loc"] if not str(step).startswith(TAG_PREFIX)]
    return ".".join(steps), first["msg"]


def _chooses_its_keys(node: Any) -> bool:
    """Return whether a pydantic serializer may add keys to a model, as `SerializeAsAny` does."""
    if isinstance(node, list | tuple):
        return any(map(_chooses_its_keys, node))
    if not isinstance(node, dict):
        return False
    has_keys = node.get("type") in ("model", "dataclass", "typed-dict", "definition-ref")
    return (has_keys and "serialization" in node) or any(map(_chooses_its_keys, node.values()))


def _forbid_extra_keys(schema: Json) -> None:
    """Forbid undeclared properties, so that a misspelt argument is an error and a result has no extras."""
    for subschema in (schema, *schema.get("$defs", {}).values()):
        if "properties" in subschema:
            subschema.setdefault("additionalProperties", False)


def _add_notes(annotation: Any, schema: Json, named: Json, seen: set[str]) -> None:
    """Add what the generators leave out: `Annotated[T, "a description"]`, formats, and choices in order."""
    arguments = [argument for argument in get_args(annotation) if argument not in (NoneType, ...)]
    reference = reference_of(schema)
    if reference and get_origin(annotation) is not Annotated:
        if reference in seen or hasattr(annotation, "model_fields"):
            return
        seen.add(reference)
        schema = named[definition_name(reference)]
    if get_origin(annotation) is Annotated:
        if notes := [note for note in arguments[1:] if isinstance(note, str)]:
            schema.setdefault("description", notes[-1])
        _add_notes(arguments[0], schema, named, seen)
    elif alias := aliased(annotation):
        _add_notes(alias, schema, named, seen)
    elif "enum" in schema:
        declared = list(annotation) if isinstance(annotation, EnumType) else arguments
        _order_choices(schema, to_data(declared))
    elif "properties" in schema:
        for name, field_type in fields_of(get_origin(annotation) or annotation).items():
            _add_notes(field_type, schema["properties"].get(name, {}), named, seen)
    elif len(arguments) == 1:
        _add_notes(arguments[0], schema.get("items") or schema.get("anyOf", [schema])[0], named, seen)
    elif annotation is Decimal and schema.get("type") == "string":
        schema["anyOf"] = [{"type": schema.pop("type")}, {"type": "number"}]
    elif isinstance(annotation, type) and annotation in _FORMATS:
        schema.setdefault("format", _FORMATS[annotation])


def _order_choices(schema: Json, declared: list[Any]) -> None:
    if len(declared) == len(schema["enum"]) and all(choice in schema["enum"] for choice in declared):
        schema["enum"] = declared
    for kind, name in ((str, "string"), (int, "integer")):
        if all(type(choice) is kind for choice in schema["enum"]):
            schema.setdefault("type", name)
