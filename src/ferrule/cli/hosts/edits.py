"""This module edits a host's config, and keeps a record from which `uninstall` undoes the edits."""

import os
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import msgspec

from ferrule.cli.hosts.file import ConfigFile
from ferrule.cli.hosts.known import Host
from ferrule.cli.hosts.splice import KeyPath
from ferrule.core.data import Json, digest
from ferrule.core.errors import SetupError
from ferrule.sources.documents import read_bytes, write_document
from ferrule.system.disk import user_folder

ALLOW_LIST = ["mcp", "allowed"]
"""Gemini CLI starts only the servers that are listed here, if any are."""


class Change(msgspec.Struct):
    """A Change records one edit to a config: its key path, and the value that was there before."""

    kind: Literal["added", "removed", "disabled", "allowed"]
    entry_name: str
    """The name of the Ferrule entry for which the change was made."""
    keys: list[str]
    before: Any = None


class Record(msgspec.Struct):
    """A Record lists the changes to one config. It may hold secrets, so only its owner can read it."""

    host: str
    path: str
    original: bytes | None
    """The file without Ferrule's changes, or None if there was no file."""
    written_sha256: str = ""
    changes: list[Change] = []


def recorded_files(host: Host) -> list[Path]:
    """Return the config files of a host that Ferrule has edited."""
    records = map(_read_record, sorted((user_folder("state") / "installs").glob("*.json")))
    return [Path(record.path) for record in records if record.host == host.name]


class HostEdits:
    """HostEdits changes one config. Nothing is written before `save`."""

    def __init__(self, host: Host, path: Path) -> None:
        self.host = host
        self.file = ConfigFile(path)
        self.notes: list[str] = []
        """The messages to show to the user."""
        real_path = os.path.realpath(path)
        self._record_file = user_folder("state") / "installs" / f"{digest(real_path)[:16]}.json"
        self._record = Record(host.name, real_path, self.file.saved)
        if self._record_file.exists():
            self._record = _read_record(self._record_file)
            if self._record.written_sha256 != sha256(self.file.data).hexdigest():
                # The host or the user has edited the file since, and those edits must survive an uninstall.
                reverted = ConfigFile(path)
                _revert(reverted, self._record.changes)
                self._record.original = None if self.file.saved is None else reverted.data

    @property
    def entry_names(self) -> list[str]:
        """The entries that Ferrule is known to have written."""
        return [change.entry_name for change in self._record.changes if change.kind == "added"]

    @property
    def is_changed(self) -> bool:
        return self.file.data != (self.file.saved or b"")

    def put_entry(self, keys: list[str], entry: Json) -> None:
        """Write Ferrule's entry, and add it to the host's list of allowed servers if there is one."""
        name = keys[-1]
        self._remember(Change("added", name, keys, self.file.get(keys)))
        self.file.set(keys, entry)
        allowed = self.file.get(ALLOW_LIST)
        if allowed and isinstance(allowed, list) and name not in allowed:
            self._remember(Change("allowed", name, ALLOW_LIST))
            self.file.set(ALLOW_LIST, [*allowed, name])
        if name in (self.file.get(["mcp", "excluded"]) or ()):
            self.notes.append(f"{self.file.path} lists {name!r} under mcp.excluded, so it will not start.")

    def switch_off(self, servers: list[list[str]], entry_name: str) -> None:
        """Stop the host from starting the servers at these key paths.

        If the host has no flag for that, their entries are removed.
        """
        if self.host.has_enabled_flag:
            flags = [[*keys, "enabled"] for keys in servers]
            self._remember(*(Change("disabled", entry_name, flag, self.file.get(flag)) for flag in flags))
            self.file.update({tuple(flag): False for flag in flags})
            return
        paths = set(map(tuple, servers))
        # If the user has added an entry again, the newer version is the one to restore.
        self._record.changes = [change for change in self._record.changes if tuple(change.keys) not in paths]
        self._remember(*(Change("removed", entry_name, keys, self.file.get(keys)) for keys in servers))
        self.file.update(dict.fromkeys(paths, None))

    def undo(self, entry_name: str | None) -> None:
        """Undo the changes that were made for one entry, or else all of them."""
        undone, kept = [], []
        for change in self._record.changes:
            if entry_name in (None, change.entry_name):
                undone.append(change)
            else:
                kept.append(change)
        self.notes += _revert(self.file, undone)
        if undone and not kept:
            self.file.load(self._record.original or b"")
        self._record.changes = kept

    def save(self) -> None:
        path, record = self.file.path, self._record
        on_disk = read_bytes(path) if path.exists() else None
        if on_disk != self.file.saved:
            raise SetupError(f"{path} has just been changed by another program. Run the command again.")
        record.written_sha256 = sha256(self.file.data).hexdigest()
        # The record is written first and removed last, so that no failure can lose a removed entry.
        if record.changes:
            write_document(self._record_file, msgspec.json.encode(record))
        if not self.file.data and record.original is None:
            Path(record.path).unlink(missing_ok=True)
        elif self.is_changed:
            write_document(path, self.file.data)
        if not record.changes:
            self._record_file.unlink(missing_ok=True)

    def _remember(self, *changes: Change) -> None:
        """Record changes, except to values that were changed before: only the first has the user's value."""
        recorded = {(earlier.entry_name, *earlier.keys) for earlier in self._record.changes}
        for change in changes:
            if (change.entry_name, *change.keys) not in recorded:
                self._record.changes.append(change)


def _revert(file: ConfigFile, changes: list[Change]) -> list[str]:
    """Undo changes in a file that may have been edited since, and return notes for the user."""
    notes = []
    restored: dict[KeyPath, Any] = {}
    for change in changes:
        keys = tuple(change.keys)
        current = restored.get(keys, file.get(keys))
        if change.kind == "allowed":
            others = [name for name in current or () if name != change.entry_name]
            if others:  # An empty list would allow every server.
                restored[keys] = others
        elif change.kind == "removed" and current not in (None, change.before):
            notes.append(f"{file.path} has a new {keys[-1]!r}, which stays in place of the old one.")
        elif change.kind == "removed" or (change.kind == "disabled" and current is False):
            restored[keys] = change.before
    file.update(restored)
    # Ferrule's own entries go last, so that their section is never empty.
    file.update({tuple(change.keys): change.before for change in changes if change.kind == "added"})
    return notes


def _read_record(path: Path) -> Record:
    try:
        return msgspec.json.decode(read_bytes(path), type=Record)
    except msgspec.DecodeError as error:
        raise SetupError(f"{path}, the record of an earlier install, is damaged: {error}") from None
