"""This module parses a SOURCE argument of the command line."""

import os
import re
import shlex
from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

from msgspec import Struct

from ferrule.core.errors import SetupError
from ferrule.core.names import suggest

BUILT_IN = ("files", "shell", "memory", "web", "visualiser", "desktop", "tutorial")
DEFAULT_FOLDERS = "skills"
"""The SOURCE that stands for the default skill folders."""
_SPEC_URL = re.compile(r"(?:\.json|\.ya?ml|/openapi|/swagger|/api-docs)/?$", re.IGNORECASE)


class Source(Struct, frozen=True):
    """A Source is a parsed SOURCE argument. Parsing reads no file's content."""

    kind: Literal["built-in", "python", "module", "folder", "document", "openapi", "server"]
    location: str
    """A name, a URL or an absolute path."""
    member: str = ""
    """The part after the colon in `file.py:name` or `module:name`."""

    @classmethod
    def parse(cls, text: str, folder: Path) -> Self:
        """Parse a SOURCE. A built-in name wins over a file of that name, which can be written `./name`."""
        if text in BUILT_IN:
            return cls("built-in", text)
        if text == DEFAULT_FOLDERS:
            return cls("folder", text)
        if re.match("https?://", text, re.IGNORECASE):
            return cls("openapi" if _SPEC_URL.search(_url_path(text)) else "server", text)
        path = path_from(folder, text)
        if text and os.path.isdir(path):
            return cls("folder", path)
        if file := re.fullmatch(r"(.+\.py)(?::(\w+))?", path):
            if not os.path.isfile(file[1]):
                raise SetupError(f"There is no file {file[1]}.")
            return cls("python", file[1], file[2] or "")
        if text and os.path.exists(path):
            is_skill = text.endswith("SKILL.md")
            return cls("folder", os.path.dirname(path)) if is_skill else cls("document", path)
        if module := re.fullmatch(r"([\w.]+):([^\W\d]\w*)", text):
            return cls("module", module[1], module[2])
        from glob import escape, iglob

        with_suffixes = [text + similar.removeprefix(path) for similar in iglob(f"{escape(path)}.*")]
        hint = suggest(text, [*BUILT_IN, DEFAULT_FOLDERS, *with_suffixes])
        raise SetupError(f"{text!r} is not a file, a URL or a built-in skill.{hint}")

    def __str__(self) -> str:
        return f"{self.location}:{self.member}" if self.member else self.location


def path_from(folder: Path, path: str) -> str:
    """Return the absolute form of a path that is relative to `folder`, with `~` expanded."""
    return os.path.abspath(folder / os.path.expanduser(path))


def split_command(line: str) -> list[str]:
    """Split a command into words as a shell does, but keep backslashes. Raises `ValueError`."""
    words = shlex.shlex(line, posix=True)
    words.whitespace_split = True
    words.commenters = ""
    words.escape = ""
    return list(words)


def _url_path(url: str) -> str:
    try:
        return urlsplit(url).path
    except ValueError as error:
        raise SetupError(f"{url} is not a URL: {error}.") from None
