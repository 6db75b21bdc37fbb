"""This module describes the parameters of a tool that has no Python signature."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from ferrule.core.data import Json, to_data

JsonType = Literal["string", "integer", "number", "boolean", "array", "object"]


class Parameter(Struct, forbid_unknown_fields=True):
    """A Parameter describes one argument. It is required unless it has a default or says otherwise."""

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
        if self.required is None:
            return self.default is None
        return self.required

    def schema(self) -> Json:
        keywords = {
            "type": self.type,
            "description": self.description or None,
            "default": to_data(self.default),
            "enum": None if self.enum is None else list(self.enum),
            "items": self.items.schema() if self.items else None,
            "minimum": self.minimum,
            "maximum": self.maximum,
            "pattern": self.pattern,
        }
        schema = {key: value for key, value in keywords.items() if value is not None}
        if self.properties is not None:
            schema |= parameters_schema(self.properties)
        return schema


def parameters_schema(parameters: Mapping[str, Parameter]) -> Json:
    properties = {name: parameter.schema() for name, parameter in parameters.items()}
    required = [name for name, parameter in parameters.items() if parameter.is_required]
    return object_schema(properties, required)


def object_schema(properties: Json, required: list[str]) -> Json:
    """Return an object schema that forbids other keys, so that a misspelt key is an error."""
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return {**schema, "required": required} if required else schema
