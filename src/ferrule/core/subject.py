"""This module defines subjects: what a call acts on, which the part of a rule in parentheses matches."""

import os
import re
from typing import Self
from urllib.parse import urlsplit

from msgspec import Struct

_PLAIN_NAME = re.compile(r"[^/.~][^/]*")


class Subject(Struct, frozen=True):
    """A Subject is a path, command or host that a call acts on.

    A deny or ask rule applies if it matches any of a call's subjects. Allow rules must match all of them.
    """

    text: str
    aliases: tuple[str, ...] = ()
    """These are other spellings. Matching one is enough for a deny or ask rule, never for an allow rule."""
    is_path: bool = False
    """If this is true, globs match as they do for paths: `*` stops at a slash, and `**` does not."""
    opaque: bool = False
    """If this is true, the real subject is unknown: no allow rule covers it, and any deny rule might."""
    incidental: bool = False
    """If this is true, only deny and ask rules consider the subject."""
    root: str = ""
    """This is the folder that a path is relative to."""
    scope: str = ""
    """A grant for this subject covers all subjects with the same scope, such as `git commit`.

    By default, a path's scope is its folder, and any other subject's scope is the subject itself.
    """
    reading: "Subject | None" = None
    """If the subject is a string of no known kind, this is the same string interpreted as a path."""
    url: str = ""
    """This is the URL that a host was taken from."""
    is_number: bool = False
    """If this is true, a rule that names another argument does not match the subject."""

    @classmethod
    def path(cls, path: str | os.PathLike[str], root: str | os.PathLike[str]) -> Self:
        """Return the subject for a path, with links resolved, and relative to the root if it is inside."""
        prefix = os.path.join(root, "")
        path = os.fspath(path)
        if os.name == "posix" and _PLAIN_NAME.fullmatch(path) and not os.path.islink(prefix + path):
            # Most of a call's strings are not paths at all, and resolving each would cost ten times this.
            return cls(path, (prefix + path,), is_path=True, root=prefix)
        written = os.path.join(root, os.path.expanduser(path))
        absolute_paths = [os.path.realpath(written), os.path.normpath(written)]
        spellings = [_relative_if_inside(prefix, absolute) for absolute in absolute_paths] + absolute_paths
        text, *aliases = dict.fromkeys(spelling.replace(os.sep, "/") for spelling in spellings)
        return cls(text, tuple(aliases), is_path=True, root=prefix)

    @classmethod
    def host(cls, url: str) -> Self:
        """Return the subject for the host of a URL, in lower case."""
        try:
            host = (urlsplit(url if "//" in url else f"//{url}").hostname or "").rstrip(".")
        except ValueError:
            host = ""
        # URL parsers disagree about backslashes, escapes and Unicode, so the tool might reach another host.
        is_plain = host.isascii() and "%" not in host and "\\" not in url
        return cls(host, (url,), opaque=not (host and is_plain), url=url)


def _relative_if_inside(prefix: str, path: str) -> str:
    """Return a path relative to the folder that `prefix` names, or unchanged if it is outside."""
    with_separator = os.path.join(path, "")
    return with_separator.removeprefix(prefix)[:-1] or "."
