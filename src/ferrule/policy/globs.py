"""Translate globs into RE2 patterns, for rules and for searches.

A model chooses the text that is matched, so matching must take linear time.
"""

import re
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

_TEXT_TOKEN = re.compile(r"\[[*?[{\\]\]|.", re.DOTALL)
_PATH_TOKEN = re.compile(
    r"(?:^|(?<=/))\*\*/|/\*\*$|\*\*|\[[^]/]{1,100}\]|\{(?:[^{}]|\{[^{}]*\})*+\}|\\?.", re.DOTALL
)
_TEXT_WILDCARDS = {"*": ".*", "?": "."}
_PATH_WILDCARDS = {"**/": "(?:.*/)?", "/**": "(?:/.*)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_CHOICE = re.compile(r"(?:^|,)((?:[^{},]|\{[^{}]*\})*)")
_RANGE = re.compile(r"(.)(?:-(.))?", re.DOTALL)
_SPECIAL = re.compile(r"[*?[{\\]")


class GlobIndex:
    """A GlobIndex finds the globs that match a name, without trying every one of them.

    Each glob is indexed by its rarest run of literal characters, which a matching name has to contain.
    """

    def __init__(self, globs: Iterable[str]) -> None:
        runs = {glob: re.split(r"[*?]+", glob.strip("*?")) for glob in globs}
        self._plain = {glob for glob in runs if runs[glob] == [glob]}
        counts = Counter(run for glob in runs for run in runs[glob])
        self._by_run: dict[str, list[str]] = {}
        for glob in sorted(runs.keys() - self._plain):
            self._by_run.setdefault(min(runs[glob], key=counts.__getitem__), []).append(glob)
        self._lengths = {len(run) for run in self._by_run}

    def matching(self, name: str) -> list[str]:
        found = [name] if name in self._plain else []
        runs = {name[at : at + length] for length in self._lengths for at in range(len(name) - length + 1)}
        for run in sorted(self._by_run.keys() & runs):
            found += [glob for glob in self._by_run[run] if fnmatchcase(name, glob)]
        return found


def escape(text: str) -> str:
    """Return a glob that matches only this text."""
    return _SPECIAL.sub(r"[\g<0>]", text)


def text_pattern(glob: str) -> str:
    """Return the pattern for a text glob, in which `*` matches anything and `?` matches one character."""
    tokens = _TEXT_TOKEN.findall(glob)
    return "".join(_TEXT_WILDCARDS.get(token) or _literal(token[1:-1] or token) for token in tokens)


def path_pattern(glob: str) -> str:
    """Return the pattern for a path glob.

    `*` and `?` stop at a slash, and `**` does not. `[a-c]` and `{py,md}` list alternatives.
    """
    return "".join(map(_path_piece, _PATH_TOKEN.findall(glob)))


def _path_piece(token: str) -> str:
    if len(token) < 3 or token in _PATH_WILDCARDS:
        return _PATH_WILDCARDS.get(token) or _literal(token.removeprefix("\\") or token)
    inside = token[1:-1]
    if token == escape(inside):
        return _literal(inside)
    if token[0] == "{":
        choices = [path_pattern(choice) for choice in _CHOICE.findall(inside)]
    else:
        choices = _character_class(inside)
    # The token also matches itself, since real folders have such names, as in app/[id]/page.tsx.
    return f"(?:{'|'.join([*choices, _literal(token)])})"


def _character_class(inside: str) -> list[str]:
    """Return a list with the pattern for a character class. An invalid one, like [user-id], gives []."""
    is_negated = inside[0] in "!^"
    listed = inside[1:] if is_negated else inside
    ranges = [(first, last or first) for first, last in _RANGE.findall(listed)]
    if not ranges or any(first > last for first, last in ranges):
        return []
    members = "".join(f"{_literal(first)}-{_literal(last)}" for first, last in ranges)
    return [f"[^/{members}]" if is_negated else f"[{members}]"]


def _literal(text: str) -> str:
    import re2

    return str(re2.escape(text))
