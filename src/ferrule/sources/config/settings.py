"""Checking a config's tables, with the validator that checks calls."""

import inspect
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, get_type_hints

from ferrule.core.data import Json
from ferrule.core.errors import Invalid, SetupError
from ferrule.core.shapes import describe
from ferrule.core.validation import Validator
from ferrule.sources.source import beside

TEXT, FLAG, TABLE = {"type": "string"}, {"type": "boolean"}, {"type": "object"}
TEXTS = {"type": "array", "items": TEXT}
_SHARED = {
    "description": TEXT,
    "timeout": {"type": "number", "exclusiveMinimum": 0},
    **dict.fromkeys(("untrusted", "private", "open_world"), FLAG),
}
TOOL_KEYS = {
    **_SHARED,
    **dict.fromkeys(("read_only", "concurrency_safe", "destructive", "idempotent"), FLAG),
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


class Mistake(SetupError):
    """A fault in the text of a config, as against a source that is not available just now."""


def checked(table: Any, keys: Json, definitions: Json | None = None) -> Json:
    """A table that has only these keys, each of which fits its schema."""
    schema = {**TABLE, "properties": keys, "additionalProperties": False, "$defs": definitions or {}}
    try:
        accepted: Json = Validator(schema).accept(table, "")
    except Invalid as error:
        raise Mistake(str(error).removeprefix(": ")) from None
    return accepted


def split_table(
    table: Json, builder: Callable[..., Any] | None, folder: Path, fixed: Collection[str] = ()
) -> tuple[Json, Json]:
    """A table as what tailors it, and as arguments for its builder. The signature gives the keys."""
    if not table:
        return {}, {}
    parameters = inspect.signature(builder).parameters.values() if builder else ()
    names = [each.name for each in parameters if each.default is not each.empty and each.name not in fixed]
    hints = {name: hint for name, hint in get_type_hints(builder).items() if name in table} if builder else {}
    paths = {name: str(hint) for name, hint in hints.items() if "Path" in str(hint)}
    keys: Json = {name: {} for name in names}
    if hints.pop("command", None):  # `launch_settings` has checked it, and joined `args` to it.
        del paths["command"]
        keys["args"] = {}
    definitions: Json = {}
    for name in hints.keys() & names:
        if name in paths:
            keys[name] = TEXTS if re.search("Iterable|Sequence", paths[name]) else TEXT
        else:
            keys[name] = describe(hints[name], definitions)[0]
    table = checked(table, keys | SKILL_KEYS, definitions)
    arguments = {
        key: _located(table[key], folder) if key in paths else table[key] for key in table if key in keys
    }
    return {key: value for key, value in table.items() if key not in keys}, arguments


def _located(paths: str | list[str], folder: Path) -> str | list[str]:
    return beside(folder, paths) if isinstance(paths, str) else [beside(folder, each) for each in paths]
