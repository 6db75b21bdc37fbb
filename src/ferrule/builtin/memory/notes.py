"""This module defines a note, its namespace and a filter, and reads the notes that Goose has saved."""

import os
import re
import sys
from hashlib import sha256
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from ferrule import Context, ToolError, search_terms
from ferrule.workspace import provenance

Scope = Literal["project", "global"]


class Note(Struct):
    key: str
    content: str
    category: str
    tags: tuple[str, ...]
    scope: Scope
    untrusted: bool
    """This is true if the note was saved after untrusted input, which may have dictated it."""

    def terms(self) -> list[str]:
        """Return the note's search terms. Those of the key and the tags are repeated, to count twice."""
        heading = search_terms(" ".join([self.key, *self.tags]), stop_words=True)
        return 2 * heading + search_terms(f"{self.content} {self.category}", stop_words=True)


class Filter(NamedTuple):
    """A Filter says which notes a request is about. Only a search looks at the tag."""

    spaces: list[str]
    category: str | None = None
    tag: str | None = None


def space_of(scope: Scope, ctx: Context) -> str:
    """Return the namespace in which this caller's notes of a scope are stored."""
    if scope == "project":
        return fingerprint(f"project\0{ctx.caller.id}\0{ctx.root}")
    return fingerprint(f"global\0{ctx.caller.id}")


def fingerprint(text: str) -> str:
    return sha256(text.encode(errors="surrogateescape")).hexdigest()[:20]


def goose_folder(scope: Scope) -> Path:
    if scope == "project":
        return Path(".goose/memory")
    if sys.platform == "win32":
        return Path(os.environ["APPDATA"], "Block/goose/config/memory")
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "goose/memory")


def read_goose_notes(folder: Path, scope: Scope, untrusted: bool) -> list[Note]:
    """Return Goose's notes in a folder. Each file is a category, and blank lines separate its notes."""
    # A link in a cloned project could point at any file.
    files = sorted(path for path in folder.glob("*.txt") if path.is_file() and not path.is_symlink())
    if not files:
        raise ToolError(f"There are no <category>.txt files in {folder}.")
    notes = {}
    for path in files:
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeError as error:
            raise ToolError(f"{path} is not UTF-8, so nothing was imported: {error}") from None
        is_untrusted = untrusted or provenance.is_untrusted(str(path.resolve()))
        for entry in re.split(r"\n[ \t]*\n", text):
            if not entry.strip():
                continue
            tags, content = _split_tags(entry.strip())
            key = f"{path.stem}-{fingerprint(content)[:12]}"
            notes[key] = Note(key, content, path.stem, tuple(tags), scope, is_untrusted)
    return list(notes.values())


def _split_tags(entry: str) -> tuple[list[str], str]:
    """Return the tags and the content of one of Goose's notes, which may start with a line `# tag tag`."""
    first_line, _, rest = entry.partition("\n")
    if first_line.startswith("#") and rest:
        return first_line[1:].split(), rest
    return [], entry
