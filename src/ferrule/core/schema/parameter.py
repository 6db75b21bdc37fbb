"""Parameters for a tool that has no Python signature."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from ferrule.core.data import Json, to_data

JsonType = Literal["string", "integer", "number", "boolean", "array", "object"]


class Parameter(Struct, forbid_unknown_fields=True):
    """One parameter. It is required unless it has a default or says otherwise."""

    type: JsonType = "string"
    description: str = ""
    required: bool | None = None
    default: Any = None
    enum: Sequence[Any] | None = None
    items: "Parameter | None" = None
    properties: "Mapping[str, Parameter] | None" = None
    minimum: int | float | None = None
    maximum: int | float | None = None
    pattern: str | None = None

    @property
    def is_required(self) -> bool:
        return self.default is None if self.required is None else self.required

    def schema(self) -> Json:
        keywords = {
            "type": self.type,
            "description": self.description or None,
            "default": to_data(self.default),
            "enum": self.enum and list(self.enum),
            "items": self.items and self.items.schema(),
            "minimum": self.minimum,
            "maximum": self.maximum,
            "pattern": self.pattern,
        }
        schema = {key: value for key, value in keywords.items() if value is not None}
        return schema if self.properties is None else schema | parameters_schema(self.properties)


def parameters_schema(parameters: Mapping[str, Parameter]) -> Json:
    properties = {name: each.schema() for name, each in parameters.items()}
    return object_schema(properties, [name for name, each in parameters.items() if each.is_required])


def object_schema(properties: Json, required: list[str]) -> Json:
    """A closed object, so that a misspelt key is an error and not a silent default."""
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return {**schema, "required": required} if required else schema
