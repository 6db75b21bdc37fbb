"""The two ways to define a command tool: in Python, and as a table in a file."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, Unpack

import msgspec

from ferrule.core.data import Json, to_data
from ferrule.core.errors import DefinitionError, Invalid
from ferrule.core.schema.parameter import Parameter
from ferrule.core.schema.shapes import describe, inline_root
from ferrule.core.schema.validation import Validator
from ferrule.core.tool import Tool, ToolOptions
from ferrule.sources.command.line import map_words
from ferrule.sources.command.tool import TIMEOUT, Command, Settings
from ferrule.sources.source import beside
from ferrule.system.sandbox.table import Sandbox

T = TypeVar("T", bound=Settings)


class _Table(Settings):
    """The options of a tool that a file can hold."""

    description: str = ""
    timeout: float = TIMEOUT
    read_only: bool = False
    concurrency_safe: bool | None = None
    destructive: bool | None = None
    idempotent: bool | None = None
    open_world: bool = False
    untrusted: bool = False
    private: bool = False
    enabled: bool = True
    subject: str | None = None


def command_tool(  # type: ignore[misc]
    name: str,
    command: Sequence[str | Sequence[str] | Mapping[str, Any]],
    *,
    parameters: Mapping[str, Parameter | Mapping[str, Any]] | None = None,
    cwd: str | os.PathLike[str] = ".",
    env: Mapping[str, str] | None = None,
    stdin: str = "",
    ok_exit_codes: Iterable[int] = (),
    allow_options: Iterable[str] = (),
    paths: Iterable[str] = (),
    sandbox: Sandbox | Mapping[str, Any] | None = None,
    **options: Unpack[ToolOptions],
) -> Tool:
    """A tool that runs a program. It also takes the options of `@skill.tool`, with a timeout of 30 s.

    Args:
        command: The program and its arguments, with `{{name}}` for a parameter. An inner list is passed or
            dropped as one, and `{"if": name, "then": words}` makes a flag.
        parameters: A mapping is read as a file's table is: optional, unless it says `required`.
        cwd: The working folder, from the workspace root.
        env: Added to a minimal environment. `${NAME}` takes a variable from Ferrule's own.
        ok_exit_codes: The codes besides 0 that are not errors.
        allow_options: The parameters whose values may start with a dash.
        paths: The parameters that are paths, which must lie inside the workspace.
        sandbox: The paths and hosts that the program is confined to. Its trust flags follow from them.
    """
    parameters = parameters or {}
    fields: Json = {"command": command, "parameters": parameters, "env": env or {}, "stdin": stdin}
    fields |= {"cwd": cwd, "ok_exit_codes": ok_exit_codes, "allow_options": allow_options, "paths": paths}
    fields["sandbox"] = sandbox
    settings = _checked(name, to_data(fields), Settings)
    _make_optional(each for key, each in settings.parameters.items() if isinstance(parameters[key], Mapping))
    return Command(name, settings, {**options}).tool()


def command_tools(
    tables: Mapping[str, Any],
    folder: Path,
    locate: Callable[[str], str] | None = None,
    **shared: Unpack[ToolOptions],
) -> list[Tool]:
    """The tools of a file's tables, by name. The file's `folder` is where its own paths start.

    Args:
        locate: Turns a word that names a file in the folder into its path. Left out, `./script` does.
    """
    if not isinstance(tables, Mapping):
        raise DefinitionError("tools", ["expected a table for each tool, under its name"])
    tools = []
    for name, fields in tables.items():
        table = _checked(name, fields, _Table)
        _make_optional(table.parameters.values())
        table.command = [map_words(each, locate or partial(_script, folder)) for each in table.command]
        if table.command and isinstance(program := table.command[0], str) and os.path.dirname(program):
            table.command[0] = beside(folder, program)
        if "cwd" in fields:
            table.cwd = beside(folder, table.cwd)
        options = {key: getattr(table, key) for key in fields if key in ToolOptions.__optional_keys__}
        tools.append(Command(name, table, options | {**shared}).tool())
    return tools


def _make_optional(parameters: Iterable[Parameter]) -> None:
    """In a table, as in JSON Schema, only what says so is required."""
    for each in parameters:
        each.required = bool(each.required)
        _make_optional((each.properties or {}).values())
        _make_optional([each.items] if each.items else [])


def _script(folder: Path, word: str) -> str:
    return beside(folder, word) if word.startswith("./") and os.path.isfile(folder / word) else word


def _checked(name: str, fields: Any, kind: type[T]) -> T:
    if isinstance(fields, dict) and isinstance(fields.get("command"), str):
        raise DefinitionError(
            f"Tool {name!r}", ['no shell splits a command, so write a list: ["git", "log"]']
        )
    try:
        return msgspec.convert(_validator(kind).accept(fields, ""), kind)
    except (Invalid, msgspec.ValidationError) as error:
        raise DefinitionError(f"Tool {name!r}", str(error).splitlines()) from None


@cache
def _validator(kind: type[Settings]) -> Validator:
    definitions: Json = {}
    return Validator(inline_root(describe(kind, definitions)[0], definitions))
