"""This module edits a host's config file in memory, and keeps its comments, layout and encoding."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ferrule.cli.hosts import splice
from ferrule.cli.hosts.splice import KeyPath
from ferrule.core.data import Json, as_table
from ferrule.core.errors import SetupError
from ferrule.sources.documents import parse_document, read_bytes

_JSON = splice.set_in_json, splice.remove_in_json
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
        self.update({tuple(keys): value})

    def update(self, values: Mapping[KeyPath, Any]) -> None:
        """Set or remove many values as `set` does, without parsing the file again for each."""
        changes: dict[KeyPath, Any] = {}
        for keys, value in values.items():
            changes.update(self._differences(keys, value))
        if not changes or self._try_edit(changes):
            return
        # The changes may depend on each other, as when two of them need the same new section.
        for keys, value in changes.items():
            if not self._try_edit({keys: value}):
                action = "Remove" if value is None else f"Put {json.dumps(value)} at"
                raise SetupError(f"{self.path} cannot be edited safely. {action} {'.'.join(keys)} by hand.")

    def _differences(self, keys: KeyPath, value: Any) -> Iterator[tuple[KeyPath, Any]]:
        """Yield the smallest changes that give a key path this value."""
        old = self.get(keys)
        if old == value:
            return
        if old and value and isinstance(old, dict) and isinstance(value, dict):
            for key in value | old:
                yield from self._differences((*keys, key), value.get(key))
        else:
            yield keys, value

    def _try_edit(self, changes: Mapping[KeyPath, Any]) -> bool:
        """Make the changes if the edited text reads as it should. Return whether they were made."""
        encoding = json.detect_encoding(self.data)
        text = self.data.decode(encoding)
        newline = "\r\n" if text.count("\r\n") * 2 > text.count("\n") else "\n"
        text = text.replace(newline, "\n")
        set_values, remove = _EDITORS.get(self.path.suffix.lower(), _JSON)
        new_values = {keys: value for keys, value in changes.items() if value is not None}
        removed_paths = [keys for keys, value in changes.items() if value is None]
        try:
            if new_values:
                text = set_values(text, new_values)
            if removed_paths:
                text = remove(text, removed_paths)
            edited = text.replace("\n", newline).encode(encoding)
            document = parse_document(edited, str(self.path)) or {}
        except (SetupError, ValueError):
            return False
        expected = _with_changes(self.document, changes)
        if document != expected and _without_empty(document) != _without_empty(expected):
            return False
        self.data = edited
        self.document = document
        return True


def _with_changes(table: Json, changes: Mapping[KeyPath, Any]) -> Json:
    """Return a copy of a table with nested values set, or removed where they are None."""
    copy = dict(table)
    inner_changes: dict[str, dict[KeyPath, Any]] = {}
    for keys, value in changes.items():
        if len(keys) > 1:
            inner_changes.setdefault(keys[0], {})[keys[1:]] = value
        elif value is None:
            copy.pop(keys[0], None)
        else:
            copy[keys[0]] = value
    for key, inner in inner_changes.items():
        copy[key] = _with_changes(as_table(copy.get(key)), inner)
    return copy


def _without_empty(data: Any) -> Any:
    """Return data without its empty mappings, which leave no text behind in YAML and TOML."""
    if not isinstance(data, dict):
        return data
    members = ((key, _without_empty(value)) for key, value in data.items())
    return {key: value for key, value in members if value not in (None, {})}
