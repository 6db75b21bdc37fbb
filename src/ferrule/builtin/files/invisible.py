"""Explain failed matches caused by characters that a model cannot see or cannot tell from a space."""

import os
import re
import unicodedata

from ferrule import Context, ToolError
from ferrule.workspace import paths

_SPACES = re.compile(r"[\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]")
_NO_WIDTH = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u206f"
    r"\ufe00-\ufe0f\ufeff\U000e0000-\U000e01ef]"
)


def as_it_looks(text: str) -> str:
    """Return text with plain spaces and composed accents, and without zero-width characters."""
    return unicodedata.normalize("NFC", _NO_WIDTH.sub("", _SPACES.sub(" ", text)))


def named(text: str) -> str:
    """Return the code points and names of the first few invisible or combining characters in a text."""
    found = [
        character
        for character in dict.fromkeys(text)
        if as_it_looks(character) != character or unicodedata.combining(character)
    ]
    names = [f"U+{ord(odd):04X} ({unicodedata.name(odd, 'control').lower()})" for odd in found[:5]]
    return ", ".join(names)


def explain_text(lines: list[str], wanted: str) -> str:
    """Say where a file has text that only looks like `wanted`, or return an empty string."""
    looks = as_it_looks("\n".join(lines) + "\n")
    wanted_looks = as_it_looks(wanted)
    index = looks.find(wanted_looks) if wanted_looks else -1
    if index < 0:
        return ""
    first = looks.count("\n", 0, index)
    passage = "\n".join(lines[first : first + wanted_looks.rstrip("\n").count("\n") + 1])
    return (
        f"The text at line {first + 1} differs only in invisible characters. The file has "
        f"{named(passage) or 'none'}, and old_string has {named(wanted) or 'none'}."
    )


def require_exact_name(place: paths.Place, ctx: Context) -> None:
    """Raise `ToolError` if a path is absent, but one that looks the same is there and may be read."""
    if os.path.lexists(place.path):
        return
    found = _lookalike(str(ctx.root), place.name)
    try:
        if not found or paths.may_read(found, ctx).effect != "allow":
            return
    except ToolError:
        return
    raise ToolError(
        f"There is no {place.name}, but there is {found!a}, which differs only in invisible characters. "
        f"It has {named(found) or 'none'}, and the path given has {named(place.name) or 'none'}."
    )


def _lookalike(root: str, path: str) -> str | None:
    """Return an existing path that looks like the given one, if there is one."""
    parts: list[str] = []
    for part in path.split("/"):
        try:
            names = os.listdir(os.path.join(root, *parts))
        except OSError:
            return None
        if part not in names:
            looks = as_it_looks(part)
            similar = [name for name in names if as_it_looks(name) == looks]
            if not similar:
                return None
            part = similar[0]
        parts.append(part)
    return "/".join(parts)
