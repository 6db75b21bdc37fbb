"""This module turns a tool's input schema into form fields, and a filled form into arguments."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ferrule.core.data import Json, as_sequence, as_table, to_text
from ferrule.core.errors import Invalid
from ferrule.core.schema.refs import target_of, with_target

Widget = Literal["text", "number", "choice", "json"]


class Field(Struct):
    """A Field is one property of the schema. An empty one is omitted, unless it is required text."""

    name: str
    description: str
    is_required: bool
    widget: Widget
    default: str
    choices: list[str]
    """This list holds the JSON text of each value that a `choice` widget offers."""
    accepts_text: bool
    """This is true if a string is among its types, so that input which is not JSON can be taken as text."""


def fields_of(schema: Json) -> list[Field]:
    fields = []
    for name, declared in as_table(schema.get("properties")).items():
        simple = _simplified(as_table(declared), schema)
        types = _types_of(simple)
        choices = [True, False] if types == {"boolean"} else _as_list(simple.get("enum"))
        fields.append(
            Field(
                name,
                str(simple.get("description", "")),
                name in _as_list(schema.get("required")),
                _widget(types, choices),
                "" if simple.get("default") is None else to_text(simple["default"]),
                [msgspec.json.encode(choice).decode() for choice in choices],
                accepts_text="string" in types,
            )
        )
    return fields


def arguments_from(fields: list[Field], typed: Mapping[str, str]) -> Json:
    """Return the arguments that were typed into some fields. Raises `Invalid`."""
    arguments = {}
    for field in fields:
        text = typed.get(field.name, "")
        if field.widget == "text":
            if text or field.is_required:
                arguments[field.name] = text
        elif text.strip():
            arguments[field.name] = _parsed(field, text)
    return arguments


def _parsed(field: Field, text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        if field.accepts_text:
            return text
        wanted = "a number" if field.widget == "number" else "valid JSON"
        raise Invalid(f"{field.name}: this is not {wanted}.") from None


def _simplified(subschema: Json, root: Json) -> Json:
    """Return a subschema merged with its only non-null `anyOf` branch and with the target of its `$ref`."""
    branches = [
        branch for branch in _as_list(subschema.get("anyOf")) if as_table(branch).get("type") != "null"
    ]
    if len(branches) == 1:
        subschema = as_table(branches[0]) | subschema
    return with_target(subschema, as_table(target_of(subschema, root)))


def _types_of(subschema: Json) -> set[str]:
    """Return the JSON types, other than null, that a subschema or else its `anyOf` branches name."""
    if "type" in subschema:
        types = list(as_sequence(subschema["type"]))
    else:
        types = []
        for branch in _as_list(subschema.get("anyOf")):
            types += as_sequence(as_table(branch).get("type", "object"))  # A `$ref` is typed in as JSON too.
    return {name for name in types if isinstance(name, str) and name != "null"}


def _as_list(value: Any) -> list[Any]:
    """Return a keyword's value if it is a list, or else an empty one. An imported schema may be invalid."""
    return value if isinstance(value, list) else []


def _widget(types: set[str], choices: list[Any]) -> Widget:
    if choices:
        return "choice"
    if types == {"string"}:
        return "text"
    if types and types <= {"integer", "number"}:
        return "number"
    return "json"
