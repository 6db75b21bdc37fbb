"""A note, whose it is, and Goose's files of them."""

import os
import re
import sys
from hashlib import sha256
from pathlib import Path
from typing import Literal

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
    """It was saved after untrusted input, which may have dictated it."""

    def heading(self) -> list[str]:
        return search_terms(" ".join([self.key, *self.tags]), stop_words=True)

    def terms(self) -> list[str]:
        """The heading's count twice."""
        return 2 * self.heading() + search_terms(f"{self.content} {self.category}", stop_words=True)


def in_heading(term: str) -> str:
    """What the index holds for a term of a key or a tag. No word has this sign."""
    return f"§{term}"


def spaces(ctx: Context, scope: str) -> list[str]:
    """The names under which this caller's notes of a scope, or of `all`, are kept."""
    owners = {"project": f"{ctx.caller.id}\0{ctx.root}", "global": ctx.caller.id}
    return [fingerprint(f"{name}\0{owner}") for name, owner in owners.items() if scope in (name, "all")]


def fingerprint(text: str) -> str:
    return sha256(text.encode(errors="surrogateescape")).hexdigest()[:20]


def goose_folder(scope: Scope) -> Path:
    if scope == "project":
        return Path(".goose/memory")
    if sys.platform == "win32":
        return Path(os.environ["APPDATA"], "Block/goose/config/memory")
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "goose/memory")


def read_goose_notes(folder: Path, scope: Scope, untrusted: bool) -> list[Note]:
    """Each file is a category. Blank lines part its notes, and a note may start with `# tag tag`."""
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
        for entry in filter(None, map(str.strip, re.split(r"\n[ \t]*\n", text))):
            head, _, rest = entry.partition("\n")
            tags, content = (head[1:].split(), rest) if head.startswith("#") and rest else ([], entry)
            key = f"{path.stem}-{fingerprint(content)[:12]}"
            notes[key] = Note(key, content, path.stem, tuple(tags), scope, is_untrusted)
    return [*notes.values()]
