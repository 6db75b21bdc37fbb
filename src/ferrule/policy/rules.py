"""Parse and match rules. A rule is `tool` or `tool(subject)`, optionally followed by `by caller`."""

import os
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, Self

from msgspec import Struct

from ferrule.core.errors import DefinitionError
from ferrule.core.subject import Subject
from ferrule.core.verdict import Caller
from ferrule.policy.callers import CALLER_SYNTAX, caller_problems, names_caller
from ferrule.policy.commands import Likeness, compare_command
from ferrule.policy.globs import path_pattern, text_pattern

RuleKind = Literal["allow", "ask", "deny", "allow_tainted", "require"]

Matcher = Callable[[str], bool]
_SYNTAX = re.compile(r"([\w*?-]+)(?:\(([^\0]+)\))?(?: +by +(\S+(?:(?<=,) +\S+)*))?")
_GLOB_PREFIX = re.compile(r"^(?:[A-Za-z_][\w-]*=|domain:)")
_ARGUMENT = re.compile(r"(?:^|, *)([A-Za-z_][\w.-]*)=")
_LISTING_COMMA = re.compile(r",(?![^{]*\})")
_WILDCARD = re.compile(r"[*?[{]")
_SLASHES = re.compile(r"[/\\]")
_PLAIN_URL = re.compile(r"[a-z][a-z\d+.-]*://[\w.-]+(?::\d+)?(?:/[^\s\\]*)?")
_DOT_SEGMENT = re.compile(r"(?:/|%2f|%5c)(?:\.|%2e){2}", re.IGNORECASE)


class Rule(Struct, frozen=True):
    """A Rule is one line of a policy. `tool`, `subject` and `caller` are the three parts of its `text`."""

    kind: RuleKind
    text: str
    tool: str
    subject: str | None
    caller: str | None
    arguments: tuple[tuple[str, str], ...] = ()
    """These are the names and globs in a subject such as `path=docs/**, target=out/**`."""
    is_unmet_requirement: bool = False
    """If this is true, the rule is a deny rule made from a `require` rule that does not name the caller."""

    @classmethod
    def parse(cls, kind: RuleKind, text: str) -> Self:
        match = _SYNTAX.fullmatch(text.strip())
        if not match:
            hint = "write a tool name or glob, such as github__*, write_file(docs/**) or deploy by alice"
            if _SYNTAX.fullmatch(text.partition(" by ")[0].strip()):
                hint = f"{CALLER_SYNTAX} Only a comma can join two. Write no other space."
            raise DefinitionError(f"Rule {text!r}", [hint])
        tool, subject, caller = match.groups()
        problems = caller_problems(caller) if caller else []
        if kind == "require" and (subject or not caller):
            problems.append("a require rule is a tool and its callers, such as deploy by role:admin")
        if problems:
            raise DefinitionError(f"Rule {text!r}", problems)
        before, *pieces = _ARGUMENT.split(subject or "")
        arguments = () if before else tuple(zip(pieces[::2], pieces[1::2], strict=True))
        return cls(kind, match[0], tool, subject, caller, arguments)

    @property
    def restricts(self) -> bool:
        return self.kind in ("deny", "ask", "require")

    @property
    def denies_outright(self) -> bool:
        """Return whether the rule denies a tool whatever its arguments."""
        return self.kind == "deny" and not self.subject

    def names(self, caller: Caller) -> bool:
        """Return whether the rule applies to a caller.

        Only deny and ask rules ignore case, since that is safe only where it takes access away.
        """
        return self.caller is None or names_caller(self.caller, caller, self.kind in ("deny", "ask"))

    def matches(self, subject: Subject) -> bool:
        """Return whether the rule matches a subject: loosely if it restricts, and strictly if it permits."""
        if self.subject is None:
            return True
        if not self.restricts:
            return covers(self.subject, subject)
        if _matches_loosely(self.subject, subject):
            return True
        return any(_matches_loosely(glob, subject) for _, glob in self.arguments if glob)

    def might_match(self, subject: Subject, read_only: bool) -> bool:
        """Return whether a deny or ask rule that does not match a subject might still apply to it."""
        if subject.opaque:
            return True
        glob = _without_prefix(self.subject or "")
        place = subject.reading or subject
        if place.is_path and not read_only and _lies_below(glob, place):
            return True
        return "maybe" in _compare_as_commands(glob, subject)


