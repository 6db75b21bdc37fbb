"""What a call acts on, for the part of a rule that stands in brackets."""

import os
import re
from typing import Self
from urllib.parse import urlsplit

from msgspec import Struct

from ferrule.core.data import Json

_SHELL_SYNTAX = re.compile(r"[;&|$`<>()\n]")


class Subject(Struct, frozen=True):
    """A path, command or host. Deny and ask rules need one subject to match; allow rules need all."""

    text: str
    aliases: tuple[str, ...] = ()
    """Other spellings. They are enough for a deny or ask rule, and never for an allow rule."""
    is_path: bool = False
    """`*` stops at a slash, and `**` does not."""
    opaque: bool = False
    """What it really is cannot be known: no allow rule covers it, and any deny rule might."""

    @classmethod
    def path(cls, path: str | os.PathLike[str], root: str | os.PathLike[str]) -> Self:
        """A path with its links resolved, relative to the root if it lies inside."""
        prefix = os.path.join(root, "")
        written = os.path.join(root, os.path.expanduser(path))
        real, plain = os.path.realpath(written), os.path.normpath(written)
        spellings = [os.path.join(each, "").removeprefix(prefix)[:-1] or "." for each in (real, plain)]
        text, *aliases = (each.replace(os.sep, "/") for each in (*spellings, real, plain))
        return cls(text, tuple(aliases), is_path=True)

    @classmethod
    def host(cls, url: str) -> Self:
        """The host of a URL, in lower case."""
        host = (urlsplit(url if "//" in url else f"//{url}").hostname or "").rstrip(".")
        # URL parsers disagree about backslashes and escapes, so the tool might reach another host.
        return cls(host, opaque=not host or "\\" in url or "%" in host)


def infer_subjects(arguments: Json, root: os.PathLike[str]) -> list[Subject]:
    """The subjects of a tool that declares none: its paths, commands and hosts, or else all its strings."""
    named, others = [], []
    for key, value in arguments.items():
        for text in value if isinstance(value, list) else [value]:
            if not isinstance(text, str):
                continue
            if key.lower().endswith(("path", "paths", "file", "filename")):
                named.append(Subject.path(text, root))
            elif key in ("url", "urls", "host"):
                named.append(Subject.host(text))
            elif key == "command":
                named.append(Subject(text.strip(), opaque=bool(_SHELL_SYNTAX.search(text))))
            else:
                others.append(Subject(text))
    return named or others
