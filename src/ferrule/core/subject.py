"""What a call acts on, for the part of a rule that stands in brackets."""

import os
import re
from typing import Self
from urllib.parse import urlsplit

from msgspec import Struct

_PLAIN_NAME = re.compile(r"[^/.~][^/]*")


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
    root: str = ""
    """What a path is relative to."""
    scope: str = ""
    """What a grant for it covers, such as `git commit`: the subjects with the same scope. Left out, a
    path's scope is its folder, and any other subject's is itself."""
    reading: "Subject | None" = None
    """For a string of no known kind, what it would be as a path."""
    url: str = ""
    """The URL that a host was taken from."""

    @classmethod
    def path(cls, path: str | os.PathLike[str], root: str | os.PathLike[str]) -> Self:
        """A path with its links resolved, relative to the root if it lies inside."""
        prefix = os.path.join(root, "")
        path = os.fspath(path)
        if os.name == "posix" and _PLAIN_NAME.fullmatch(path) and not os.path.islink(prefix + path):
            # Most of a call's strings are not paths at all, and resolving each would cost ten times this.
            return cls(path, (prefix + path,), is_path=True, root=prefix)
        written = os.path.join(root, os.path.expanduser(path))
        real, plain = os.path.realpath(written), os.path.normpath(written)
        spellings = [os.path.join(each, "").removeprefix(prefix)[:-1] or "." for each in (real, plain)]
        text, *aliases = dict.fromkeys(each.replace(os.sep, "/") for each in (*spellings, real, plain))
        return cls(text, tuple(aliases), is_path=True, root=prefix)

    @classmethod
    def host(cls, url: str) -> Self:
        """The host of a URL, in lower case."""
        try:
            host = (urlsplit(url if "//" in url else f"//{url}").hostname or "").rstrip(".")
        except ValueError:
            host = ""
        # URL parsers disagree about backslashes, escapes and Unicode, so the tool might reach another host.
        is_plain = host.isascii() and "%" not in host and "\\" not in url
        return cls(host, (url,), opaque=not (host and is_plain), url=url)