def covers(glob: str, subject: Subject) -> bool:
    """Return whether the glob of an allow rule covers a subject, beyond doubt."""
    if subject.opaque or not glob:
        return False
    if subject.is_path:
        # `**` means the workspace. A glob that starts with a wildcard covers nothing outside it.
        if os.path.isabs(subject.text) and _WILDCARD.match(glob):
            return False
        return _exact_matcher(glob, True)(subject.text)
    if subject.url and "://" in glob:
        is_plain = _PLAIN_URL.fullmatch(subject.url) and not _DOT_SEGMENT.search(subject.url)
        return bool(is_plain) and _exact_matcher(glob, True)(subject.url)
    reading = subject.reading
    if reading is None:
        return _exact_matcher(glob, False)(subject.text)
    # The string may be a path, so it is covered only if it would also be safe as a path.
    if ".." in _SLASHES.split(subject.text):
        return False
    if "/" in glob or _WILDCARD.match(glob):
        return covers(glob, reading)
    matches = _exact_matcher(glob, False)
    return matches(subject.text) and matches(reading.text)


def flag_for(kind: RuleKind) -> str:
    """Return the command-line option for a kind of rule."""
    return f"--{kind.replace('_', '-')}"


def _matches_loosely(glob: str, subject: Subject) -> bool:
    """Return whether the glob of a deny or ask rule matches any likely interpretation of a subject."""
    if subject.reading and _matches_loosely(glob, subject.reading):
        return True
    if " " in glob and "same" in _compare_as_commands(_without_prefix(glob), subject):
        return True
    match = _loose_matcher(glob, subject.is_path)
    if not subject.root or os.path.isabs(subject.text):
        return any(match(spelling) for spelling in (subject.text, *subject.aliases))
    if match(subject.text):
        return True
    match_absolute = _loose_matcher(glob, True, subject.root)
    for alias in subject.aliases:
        matcher = match_absolute if os.path.isabs(alias) else match
        if matcher(alias):
            return True
    return False


def _compare_as_commands(glob: str, subject: Subject) -> set[Likeness]:
    if subject.is_path or " " not in glob.strip():
        return set()
    if glob.endswith(":*"):
        glob = f"{glob[:-2]} *"
    return {compare_command(glob, line, _matches_word) for line in {subject.text, *subject.aliases}}


def _matches_word(glob: str, word: str) -> bool:
    return _exact_matcher(glob, False)(word)


def _lies_below(glob: str, folder: Subject) -> bool:
    """Return whether a glob names something inside a folder of the workspace.

    Such a rule matters because moving or deleting a folder does the same to everything in it.
    """
    if folder.text == "." or os.path.isabs(folder.text):
        return False
    return _from_root(glob, folder.root).startswith(f"{folder.text.lower()}/")


@lru_cache(maxsize=4096)
def _from_root(glob: str, root: str) -> str:
    return os.path.expanduser(glob).removeprefix(root).removeprefix("./").lstrip("/").lower()


@lru_cache(maxsize=4096)
def _without_prefix(glob: str) -> str:
    """Return a glob without its quotes and without a prefix such as `path=` or `domain:`."""
    return _GLOB_PREFIX.sub("", glob.strip()).strip("\"'")


@lru_cache(maxsize=4096)
def _loose_matcher(glob: str, is_path: bool, root: str = "") -> Matcher:
    """Return a matcher for the glob of a deny or ask rule, which accepts every likely interpretation.

    A restricting rule that silently matched nothing would be a security hole. If `root` is given, the matcher
    is for the absolute forms of the paths inside it.
    """
    bare = _without_prefix(glob)
    if is_path:
        listed = [part.strip(" \"'") for part in _LISTING_COMMA.split(bare)]
        globs = set(_as_in_gitignore(glob))
        for part in filter(None, listed):
            globs.update(_as_in_gitignore(part))
        if root:
            globs = {spelling for spelling in globs if not _matches_root(spelling, root)}
    else:
        globs = {glob, bare or glob}
        if bare.endswith(":*"):  # Claude Code writes a command's prefix in this way.
            globs |= {bare[:-2], f"{bare[:-2]} *"}
    return _matcher("(?i)" + "|".join(_pattern(spelling, is_path) for spelling in sorted(globs)))


def _matches_root(glob: str, root: str) -> bool:
    """Return whether a glob that starts with a wildcard happens to match the workspace's own path.

    A rule on `data/` must not apply to the whole of a project that lies in /data.
    """
    return glob.startswith("*") and _matcher(f"(?i){_pattern(glob, True)}")(root.replace(os.sep, "/"))


def _as_in_gitignore(glob: str) -> list[str]:
    """Return the globs that give a path glob the meaning that it would have in .gitignore.

    A name with no slash matches in any folder, /name may be at the workspace's root, and a folder includes
    everything in it.
    """
    glob = glob.rstrip("/")
    if "/" not in glob:
        return [f"**/{glob or '*'}/**"]
    # The folder itself counts too, or it could be renamed and then read.
    glob = re.sub(r"(?<=[^*])/\*\*?$", "", glob)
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

    # An RE2 set reports only whether it matches, which takes a third of the time of a full match.
    patterns = re2.Set.FullMatchSet()
    patterns.Add(f"(?s){pattern}")
    patterns.Compile()
    # A file's name need not be UTF-8.
    return lambda text: bool(patterns.Match(text.encode(errors="replace")))
