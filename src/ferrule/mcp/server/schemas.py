"""Adapt tools' schemas for `tools/list`, so that every client accepts them and every result fits."""

from functools import lru_cache
from typing import Any

from ferrule.core.data import Json, as_table
from ferrule.core.tool import Tool
from ferrule.mcp.protocol.objects import tool_object

TEXT_KEY = "ferrule/text"
"""This field of structured content holds text that a model must read in place of the data, or beside it."""

_TEXT_SCHEMA = {"type": "string", "description": "Given in place of data that is too long or not trusted."}
# With any other keyword at its root, a schema might reject an object that has only the text.
_SAFE_ROOT_KEYWORDS = {
    *("type", "properties", "required", "additionalProperties", "$schema", "$defs", "definitions"),
    *("title", "description", "examples", "default", "deprecated"),
}
_KEYWORDS_WITH_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_KEYWORDS_WITH_SUBSCHEMAS = (
    *("items", "prefixItems", "additionalProperties", "propertyNames", "contains"),
    *("allOf", "anyOf", "oneOf"),
)
# The TypeScript client enforces these in its own way. For example, it rejects a time with no zone.
_DISPUTED_KEYWORDS = ("format", "pattern", "multipleOf")
_UNDISPUTED_FORMATS = ("date", "uuid")


def listed_tool(tool: Tool) -> Json:
    """Return a tool's entry in `tools/list`."""
    fields = tool_object(tool)
    if tool.imported:
        fields["inputSchema"] = _with_object_properties(fields["inputSchema"])
    fields.pop("outputSchema", None)
    if promises_schema(tool):
        fields["outputSchema"] = _promised_schema(tool)
    return fields


def promises_schema(tool: Tool) -> bool:
    """Return whether a tool is listed with an output schema, so that each result needs structured content."""
    schema = tool.output_schema
    if not schema or tool.untrusted is True or tool.render:
        return False
    keywords = {keyword for keyword in schema if not keyword.startswith("x-")}
    return schema.get("type") == "object" and keywords <= _SAFE_ROOT_KEYWORDS


@lru_cache(maxsize=4096)
def _promised_schema(tool: Tool) -> Json:
    """Return an output schema that allows text in place of the data, as a long or untrusted result has."""
    schema = _with_object_properties(tool.output_schema or {})
    if not tool.imported:
        schema = _portable(schema)
    schema["properties"] = as_table(schema.get("properties")) | {TEXT_KEY: _TEXT_SCHEMA}
    if required := schema.pop("required", None):
        schema |= {"if": {"required": [TEXT_KEY]}, "else": {"required": required}}
    return schema


def _with_object_properties(schema: Json) -> Json:
    """Return a copy with objects for the properties that are `true` or `false`, which old clients reject."""
    schema = dict(schema)
    if properties := as_table(schema.get("properties")):
        as_object: dict[bool, Json] = {True: {}, False: {"not": {}}}
        schema["properties"] = {
            name: as_object[value] if isinstance(value, bool) else value for name, value in properties.items()
        }
    return schema


def _portable(schema: Any) -> Any:
    """Return a copy of a schema without the keywords by which a client would reject a right result."""
    if isinstance(schema, list):
        return [_portable(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    portable: Json = {}
    for keyword, value in schema.items():
        if keyword in _KEYWORDS_WITH_NAMED_SUBSCHEMAS:
            portable[keyword] = {name: _portable(subschema) for name, subschema in value.items()}
        elif keyword in _KEYWORDS_WITH_SUBSCHEMAS:
            portable[keyword] = _portable(value)
        elif keyword not in _DISPUTED_KEYWORDS or value in _UNDISPUTED_FORMATS:
            portable[keyword] = value
    if "prefixItems" in portable:  # Draft 7 lacks this keyword, and would apply `items` to a whole tuple.
        portable.pop("items", None)
    # The branches may have differed only in a removed keyword, so now more than one may match.
    if "oneOf" in portable and "anyOf" not in portable:
        portable["anyOf"] = portable.pop("oneOf")
        portable.pop("discriminator", None)
    return portable
