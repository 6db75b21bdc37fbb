"""This module turns a typed question to the user into an MCP elicitation form."""

from typing import Any

from ferrule.core.data import Json, to_text
from ferrule.core.errors import ToolError, Unanswered
from ferrule.core.schema.parameter import object_schema
from ferrule.core.schema.refs import reference_of, with_definition
from ferrule.core.schema.shapes import Convert, describe_type, inline_root
from ferrule.core.schema.validation import Validator

_FIELD_TYPES = ("string", "boolean", "integer", "number")
_FORMATS = ("email", "uri", "date", "date-time")


class Form:
    """A Form asks for a value of a type or a JSON Schema. A single value goes in a field named `value`."""

    def __init__(self, answer: Any) -> None:
        definitions: Json = {}
        self._convert: Convert
        if isinstance(answer, dict):
            schema, self._convert = answer, lambda data: data
        else:
            schema, self._convert = describe_type(answer, definitions)
        whole = inline_root(schema, definitions)
        self._is_single_value = "properties" not in whole
        if self._is_single_value:
            whole = inline_root(object_schema({"value": schema}, ["value"]), definitions)
        self._validator = Validator(whole)
        definitions = whole.get("$defs", {})
        fields = {name: _field(name, field, definitions) for name, field in whole["properties"].items()}
        self.schema = {"type": "object", "properties": fields, "required": whole.get("required", [])}

    def read(self, response: Json) -> Any:
        if response.get("action") != "accept":
            raise Unanswered("The user did not answer the question.")
        data = self._validator.accept(response.get("content") or {}, "The user's answer does not fit")
        try:
            return self._convert(data["value"] if self._is_single_value else data)
        except ValueError as error:
            raise ToolError(f"The user's answer does not fit: {error}") from None


def _field(name: str, schema: Json, definitions: Json) -> Json:
    """Return a field's schema in a flat form that hosts can display, without references or null."""
    field = {key: value for key, value in schema.items() if value is not None}
    if reference_of(field):
        return _field(name, with_definition(field, definitions), definitions)
    branches = [branch for branch in field.get("anyOf", ()) if branch.get("type") != "null"]
    if len(branches) == 1 and "const" not in branches[0]:
        del field["anyOf"]
        return _field(name, branches[0] | field, definitions)
    if "enum" in field:
        # Choices have to be strings. Repair turns "2" back into 2.
        field |= {"type": "string", "enum": [to_text(choice) for choice in field["enum"]]}
        if "default" in field:
            field["default"] = to_text(field["default"])
    if field.get("format") not in _FORMATS:
        field.pop("format", None)
    if field.get("type") == "array":
        items = field.get("items", {})
        field["items"] = items if "anyOf" in items else _field(name, items, definitions)
        if "enum" in field["items"] or "anyOf" in field["items"]:
            return field
    if field.get("type") not in _FIELD_TYPES:
        raise TypeError(f"A question cannot ask for {name!r}: hosts take text, numbers, booleans and choices")
    return field
