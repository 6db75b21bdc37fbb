"""This module validates a config's tables with the same validator that checks tool calls."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, get_type_hints

from ferrule.core.data import Json
from ferrule.core.errors import Invalid, SetupError
from ferrule.core.schema.shapes import describe_type
from ferrule.core.schema.validation import Validator
from ferrule.sources.source import path_from

TEXT, FLAG, TABLE = {"type": "string"}, {"type": "boolean"}, {"type": "object"}
TEXTS = {"type": "array", "items": TEXT}
_SHARED = {
    "description": TEXT,
    "timeout": {"type": "number", "exclusiveMinimum": 0},
    **dict.fromkeys(("untrusted", "private", "open_world", "concurrency_safe"), FLAG),
}
TOOL_KEYS = {
    **_SHARED,
    **dict.fromkeys(("read_only", "destructive", "idempotent"), FLAG),
    "subject": TEXT,
    "name": {"type": "string", "pattern": "^[A-Za-z_][A-Za-z0-9_-]{0,63}$"},
}
SKILL_KEYS = {
    **_SHARED,
    "enabled": FLAG,
    "include": TEXTS,
    "exclude": TEXTS,
    "tools": {
        **TABLE,
        "additionalProperties": {**TABLE, "properties": TOOL_KEYS, "additionalProperties": False},
    },
}
# These schemas replace the type hints, which allow Python objects that a config cannot hold.
# `launch_settings` has already checked `command`, and joined `args` to it.
_SCHEMA_OVERRIDES: Json = {"command": {}, "cwd": TEXT, "path": TEXT, "sandbox": TABLE}


class ConfigError(SetupError):
    """A ConfigError is an error in the text of a config, as opposed to a source that is unavailable now."""


def validate_table(table: Any, keys: Json, definitions: Json | None = None) -> Json:
    """Return a table after validating it against the schema for each allowed key. Raises `ConfigError`."""
    schema = {**TABLE, "properties": keys, "additionalProperties": False, "$defs": definitions or {}}
    try:  # A mistake can put a secret under any key, so no error quotes a value.
        accepted: Json = Validator(schema, may_quote=False).accept(table, "")
    except Invalid as error:
        raise ConfigError(str(error)) from None
    return accepted


def server_identity(table: Json) -> Json:
    """Return the settings that identify a server, without those whose defaults differ among MCP hosts."""
    return {key: value for key, value in table.items() if key not in ("timeout", "transport") and value != {}}


def split_table(
    table: Json, builder: Callable[..., Any] | None, folder: Path, fixed: Collection[str] = ()
) -> tuple[Json, Json]:
    """Split a table into the settings that transform a skill and the arguments for its builder.

    The keys that are arguments are the builder's optional parameters, except the `fixed` ones, which the
    caller passes itself.
    """
    if not table:
        return {}, {}
    argument_keys: Json = {}
    definitions: Json = {}
    if builder:
        hints = get_type_hints(builder)
        for name, parameter in inspect.signature(builder).parameters.items():
            if parameter.default is parameter.empty or name in fixed:
                continue
            if name in table and name not in _SCHEMA_OVERRIDES:
                argument_keys[name] = describe_type(hints[name], definitions)[0]
            else:
                argument_keys[name] = _SCHEMA_OVERRIDES.get(name, {})
    allowed_keys = argument_keys | SKILL_KEYS
    if "command" in table:
        allowed_keys["args"] = {}
    table = validate_table(table, allowed_keys, definitions)
    settings = {key: value for key, value in table.items() if key not in argument_keys}
    arguments = {key: value for key, value in table.items() if key in argument_keys}
    if "path" in arguments:
        arguments["path"] = path_from(folder, arguments["path"])
    return settings, arguments
