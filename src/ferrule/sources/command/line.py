"""Filling a command's template with a call's values, so that each value stays data."""

import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct, field

from ferrule.core.data import Json, as_sequence, preview, scalar_text
from ferrule.core.errors import Invalid

_PLACEHOLDER = re.compile(r"\{\{\s*(!?[^\W\d][\w-]*)\s*\}\}")
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "fish"}
# `-c`, alone or in a cluster, and then only more options, some of which take a name.
_BEFORE_SCRIPT = re.compile(r"\0(?=-[a-zA-Z]*c)(?:[-+][a-zA-Z]*[oO][a-zA-Z]*\0\w+\0|[-+][\w-]*\0)++$")
_FILE_REFERENCE = re.compile(r"(?:[\w.[\]-]+=?)?@([^;\n]+)")
_BATCH_SYNTAX = re.compile(r'[&|<>^%!"\r\n]')


class Conditional(Struct, forbid_unknown_fields=True):
    """Words that are passed only when a parameter is given and is not false."""

    parameter: str = field(name="if")
    then: str | list[str]


Piece = str | list[str] | Conditional


def map_words(piece: Piece, change: Callable[[str], str]) -> Piece:
    if isinstance(piece, Conditional):
        return Conditional(piece.parameter, [*map(change, as_sequence(piece.then))])
    return change(piece) if isinstance(piece, str) else [*map(change, piece)]


class Template:
    """Text with `{{name}}` in it. `{{!name}}` stands for those braces themselves."""

    def __init__(self, text: str, expand: Callable[[str], str] = str) -> None:
        self.text = text
        self.names: list[str] = []
        first, *rest = _PLACEHOLDER.split(text)
        self.literals = [expand(first)]
        for name, literal in zip(rest[::2], map(expand, rest[1::2]), strict=True):
            if name.startswith("!"):
                self.literals[-1] += "{{" + name[1:] + "}}" + literal
            else:
                self.names.append(name)
                self.literals.append(literal)

    def is_complete(self, values: Json) -> bool:
        return all(name in values for name in self.names)

    def fill(self, values: Json) -> str:
        text = self.literals[0]
        for name, literal in zip(self.names, self.literals[1:], strict=True):
            text += scalar_text(values.get(name, "")) + literal
        return text


class _Group:
    """Words that are dropped together when a value is absent, and repeated together for a list."""

    def __init__(self, piece: Piece) -> None:
        self.condition = piece.parameter if isinstance(piece, Conditional) else None
        words = piece.then if isinstance(piece, Conditional) else piece
        self.words = [Template(word) for word in as_sequence(words)]
        self.names = [*dict.fromkeys(name for word in self.words for name in word.names)]

    def repeats(self, values: Json) -> list[Json]:
        """The values for each time that the words are passed."""
        if self.condition and (values.get(self.condition, False) is False or values[self.condition] == []):
            return []
        if not all(name in values for name in self.names):
            return []
        for name in self.names:
            if isinstance(values[name], list):
                return [values | {name: item} for item in values[name]]
        return [values]


class CommandLine:
    """A program's arguments.

    Args:
        lists: The parameters that are lists.
        options: The parameters whose values may act as options.
        choices: The values that the author wrote for each parameter, which need no guard.
    """

    def __init__(
        self,
        program: str,
        pieces: Sequence[Piece],
        lists: Collection[str],
        options: Collection[str],
        choices: Mapping[str, Sequence[Any]],
    ) -> None:
        self._program, self._options, self._choices = program, options, choices
        self._groups = [*map(_Group, pieces)]
        self.conditions = [group.condition for group in self._groups if group.condition]
        self.names = [name for group in self._groups for name in group.names]
        self.problems = [
            f"the lists {' and '.join(spread)} cannot be spread together. Give each its own argument"
            for group in self._groups
            if len(spread := [name for name in group.names if name in lists]) > 1
        ]

    def arguments(self, values: Json, folder: str = ".", is_batch_file: bool = False) -> list[str]:
        """Raises `Invalid` for a value that the program would take for more than data."""
        words, options_ended = [self._program], False
        for template, own in self._templates(values):
            word = template.fill(own)
            for name in (each for each in template.names if own[each] not in self._choices[each]):
                text, may_be_option = scalar_text(own[name]), options_ended or name in self._options
                if "\0" in text:
                    raise _refusal(name, text, "holds a NUL character")
                if not may_be_option and _makes_option(template, word, text):
                    raise _refusal(name, text, f"would act as an option of {self._program}")
                if name not in self._options and _includes_file(text, folder):
                    raise _refusal(name, text, "would have many programs read that file")
                is_code = word != text and _awaits_script(words) and shlex.quote(text) != text
                if is_code or (is_batch_file and _BATCH_SYNTAX.search(text)):
                    raise _refusal(name, text, "would be read as shell code")
            options_ended |= template.text in ("--", "--end-of-options")
            words.append(word)
        return words[1:]

    def check_places(self, values: Json, paths: Collection[str]) -> None:
        """Raises `Invalid` if an unchecked value would move up into the place of an absent path."""
        absent = None
        for group in self._groups:
            if len(group.words) != 1 or group.words[0].literals != ["", ""]:
                continue
            [name], is_passed = group.names, bool(group.repeats(values))
            if name in paths and not is_passed:
                absent = name
            elif absent and is_passed and name not in paths:
                raise Invalid(f"Invalid arguments: {absent}: is required, or {name} would take its place.")

    def _templates(self, values: Json) -> Iterator[tuple[Template, Json]]:
        for group in self._groups:
            for own in group.repeats(values):
                yield from ((word, own) for word in group.words)


def _makes_option(template: Template, word: str, value: str) -> bool:
    """Whether a value, and not the author, decides which option a word is."""
    start = template.literals[0]
    if not word.startswith("-") or (start == "-" and value.isdecimal()):  # As in `head -20`.
        return False
    # `--author=` takes any value. A bare `-n` would take the next word for its own.
    return start in ("", "-", "--") or (word == start and "=" not in start)


def _includes_file(value: str, folder: str) -> bool:
    """To curl, gh, compilers and others, `@name` and `key=@name` stand for what that file holds."""
    match = _FILE_REFERENCE.match(value)
    return bool(match and os.path.isfile(os.path.join(folder, match[1].strip('"'))))


def _awaits_script(words: Sequence[str]) -> bool:
    """Whether the next word is the script of `sh -c`."""
    is_due = _BEFORE_SCRIPT.search("\0".join(["", *words[-20:], ""]))
    return bool(is_due) and not _SHELLS.isdisjoint(map(os.path.basename, words))


def _refusal(name: str, text: str, why: str) -> Invalid:
    return Invalid(f"Invalid arguments: {name}: {preview(text)} is refused, because it {why}.")
