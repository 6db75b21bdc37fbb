"""This module checks that a tool's definition lets a model use it well and safely."""

import re
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from ferrule.core.errors import ToolError
from ferrule.core.names import MAX_LENGTH, legal_name
from ferrule.core.tool import Tool
from ferrule.providers.shapes import Reader, Shape

MAX_SHOWN = 8
Level = Literal["error", "warning", "note"]
LEVELS: dict[str, Level] = {
    "failed-source": "error",
    "invalid-auth": "error",
    "invalid-schema": "error",
    "illegal-name": "error",
    "no-description": "error",
    "unsafe-default": "error",
    "false-read-only": "error",
    "source-problem": "warning",
    "rule-problem": "warning",
    "skill-format": "warning",
    "vague-name": "warning",
    "wordy-name": "warning",
    "thin-description": "warning",
    "undescribed-parameter": "warning",
    "unguarded-leak-path": "warning",
    "leak-path": "note",
    "too-many-tools": "note",
    "disabled": "note",
    "provider-loss": "note",
}


def _words(text: str) -> list[str]:
    """Split prose, snake_case or camelCase into lower-case words."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+", text)]


_FILLER = set(_words("a an the of this tool"))
_VAGUE = set(_words("do run go get set handle process execute exec perform manage call my main test foo bar"))
_VAGUE |= set(_words("it data action task tool func function fn handler"))
_CATCH_ALL = set(_words("stuff thing things something misc helper helpers util utils ops operations"))
_READING = set(_words("get list read search find show view check count describe preview is can has"))
_DESTROYING = set(_words("delete remove rm drop destroy purge erase wipe kill terminate truncate overwrite"))
_WRITING = set(_words("write create update edit modify insert send upload rename move set put reset revoke"))
_RISKY = _DESTROYING | set(_words("force recursive cascade prune clobber permanent permanently hard replace"))
_RESTRAINING = set(_words("no not never skip prevent confirm ask warn backup soft dry"))


class Finding(Struct):
    """A Finding is one problem that `ferrule check` reports."""

    code: str
    where: str
    what: str
    fix: str
    is_third_party: bool = False
    """This is true if the finding is about someone else's wording, which the user cannot change."""

    @property
    def level(self) -> Level:
        return "note" if self.is_third_party else LEVELS[self.code]


def shortlist(items: list[str]) -> list[str]:
    """Return the first few items, followed by a count of the rest."""
    if len(items) <= MAX_SHOWN:
        return items
    return [*items[:MAX_SHOWN], f"and {len(items) - MAX_SHOWN} more"]


def tool_findings(tool: Tool, strict: bool = False) -> Iterator[Finding]:
    """Yield the findings for a tool. With `strict`, an imported tool is judged like the user's own."""
    own_name = tool.name.partition("__")[2] if tool.imported and "__" in tool.name else tool.name
    root = Reader(tool.schema).root()
    for code, what, fix in (
        *_name_problems(own_name, tool.source_name or own_name),
        *_description_problems(own_name, tool.description, root),
        *_safety_problems(own_name, tool, root),
    ):
        # The user can act on these two: a config can correct `read_only`, or exclude an unusable tool.
        is_third_party = tool.imported and not strict and code not in ("false-read-only", "invalid-schema")
        yield Finding(code, tool.name, what, fix, is_third_party)


Problems = Iterator[tuple[str, str, str]]
"""Each problem is a finding's code, what is wrong, and how to fix it."""


def _name_problems(name: str, given: str) -> Problems:
    words = _words(name)
    shorten = "Keep the verb and its object, in snake_case, as in read_file."
    if legal_name(given) != given:
        yield (
            "illegal-name",
            f"Providers refuse the name {given[:200]!r}, so Ferrule changes it.",
            f"Use up to {MAX_LENGTH} letters, digits, _ and -, and start with a letter.",
        )
    is_catch_all = not _CATCH_ALL.isdisjoint(words[-1:]) and _READING.isdisjoint(words)
    if len(name) < 3 or is_catch_all or (_VAGUE | _CATCH_ALL).issuperset(words):
        yield (
            "vague-name",
            "The name does not say what the tool does.",
            "Name one action and its object, as in read_file. Split a tool that does several things.",
        )
    elif len(name) > 32 and re.search("_[0-9a-f]{8}$", name):
        yield "wordy-name", "The name is too long, so Ferrule ends it with a hash.", shorten
    elif len(words) > 4 and not {"a", "an", "the"}.isdisjoint(words):
        yield "wordy-name", "The name is a sentence.", shorten


def _description_problems(name: str, description: str, root: Shape) -> Problems:
    fix = "Say what the tool does, when to use it and its limits. In Python, that is the docstring."
    stems = {word.rstrip("s") for word in (*_words(name), *_FILLER)}
    if not description.strip():
        yield "no-description", "It has no description.", fix
    elif all(word.rstrip("s") in stems for word in _words(description)):
        yield "thin-description", "The description only repeats the name.", fix
    undescribed = [parameter for parameter, field in root.properties.items() if not field.description.strip()]
    if undescribed:
        yield (
            "undescribed-parameter",
            f"No description for {', '.join(undescribed)}.",
            'Give each a "description". In Python, list them under Args: in the docstring.',
        )


def _safety_problems(name: str, tool: Tool, root: Shape) -> Problems:
    try:
        tool.validator  # noqa: B018 (compiles the schema)
    except ToolError as error:
        yield "invalid-schema", str(error), "Correct the JSON Schema. Until then, every call fails."
    change = _changing_verb(_words(name), _words(tool.description))
    if tool.read_only is True and change:
        yield (
            "false-read-only",
            f"It is declared read-only, yet it says {change!r}. It would run unasked, even in plan mode.",
            "Remove the read-only flag, or rename the tool if it really changes nothing.",
        )
    if tool.read_only is True and not change:
        return
    for shape in root.graph():
        for flag, choice in shape.properties.items():
            if choice.notes.get("default") is True and _is_destructive_flag(flag):
                yield (
                    "unsafe-default",
                    f"The destructive flag {flag!r} defaults to true.",
                    "Make it default to false, so that a model has to ask for it.",
                )


def _is_destructive_flag(name: str) -> bool:
    words = _words(name)
    return not _RISKY.isdisjoint(words) and _RESTRAINING.isdisjoint(words)


def _changing_verb(name: list[str], description: list[str]) -> str | None:
    """Return a verb in a tool's name or description that shows that it changes something, if any."""
    if name and name[0] in _WRITING:
        return name[0]
    for word in name:
        if word in _READING:  # As in `list_purge_jobs`, what follows is only the object of the reading.
            break
        if word in _DESTROYING:
            return word
    if description and description[0].removesuffix("s") in _DESTROYING:
        return description[0]
    return None
