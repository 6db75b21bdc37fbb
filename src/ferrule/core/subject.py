"""What a call acts on, for the part of a rule that stands in brackets."""

import os
import re
from collections.abc import Collection, Iterator
from typing import Any, Self
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from ferrule.core.data import Json, to_text

_SHELL_SYNTAX = re.compile(r"[;&|$`<>()\n]")
_WORDS = re.compile(r"[_-]|(?<=[a-z])(?=[A-Z])")
_SLASHES = re.compile(r"[/\\]")
_ONE_WORD = re.compile(r"[^\s\0[\]]{1,4096}")
# By the last word of an argument's name.
_KINDS = {
    **dict.fromkeys(("path", "paths", "filepath", "file", "files", "filename", "dir", "directory"), "path"),
    **dict.fromkeys(("folder", "cwd", "src", "dst", "dest"), "path"),
    **dict.fromkeys(("url", "urls", "host", "hostname"), "host"),
    **dict.fromkeys(("command", "cmd"), "command"),
}


class Subject(Struct, frozen=True):
    """A path, command or host. Deny and ask rules need one subject to match; allow rules need all."""

    text: str
    aliases: tuple[str, ...] = ()
    """Other spellings. They are enough for a deny or ask rule, and never for an allow rule."""
    is_path: bool = False
    """`*` stops at a slash, and `**` does not."""
    opaque: bool = False
    """What it really is cannot be known: no allow rule covers it, and any deny rule might."""
    incidental: bool = False
    """Only deny and ask rules look at it."""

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
        # URL parsers disagree about backslashes, escapes and Unicode, so the tool might reach another host.
        is_plain = host.isascii() and "%" not in host and "\\" not in url
        return cls(host, (url,), opaque=not (host and is_plain))


def infer_subjects(arguments: Json, root: os.PathLike[str], paths: Collection[str] = ()) -> list[Subject]:
    """The subjects of a tool that declares none. Deny and ask rules see every value, however deep.

    An allow rule has to cover the paths, hosts and commands; or if there are none, the strings; or else the
    numbers. `paths` names the keys that the schema says are paths.
    """
    named: list[Subject] = []
    strings: list[Subject] = []
    numbers: list[Subject] = []
    readings: list[Subject] = []
    for key, value in _leaves("", arguments):
        kind = "path" if key in paths else _KINDS.get(_WORDS.split(key)[-1].lower())
        if not isinstance(value, str):
            numbers.append(Subject(to_text(value).removesuffix(".0")))
        elif kind == "command":
            named.append(Subject(value.strip(), opaque=bool(_SHELL_SYNTAX.search(value))))
        elif kind:
            named.append(Subject.host(value) if kind == "host" else Subject.path(value, root))
        else:
            strings.append(Subject(value, (value.strip(),), opaque=".." in _SLASHES.split(value)))
            if _ONE_WORD.fullmatch(value):
                readings.append(Subject.host(value) if "://" in value else Subject.path(value, root))
    if any(each.is_path for each in named):  # Beside one path, what looks like another probably is.
        named += [each for each in readings if each.is_path and "/" in each.text]
    main = named or strings or numbers
    rest = (each for group in (strings, numbers, readings) if group is not main for each in group)
    return main + [replace(each, incidental=True, opaque=False) for each in rest]


def _leaves(key: str, data: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(data, dict):
        for name, value in data.items():
            yield from _leaves(name, value)
    elif isinstance(data, list | tuple):
        for value in data:
            yield from _leaves(key, value)
    elif data is not None and not isinstance(data, bool):
        yield key, data
