"""This module edits a host's config file in memory, and keeps its comments, layout and encoding."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ferrule.cli.hosts import splice
from ferrule.core.data import Json, as_table
from ferrule.core.errors import SetupError
from ferrule.sources.documents import parse_document, read_bytes

_YAML = splice.set_in_yaml, splice.remove_in_yaml
_EDITORS = {".toml": (splice.set_in_toml, splice.remove_in_toml), ".yaml": _YAML, ".yml": _YAML}


class ConfigFile:
    """A ConfigFile is a host's config that is being edited. Each edit is checked by parsing the result."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.saved = read_bytes(path) if path.exists() else None
        """The file's bytes when it was read, or None if there was no file."""
        self.load(self.saved or b"")

    def load(self, data: bytes) -> None:
        """Replace the content that is being edited."""
        document = parse_document(data, str(self.path))
        if document is None:
            document = {}
        if not isinstance(document, dict):
            raise SetupError(f"{self.path} is not a config with a mapping of servers.")
        self.data = data
        self.document: Json = document

    def get(self, keys: Sequence[str]) -> Any:
        node: Any = self.document
        for key in keys:
            node = as_table(node).get(key)
        return node

    def set(self, keys: Sequence[str], value: Any) -> None:
        """Set a value, or remove it if it is None. For a mapping, only changed members are written."""
        old = self.get(keys)
        if old == value:
            return
        if old and value and isinstance(old, dict) and isinstance(value, dict):
            for key in value | old:
                self.set([*keys, key], value.get(key))
        else:
            self._edit(keys, value)

    def _edit(self, keys: Sequence[str], value: Any) -> None:
        encoding = json.detect_encoding(self.data)
        text = self.data.decode(encoding)
        newline = "\r\n" if text.count("\r\n") * 2 > text.count("\n") else "\n"
        text = text.replace(newline, "\n")
        set_value, remove = _EDITORS.get(
            self.path.suffix.lower(), (splice.set_in_json, splice.remove_in_json)
        )
        try:
            text = remove(text, keys) if value is None else set_value(text, keys, value)
            edited = text.replace("\n", newline).encode(encoding)
            document = parse_document(edited, str(self.path)) or {}
        except (SetupError, ValueError):
            raise self._unsafe_edit(keys, value) from None
        expected = _with_value(self.document, keys, value)
        if document != expected and _without_empty(document) != _without_empty(expected):
            raise self._unsafe_edit(keys, value)
        self.data = edited
        self.document = document

    def _unsafe_edit(self, keys: Sequence[str], value: Any) -> SetupError:
        action = "Remove" if value is None else f"Put {json.dumps(value)} at"
        return SetupError(f"{self.path} cannot be edited safely. {action} {'.'.join(keys)} by hand.")


def _with_value(table: Json, keys: Sequence[str], value: Any) -> Json:
    """Return a copy of a table with a nested value set, or removed if it is None."""
    key, *inner_keys = keys
    copy = dict(table)
    if inner_keys:
        copy[key] = _with_value(as_table(table.get(key)), inner_keys, value)
    elif value is None:
        copy.pop(key, None)
    else:
        copy[key] = value
    return copy


def _without_empty(data: Any) -> Any:
    """Return data without its empty mappings, which leave no text behind in YAML and TOML."""
    if not isinstance(data, dict):
        return data
    members = ((key, _without_empty(value)) for key, value in data.items())
    return {key: value for key, value in members if value not in (None, {})}
