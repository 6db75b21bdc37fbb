"""A Python type as a JSON Schema, and the way from valid JSON back to that type."""

import dataclasses
import datetime
import sys
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from types import NoneType
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import msgspec

from ferrule.core.data import Json

Convert = Callable[[Any], Any]
"""Raises `ValueError` for data that fits the schema and not the type, such as a 13th month."""

_FORMATS: dict[Any, str] = {datetime.datetime: "date-time", datetime.time: "time"}


def describe(annotation: Any, definitions: Json, *, output: bool = False) -> tuple[Json, Convert]:
    """The schema and converter of a type. Its named parts are added to `definitions`, the `$defs`."""
    schema, named, convert = _generate(annotation, "", output)
    if any(definitions.get(name, each) != each for name, each in named.items()):
        # Two classes of one name.
        schema, named, convert = _generate(annotation, str(len(definitions)), output)
    definitions.update(named)
    return schema, convert


def inline_root(schema: Json, definitions: Json) -> Json:
    """A schema that stands alone, with a type at its root as MCP requires."""
    if "$ref" in schema:
        reference, rest = schema["$ref"], {key: value for key, value in schema.items() if key != "$ref"}
        name = reference.rpartition("/")[2]
        schema = definitions[name] | rest
        if msgspec.json.encode(reference) not in msgspec.json.encode(definitions):
            definitions = {key: value for key, value in definitions.items() if key != name}
    return {**schema, "$defs": definitions} if definitions else schema


def _generate(annotation: Any, suffix: str, output: bool) -> tuple[Json, Json, Convert]:
    try:
        schema, convert = _with_msgspec(annotation, suffix)
    except TypeError:
        schema, convert = _with_pydantic(annotation, suffix, output)
    named = {name + suffix: each for name, each in schema.pop("$defs", {}).items()}
    if not output:
        for each in (schema, *named.values()):
            if "properties" in each:
                each.setdefault("additionalProperties", False)
    _add_notes(annotation, schema, named, set())
    return schema, named, convert


def _with_msgspec(annotation: Any, suffix: str) -> tuple[Json, Convert]:
    if ("pydantic" in sys.modules or "annotated_types" in sys.modules) and _needs_pydantic(annotation, set()):
        raise TypeError("msgspec would ignore pydantic's constraints")
    schema = msgspec.json.schema(
        annotation, schema_hook=_path_schema, ref_template=f"#/$defs/{{name}}{suffix}"
    )
    # Not strict, because JSON Schema counts 1.0 as an integer. The validator has refused the rest.
    return schema, partial(msgspec.convert, type=annotation, strict=False, str_keys=True, dec_hook=_to_path)


def _path_schema(cls: type) -> Json:
    if not (isinstance(cls, type) and issubclass(cls, PurePath)):
        raise TypeError(f"msgspec has no schema for {cls}")
    return {"type": "string", "format": "path"}


def _to_path(cls: type, text: str) -> Any:
    return cls(text)


def _with_pydantic(annotation: Any, suffix: str, output: bool) -> tuple[Json, Convert]:
    import pydantic

    try:
        adapter = pydantic.TypeAdapter(annotation)
        template = f"#/$defs/{{model}}{suffix}"
        schema = adapter.json_schema(ref_template=template, mode="serialization" if output else "validation")
    except pydantic.PydanticUserError as error:
        reason = f": {error.message}" if error.code == "typed-dict-version" else ""
        raise TypeError(f"{getattr(annotation, '__name__', annotation)} has no JSON form{reason}") from None

    def convert(data: Any) -> Any:
        try:
            return adapter.validate_json(msgspec.json.encode(data))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            place = "".join(f".{step}" for step in first["loc"])
            raise ValueError(first["msg"] + (place and f" - at `${place}`")) from None

    return schema, convert


def _fields(annotation: Any) -> dict[str, Any]:
    has_fields = dataclasses.is_dataclass(annotation) or hasattr(annotation, "__annotations__")
    return (
        get_type_hints(annotation, include_extras=True) if isinstance(annotation, type) and has_fields else {}
    )


def _needs_pydantic(annotation: Any, seen: set[int]) -> bool:
    if id(annotation) in seen:
        return False
    if isinstance(annotation, type):
        seen.add(id(annotation))
    if type(annotation).__module__.startswith(("pydantic", "annotated_types")):
        return True
    if hasattr(annotation, "__pydantic_validator__"):
        return True
    return any(_needs_pydantic(each, seen) for each in (*get_args(annotation), *_fields(annotation).values()))


def _add_notes(annotation: Any, schema: Json, named: Json, seen: set[str]) -> None:
    """Add what the generators leave out: `Annotated[T, "a description"]`, and the formats of times."""
    arguments = [each for each in get_args(annotation) if each not in (NoneType, ...)]
    if get_origin(annotation) is Annotated:
        if notes := [each for each in arguments[1:] if isinstance(each, str)]:
            schema.setdefault("description", notes[-1])
        _add_notes(arguments[0], schema, named, seen)
    elif len(arguments) == 1:
        inner = schema.get("items") or schema.get("anyOf", [schema])[0]
        _add_notes(arguments[0], inner, named, seen)
    elif isinstance(annotation, type) and annotation in _FORMATS:
        schema.setdefault("format", _FORMATS[annotation])
    elif "$ref" in schema and schema["$ref"] not in seen and not hasattr(annotation, "model_fields"):
        seen.add(schema["$ref"])
        properties = named[schema["$ref"].rpartition("/")[2]].get("properties", {})
        for name, each in _fields(annotation).items():
            _add_notes(each, properties.get(name, {}), named, seen)
