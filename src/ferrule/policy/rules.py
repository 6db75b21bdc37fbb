"""One line of a policy: `tool`, `tool(subject)`, either followed by `by caller`."""

import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Literal, Self

from msgspec import Struct

from ferrule.core.errors import DefinitionError
from ferrule.core.subject import Subject
from ferrule.core.verdict import Caller
from ferrule.policy.globs import path_pattern, text_pattern

RuleKind = Literal["allow", "ask", "deny", "allow_tainted"]

Matcher = Callable[[str], bool]
_SYNTAX = re.compile(r"([\w*?-]+)(?:\(([^\0]+)\))?(?: +by +(\S+))?")
_LABEL = re.compile(r"^(?:[a-z_]+=|domain:)")
_LISTING_COMMA = re.compile(r",(?![^{]*\})")


class Rule(Struct, frozen=True):
    kind: RuleKind
    text: str
    tool: str
    subject: str | None
    caller: str | None

    @classmethod
    def parse(cls, kind: RuleKind, text: str) -> Self:
        match = _SYNTAX.fullmatch(text.strip())
        if not match:
            hint = "write a tool name or glob, such as github__*, write_file(docs/**) or deploy by alice"
            raise DefinitionError(f"Rule {text!r}", [hint])
        return cls(kind, match[0], match[1], match[2], match[3])

    @property
    def restricts(self) -> bool:
        return self.kind in ("deny", "ask")

    @property
    def names_many(self) -> bool:
        return "*" in self.tool or "?" in self.tool

    def applies_to(self, tool: str, caller: Caller) -> bool:
        if not fnmatchcase(tool, self.tool):
            return False
        if self.caller is None:
            return True
        fold: Callable[[str], str] = str.lower if self.restricts else str
        for glob in fold(self.caller).split(","):
            names = caller.scopes if glob.startswith("scope:") else [caller.id]
            if any(fnmatchcase(fold(name), glob.removeprefix("scope:")) for name in names):
                return True
        return False

    def matches(self, subject: Subject) -> bool:
        """Whether the rule reaches a subject: generously if it restricts, and strictly if it permits."""
        if self.subject is None:
            return True
        if self.restricts:
            return _reaches(self.subject, subject)
        # `**` is the workspace. Only a rule that starts at the top reaches outside it.
        is_outside = subject.is_path and os.path.isabs(subject.text)
        if subject.opaque or (is_outside and self.subject[0] in "*?[{"):
            return False
        return _exact_matcher(self.subject, subject.is_path)(subject.text)


def flag_for(kind: RuleKind) -> str:
    """The command line's option for a kind of rule."""
    return f"--{kind.replace('_', '-')}"


def _reaches(glob: str, subject: Subject) -> bool:
    match = _generous_matcher(glob, subject.is_path)
    if not subject.root or os.path.isabs(subject.text):
        return any(map(match, (subject.text, *subject.aliases)))
    match_from_top = _generous_matcher(glob, True, subject.root)
    return match(subject.text) or any(
        (match_from_top if os.path.isabs(each) else match)(each) for each in subject.aliases
    )


@lru_cache(maxsize=4096)
def _generous_matcher(glob: str, is_path: bool, root: str = "") -> Matcher:
    """A restricting rule that silently matched nothing would be a hole, so each likely reading counts.

    With a root, it is for the absolute spellings of the paths inside that.
    """
    bare = _LABEL.sub("", glob.strip()).strip("\"'")
    if is_path:
        listed = (each.strip(" \"'") for each in _LISTING_COMMA.split(bare))
        globs = {spelling for each in (glob, *filter(None, listed)) for spelling in _as_in_gitignore(each)}
        globs = {each for each in globs if not (root and _meets_by_chance(each, root))}
    else:
        globs = {glob, bare or glob}
        if bare.endswith(":*"):  # As Claude Code spells a command's prefix.
            globs |= {bare[:-2], f"{bare[:-2]} *"}
    return _matcher("(?i)" + "|".join(_pattern(each, is_path) for each in sorted(globs)))


def _meets_by_chance(glob: str, root: str) -> bool:
    """A rule on `data/` is not about all of a project that lies in /data."""
    return glob.startswith("*") and _matcher(f"(?i){_pattern(glob, True)}")(root.replace(os.sep, "/"))


def _as_in_gitignore(glob: str) -> list[str]:
    """A name with no slash is in any folder, /name may be at the root, and a folder covers what it holds."""
    glob = glob.rstrip("/")
    if "/" not in glob:
        return [f"**/{glob or '*'}/**"]
    return [f"{glob}/**", f"{glob.removeprefix('/')}/**"]


@lru_cache(maxsize=4096)
def _exact_matcher(glob: str, is_path: bool) -> Matcher:
    return _matcher(_pattern(glob, is_path))


def _pattern(glob: str, is_path: bool) -> str:
    if not is_path:
        return text_pattern(glob)
    glob = os.path.expanduser(glob).replace(os.sep, "/").removeprefix("./")
    return path_pattern(f"{glob}**" if glob.endswith("/") else glob)


def _matcher(pattern: str) -> Matcher:
    import re2

    # A set says only whether it matches, which takes a third of the time.
    patterns = re2.Set.FullMatchSet()
    patterns.Add(f"(?s){pattern}")
    patterns.Compile()
    # A file's name need not be UTF-8.
    return lambda text: bool(patterns.Match(text.encode(errors="replace")))
