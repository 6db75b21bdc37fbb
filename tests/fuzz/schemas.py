"""These targets read a JSON Schema, which may come from any server, and the data that is given for it."""

import copy
from typing import Any

from fuzz.target import Unsuitable, as_json, target

import ferrule
from ferrule.core.errors import Invalid
from ferrule.core.schema.validation import Validator
from ferrule.ext.code.functions import Function
from ferrule.ext.code.signatures import details, signature
from ferrule.ext.console.fields import arguments_from, fields_of
from ferrule.sources.servers.saved import saved_list

NODE = {
    "type": "object",
    "properties": {"name": {"type": "string", "pattern": "^a"}, "next": {"$ref": "#/$defs/node"}},
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "$defs": {"node": NODE},
    "properties": {
        "count": {"type": "integer", "minimum": 0, "default": 1, "description": "How many."},
        "size": {"enum": ["small", 2, None]},
        "force": {"type": ["boolean", "null"]},
        "from": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]},
        "pair": {"type": "array", "prefixItems": [{"type": "number"}], "items": {"type": "string"}},
        "either": {"oneOf": [{"const": "a"}, {"allOf": [{"type": "number"}]}]},
    },
    "required": ["count"],
}
ARGUMENTS = {"count": "7", "force": "true", "from": '{"name": "a"}', "pair": ["1.5", 2], "either": "3"}


def imported_tool(schema):
    """Return the tool that Ferrule makes of a server's definition with this schema."""
    skill = saved_list("server", [{"name": "tool", "inputSchema": schema, "outputSchema": schema}])
    if not skill.tools:
        raise Unsuitable
    [tool] = skill.tools.values()
    return tool


@target([SCHEMA, ARGUMENTS], refusals=[Invalid, ferrule.ToolError])
def argument_repair(data, folder):
    schema, arguments = as_json(data, tuple[dict[str, Any], Any])
    validator, original = Validator(schema), copy.deepcopy(arguments)
    repaired = validator.accept(arguments)
    assert validator.is_valid(repaired)
    assert arguments == original


@target([SCHEMA, {"count": "7", "size": '"small"', "from": '{"name": "a"}'}], refusals=[Invalid])
def console_forms(data, folder):
    schema, typed = as_json(data, tuple[dict[str, Any], dict[str, str]])
    arguments_from(fields_of(imported_tool(schema).schema), typed)


@target([SCHEMA, ["from", "next"]], [SCHEMA, []], refusals=[Invalid, ferrule.ToolError])
def signatures(data, folder):
    schema, steps = as_json(data, tuple[dict[str, Any], list[str]])
    function = Function("tool", imported_tool(schema))
    assert len(signature(function)) <= 1300
    details(function, steps, 0)
