"""This module fills a command's template with a call's values, so that each value stays data."""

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
# This matches `-c`, alone or in a cluster, followed only by more options, some of which take a name.
_BEFORE_SCRIPT = re.compile(r"\0(?=-[a-zA-Z]*c)(?:[-+][a-zA-Z]*[oO][a-zA-Z]*\0\w+\0|[-+][\w-]*\0)++$")
_FILE_REFERENCE = re.compile(r"(?:[\w.[\]-]+=?)?@([^;\n]+)")
# This matches what is not part of the path in `--file=PATH`, `-IPATH` and `@PATH`.
_BEFORE_PATH = re.compile(r"^(?:[\w.-]+=|-[A-Za-z])?@?")
_BATCH_SYNTAX = re.compile(r'[&|<>^%!"\r\n]')


class Conditional(Struct, forbid_unknown_fields=True):
    """A Conditional holds arguments that are passed only if a parameter is given and is not false."""

    parameter: str = field(name="if")
    then: str | list[str]


Piece = str | list[str] | Conditional
"""A Piece is one item of a command's list: an argument, a group of arguments, or a conditional."""


def map_arguments(piece: Piece, change: Callable[[str], str]) -> Piece:
    """Return a piece with a function applied to each of its arguments."""
    if isinstance(piece, Conditional):
        return Conditional(piece.parameter, [change(argument) for argument in as_sequence(piece.then)])
    if isinstance(piece, str):
        return change(piece)
    return [change(argument) for argument in piece]


class Template:
    """A Template is text with `{{name}}` placeholders. `{{!name}}` stands for the literal text `{{name}}`."""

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
    """A _Group holds arguments that are dropped together if a value is absent, and repeated for a list."""

    def __init__(self, piece: Piece) -> None:
        self.condition = piece.parameter if isinstance(piece, Conditional) else None
        arguments = piece.then if isinstance(piece, Conditional) else piece
        self.templates = [Template(argument) for argument in as_sequence(arguments)]
        self.names = list(dict.fromkeys(name for template in self.templates for name in template.names))

    @property
    def is_bare_value(self) -> bool:
        """Return whether the group is a single placeholder with no text around it."""
        return len(self.templates) == 1 and self.templates[0].literals == ["", ""]

    def repeats(self, values: Json) -> list[Json]:
        """Return the values to fill in for each time that the arguments are passed."""
        if self.condition:
            condition = values.get(self.condition, False)
            if condition is False or condition == []:
                return []
        if not all(name in values for name in self.names):
            return []
        for name in self.names:
            if isinstance(values[name], list):
                return [values | {name: item} for item in values[name]]
        return [values]


class CommandLine:
    """A CommandLine builds a program's arguments from a call's values.

    Args:
        lists: The parameters that are lists.
        options: The parameters whose values may act as options.
        choices: The values that the author wrote for each parameter, which need no checks.
    """

    def __init__(
        self,
        program: str,
        pieces: Sequence[Piece],
        lists: Collection[str],
        options: Collection[str],
        choices: Mapping[str, Sequence[Any]],
    ) -> None:
        self._program = program
        self._options = options
        self._choices = choices
        self._groups = [_Group(piece) for piece in pieces]
        self.conditions = [group.condition for group in self._groups if group.condition]
        self.names = [name for group in self._groups for name in group.names]
        self.problems: list[str] = []
        for group in self._groups:
            spread = [name for name in group.names if name in lists]
            if len(spread) > 1:
                names = " and ".join(spread)
                self.problems.append(
                    f"the lists {names} cannot be spread together. Give each its own argument"
                )

    def arguments(self, values: Json, folder: str = ".", is_batch_file: bool = False) -> list[str]:
        """Return the arguments. Raises `Invalid` for a value that the program would not treat as data."""
        command = [self._program]
        options_have_ended = False
        for template, filled_values in self._templates(values):
            argument = template.fill(filled_values)
            for name in template.names:
                if filled_values[name] in self._choices[name]:
                    continue
                text = scalar_text(filled_values[name])
                may_be_option = options_have_ended or name in self._options
                if "\0" in text:
                    raise _refusal(name, text, "holds a NUL character")
                if not may_be_option and _makes_option(template, argument, text):
                    raise _refusal(name, text, f"would act as an option of {self._program}")
                if name not in self._options and _includes_file(text, folder):
                    raise _refusal(name, text, "would have many programs read that file")
                is_code = argument != text and _expects_script(command) and shlex.quote(text) != text
                if is_code or (is_batch_file and _BATCH_SYNTAX.search(text)):
                    raise _refusal(name, text, "would be read as shell code")
            if template.text in ("--", "--end-of-options"):
                options_have_ended = True
            command.append(argument)
        return command[1:]

    def check_positions(self, values: Json, paths: Collection[str]) -> None:
        """Raise `Invalid` if an unchecked value would move into the position of an absent path."""
        absent = None
        for group in self._groups:
            if not group.is_bare_value:
                continue
            name = group.names[0]
            is_passed = bool(group.repeats(values))
            if name in paths and not is_passed:
                absent = name
            elif absent and is_passed and name not in paths:
                raise Invalid(f"Invalid arguments: {absent}: is required, or {name} would take its place.")

    def built_paths(self, values: Json, paths: Collection[str]) -> Iterator[tuple[str, str]]:
        """Yield the fixed start and the whole of each path that a value is part of."""
        for template, filled_values in self._templates(values):
            if any(name in paths for name in template.names):
                start = _BEFORE_PATH.sub("", template.literals[0])
                yield start, start + template.fill(filled_values).removeprefix(template.literals[0])

    def _templates(self, values: Json) -> Iterator[tuple[Template, Json]]:
        for group in self._groups:
            for filled_values in group.repeats(values):
                for template in group.templates:
                    yield template, filled_values


def _makes_option(template: Template, argument: str, value: str) -> bool:
    """Return whether a value, and not the author, decides which option an argument is."""
    start = template.literals[0]
    if not argument.startswith("-") or (start == "-" and value.isdecimal()):  # As in `head -20`.
        return False
    # `--author=` takes any value. A bare `-n` would take the next argument as its value.
    return start in ("", "-", "--") or (argument == start and "=" not in start)


def _includes_file(value: str, folder: str) -> bool:
    """Return whether a value is `@file` or `key=@file`, which curl, gh and compilers replace by the file."""
    match = _FILE_REFERENCE.match(value)
    return match is not None and os.path.isfile(os.path.join(folder, match[1].strip('"')))


def _expects_script(command: Sequence[str]) -> bool:
    """Return whether the next argument is the script of `sh -c`."""
    if not _BEFORE_SCRIPT.search("\0".join(["", *command[-20:], ""])):
        return False
    return any(os.path.basename(argument) in _SHELLS for argument in command)


def _refusal(name: str, text: str, why: str) -> Invalid:
    return Invalid(f"Invalid arguments: {name}: {preview(text)} is refused, because it {why}.")
