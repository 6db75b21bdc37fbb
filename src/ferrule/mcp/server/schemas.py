"""Tools as a client is shown them, with schemas that it accepts and that every result will fit."""

from functools import lru_cache
from typing import Any

from ferrule.core.data import Json, as_table
from ferrule.core.tool import Tool
from ferrule.mcp.protocol.objects import tool_object

TEXT_KEY = "ferrule/text"
"""The field of structured content that holds what a model must read in place of the data, or beside it."""

_TEXT_SCHEMA = {"type": "string", "description": "Given in place of data that is too long or not trusted."}
# With any other keyword at its root, a schema might reject an object that has only the text.
_OPEN_TO_TEXT = {
    *("type", "properties", "required", "additionalProperties", "$schema", "$defs", "definitions"),
    *("title", "description", "examples", "default", "deprecated"),
}
_SCHEMA_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SCHEMA_HOLDERS = (
    *("items", "prefixItems", "additionalProperties", "propertyNames", "contains"),
    *("allOf", "anyOf", "oneOf"),
)
# The TypeScript client enforces these in its own way. To it, a time with no zone is no time.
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
    return schema.get("type") == "object" and keywords <= _OPEN_TO_TEXT


@lru_cache(maxsize=4096)
def _promised_schema(tool: Tool) -> Json:
    """Any result can turn out long or untrusted, so the schema allows the text in place of the data."""
    schema = _with_object_properties(tool.output_schema or {})
    if not tool.imported:
        schema = _portable(schema)
    schema["properties"] = as_table(schema.get("properties")) | {TEXT_KEY: _TEXT_SCHEMA}
    if required := schema.pop("required", None):
        schema |= {"if": {"required": [TEXT_KEY]}, "else": {"required": required}}
    return schema


def _with_object_properties(schema: Json) -> Json:
    """`true` and `false` are schemas, but as one of a tool's properties they fail a legacy client's list."""
    schema = dict(schema)
    if properties := as_table(schema.get("properties")):
        spelled_out: dict[bool, Json] = {True: {}, False: {"not": {}}}
        schema["properties"] = {
            name: spelled_out[value] if isinstance(value, bool) else value
            for name, value in properties.items()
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
        if keyword in _SCHEMA_MAPS:
            portable[keyword] = {name: _portable(subschema) for name, subschema in value.items()}
        elif keyword in _SCHEMA_HOLDERS:
            portable[keyword] = _portable(value)
        elif keyword not in _DISPUTED_KEYWORDS or value in _UNDISPUTED_FORMATS:
            portable[keyword] = value
    if "prefixItems" in portable:  # Draft 7 knows no prefix, and would apply `items` to all of a tuple.
        portable.pop("items", None)
    if "oneOf" in portable and "anyOf" not in portable:  # Options may have differed only in what is gone.
        portable["anyOf"] = portable.pop("oneOf")
        portable.pop("discriminator", None)
    return portable
