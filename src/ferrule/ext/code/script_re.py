r"""This module runs inside the interpreter, as `re`, for a script that calls `sub` or `subn`.

The interpreter's own `sub` reads `\1px` as a group named `1px`, and replaces a missing group with nothing, so
a script would delete text with no error. It also leaves `\n` as two characters, and takes no function.
"""

import re
from re import ASCII, DOTALL, IGNORECASE, MULTILINE, NOFLAG, A, I, M, Match, S, error, escape  # noqa: F401
from typing import Any

_PIECE = re.compile(r"(\\g<(\w+)>|\\([1-9]\d?)|\\.?|[^\\]+)", DOTALL)
_ESCAPES = {r"\a": "\a", r"\b": "\b", r"\f": "\f", r"\n": "\n", r"\r": "\r", r"\t": "\t", r"\v": "\v"}

PatternError = error


class Pattern:
    """A Pattern is a compiled pattern whose `sub` is the one in this module."""

    def __init__(self, compiled: Any) -> None:
        self.compiled = compiled
        self.pattern = compiled.pattern
        self.flags = compiled.flags

    def __eq__(self, other: object) -> bool:
        return bool(self.compiled == _unwrapped(other))

    def __hash__(self) -> int:
        return hash(self.pattern)

    def __repr__(self) -> str:
        return repr(self.compiled)

    def search(self, string: str) -> Any:
        return self.compiled.search(string)

    def match(self, string: str) -> Any:
        return self.compiled.match(string)

    def fullmatch(self, string: str) -> Any:
        return self.compiled.fullmatch(string)

    def findall(self, string: str) -> Any:
        return self.compiled.findall(string)

    def finditer(self, string: str) -> Any:
        return self.compiled.finditer(string)

    def split(self, string: str, maxsplit: int = 0) -> Any:
        return self.compiled.split(string, maxsplit)

    def sub(self, repl: Any, string: str, count: int = 0) -> str:
        return sub(self, repl, string, count)

    def subn(self, repl: Any, string: str, count: int = 0) -> tuple[str, int]:
        return subn(self, repl, string, count)


def compile(pattern: Any, flags: int = 0) -> Pattern:
    return Pattern(re.compile(_unwrapped(pattern), flags))


def search(pattern: Any, string: str, flags: int = 0) -> Any:
    return re.search(_unwrapped(pattern), string, flags)


def match(pattern: Any, string: str, flags: int = 0) -> Any:
    return re.match(_unwrapped(pattern), string, flags)


def fullmatch(pattern: Any, string: str, flags: int = 0) -> Any:
    return re.fullmatch(_unwrapped(pattern), string, flags)


def findall(pattern: Any, string: str, flags: int = 0) -> Any:
    return re.findall(_unwrapped(pattern), string, flags)


def finditer(pattern: Any, string: str, flags: int = 0) -> Any:
    return re.finditer(_unwrapped(pattern), string, flags)


def split(pattern: Any, string: str, maxsplit: int = 0, flags: int = 0) -> Any:
    return re.split(_unwrapped(pattern), string, maxsplit=maxsplit, flags=flags)


def sub(pattern: Any, repl: Any, string: str, count: int = 0, flags: int = 0) -> str:
    if not isinstance(repl, str):
        return _with_function(repl, finditer(pattern, string, flags), string, count)
    if "\\" in repl:
        first_match = search(pattern, string, flags)
        if first_match is None:
            return string
        repl = _plain_template(repl, first_match)
    return re.sub(_unwrapped(pattern), repl, string, count=count, flags=flags)


def subn(pattern: Any, repl: Any, string: str, count: int = 0, flags: int = 0) -> tuple[str, int]:
    found = len(findall(pattern, string, flags))
    return sub(pattern, repl, string, count, flags), min(found, count or found)


def _unwrapped(pattern: Any) -> Any:
    return pattern.compiled if isinstance(pattern, Pattern) else pattern


def _plain_template(template: str, first_match: Any) -> str:
    r"""Return a template in the form that the interpreter reads as Python does, with groups as `\g<1>`."""
    pieces = []
    for piece, name, number in _PIECE.findall(template):
        group = name or number
        if group:
            # This raises IndexError if the pattern has no such group.
            first_match.group(int(group) if group.isdigit() else group)
            pieces.append(f"\\g<{group}>")
        else:
            pieces.append(_ESCAPES.get(piece, piece))
    return "".join(pieces)


def _with_function(function: Any, matches: Any, string: str, count: int) -> str:
    pieces = []
    position = 0
    for found in list(matches)[: count or None]:
        start, end = found.span()
        pieces += [string[position:start], function(found)]
        position = end
    return "".join(pieces) + string[position:]
