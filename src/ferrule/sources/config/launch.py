"""This module turns the command in a server's table into a program and its arguments."""

import os
import re
from pathlib import Path
from typing import Any

from ferrule.core.data import Json, to_text
from ferrule.sources.config.settings import ConfigError
from ferrule.sources.source import path_from, split_command

# A shell expands `~` at the start of a word, and people expect the same of `--flag=~/path`.
_TILDE = re.compile(r"^((?:-[\w-]+=)?)~(?=[/\\]|$)")


def launch_settings(table: Json, folder: Path) -> Json:
    """Return a table with `command` and `args` as one list of words. Relative paths start at `folder`."""
    table = dict(table)
    program, *words = command_words(table["command"], table.pop("args", []), folder)
    table["cwd"] = path_from(folder, str(table.get("cwd", "")))
    if os.path.dirname(program):
        program = path_from(Path(table["cwd"]), program)
    table["command"] = [program, *map(_expand_home, words)]
    if isinstance(table.get("env"), dict):
        table["env"] = {name: _expand_home(value) for name, value in as_texts(table["env"], "env").items()}
    return table


def command_words(command: Any, args: Any, folder: Path) -> list[str]:
    """Return a program and its arguments. A command with spaces and no `args` may be a whole line."""
    if isinstance(command, str):
        is_line = " " in command and not args and not os.path.isfile(path_from(folder, command))
        try:
            command = split_command(command) if is_line else [command]
        except ValueError as error:
            raise ConfigError(f"command: {error}.") from None
    if not (isinstance(command, list) and isinstance(args, list) and command and command[0]):
        raise ConfigError('Write a command as "program" with a list of args, or as one list.')
    by_position = dict(enumerate(command + args))  # An error then names the position of the bad word.
    return list(as_texts(by_position, "args").values())


def as_texts(values: dict[Any, Any], where: str) -> dict[Any, str]:
    """Return the values as text, converting whole numbers and booleans.

    A float is an error, because parsing may have dropped a zero, as in 3.10.
    """
    for key, value in values.items():
        if isinstance(value, float | list | dict):
            raise ConfigError(f"{where}: {key!r} is not text. Put its value in quotes.")
    return {key: to_text(value) for key, value in values.items() if value is not None}


def runs_ferrule(command: Any) -> bool:
    return bool(re.search(r"\bferrule\b.*\bserve\b", to_text(command)))


def _expand_home(word: str) -> str:
    return _TILDE.sub(lambda match: match[1] + str(Path.home()), word)
