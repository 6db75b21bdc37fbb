"""The edits that Ferrule makes to a host's config, with a record from which `uninstall` undoes them."""

import os
from hashlib import sha256
from pathlib import Path
from typing import Any, Literal

import msgspec

from ferrule.cli.hosts.file import ConfigFile
from ferrule.cli.hosts.known import Host
from ferrule.core.data import Json, digest
from ferrule.core.errors import SetupError
from ferrule.sources.documents import read_bytes, write_document
from ferrule.system.disk import user_folder

ALLOW_LIST = ["mcp", "allowed"]
"""Gemini CLI starts only the servers that are listed here, if any are."""


class Change(msgspec.Struct):
    kind: Literal["added", "removed", "disabled", "allowed"]
    entry_name: str
    """The entry of Ferrule's for whose sake it was made."""
    keys: list[str]
    before: Any = None


class Record(msgspec.Struct):
    """A Record holds whatever secrets the config does, so it is kept where only its owner can read it."""

    host: str
    path: str
    original: bytes | None
    """The file without Ferrule's changes, or None if there was no file."""
    written_sha256: str = ""
    changes: list[Change] = []


def recorded_files(host: Host) -> list[Path]:
    records = map(_read_record, sorted((user_folder("state") / "installs").glob("*.json")))
    return [Path(record.path) for record in records if record.host == host.name]


class HostEdits:
    """HostEdits changes one config. Nothing is written before `save`."""

    def __init__(self, host: Host, path: Path) -> None:
        self.host = host
        self.file = ConfigFile(path)
        self.notes: list[str] = []
        """What the user should be told."""
        real_path = os.path.realpath(path)
        self._record_file = user_folder("state") / "installs" / f"{digest(real_path)[:16]}.json"
        self._record = Record(host.name, real_path, self.file.saved)
        if self._record_file.exists():
            self._record = _read_record(self._record_file)
            if self._record.written_sha256 != sha256(self.file.data).hexdigest():
                # The host or the user has changed the file since, and those changes have to outlast ours.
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
        """Write Ferrule's entry, and see that the host will start it."""
        name = keys[-1]
        self._remember(Change("added", name, keys, self.file.get(keys)))
        self.file.set(keys, entry)
        allowed = self.file.get(ALLOW_LIST)
        if allowed and isinstance(allowed, list) and name not in allowed:
            self._remember(Change("allowed", name, ALLOW_LIST))
            self.file.set(ALLOW_LIST, [*allowed, name])
        if name in (self.file.get(["mcp", "excluded"]) or ()):
            self.notes.append(f"{self.file.path} lists {name!r} under mcp.excluded, so it will not start.")

    def switch_off(self, keys: list[str], entry_name: str) -> None:
        """Stop the host from starting a server. Most hosts have no flag for that, so the entry has to go."""
        if self.host.has_enabled_flag:
            flag = [*keys, "enabled"]
            self._remember(Change("disabled", entry_name, flag, self.file.get(flag)))
            self.file.set(flag, False)
        else:
            # Of an entry that the user has added again, the newer form is the one to give back.
            self._record.changes = [change for change in self._record.changes if change.keys != keys]
            self._remember(Change("removed", entry_name, keys, self.file.get(keys)))
            self.file.set(keys, None)

    def undo(self, entry_name: str | None) -> None:
        """Undo the changes that were made for one entry, or else all of them."""
        changes = self._record.changes
        kept = [change for change in changes if entry_name not in (None, change.entry_name)]
        self.notes += _revert(self.file, [change for change in changes if change not in kept])
        if changes and not kept:
            self.file.load(self._record.original or b"")
        self._record.changes = kept

    def save(self) -> None:
        path, record = self.file.path, self._record
        if (read_bytes(path) if path.exists() else None) != self.file.saved:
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

    def _remember(self, change: Change) -> None:
        """Only the first change of a value knows what the user had there."""
        for earlier in self._record.changes:
            if (earlier.keys, earlier.entry_name) == (change.keys, change.entry_name):
                return
        self._record.changes.append(change)


def _revert(file: ConfigFile, changes: list[Change]) -> list[str]:
    """Undo changes one by one, in a file that may have been edited since. Returns notes for the user."""
    notes = []
    # Entries come back before ours goes, so that their section is never empty.
    for change in sorted(changes, key=lambda change: change.kind == "added"):
        now = file.get(change.keys)
        if change.kind == "allowed":
            others = [name for name in now or () if name != change.entry_name]
            if others:  # An empty list would allow every server.
                file.set(change.keys, others)
        elif change.kind == "removed" and now not in (None, change.before):
            notes.append(f"{file.path} has a new {change.keys[-1]!r}, which stays in place of the old one.")
        elif change.kind != "disabled" or now is False:
            file.set(change.keys, change.before)
    return notes


def _read_record(path: Path) -> Record:
    try:
        return msgspec.json.decode(read_bytes(path), type=Record)
    except msgspec.DecodeError as error:
        raise SetupError(f"{path}, the record of an earlier install, is damaged: {error}") from None
