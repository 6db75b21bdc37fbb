"""This module has the two ways to define a command tool: in Python, and as a table in a file."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, Unpack

import msgspec

from ferrule.core.data import Json, to_data
from ferrule.core.errors import DefinitionError, Invalid
from ferrule.core.schema.parameter import Parameter
from ferrule.core.schema.shapes import describe_type, inline_root
from ferrule.core.schema.validation import Validator
from ferrule.core.tool import Tool, ToolOptions
from ferrule.sources.command.line import map_arguments
from ferrule.sources.command.tool import TIMEOUT, Command, Settings
from ferrule.sources.source import path_from
from ferrule.system.sandbox.table import Sandbox

T = TypeVar("T", bound=Settings)


class _Table(Settings):
    """A _Table adds the tool options that a file can hold to a command's settings."""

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
    """Return a tool that runs a program. The options of `@skill.tool` work too, and `timeout` is 30 s.

    Args:
        command: The program and its arguments, with `{{name}}` for a parameter. An inner list is passed or
            dropped as one, and `{"if": name, "then": words}` makes a flag.
        parameters: As in a file, one that is given as a mapping is optional unless it says `required`.
        cwd: The working folder, relative to the workspace root.
        env: Added to a minimal environment. `${NAME}` takes a variable from Ferrule's own.
        ok_exit_codes: The codes besides 0 that are not errors.
        allow_options: The parameters whose values may start with a dash.
        paths: The parameters that are paths, which must lie inside the workspace.
        sandbox: The paths and hosts that the program is confined to. Its trust flags follow from them.
    """
    parameters = parameters or {}
    fields: Json = {
        "command": command,
        "parameters": parameters,
        "cwd": cwd,
        "env": env or {},
        "stdin": stdin,
        "ok_exit_codes": ok_exit_codes,
        "allow_options": allow_options,
        "paths": paths,
        "sandbox": sandbox,
    }
    settings = _parse(name, to_data(fields), Settings)
    for key, parameter in settings.parameters.items():
        if isinstance(parameters[key], Mapping):
            _default_to_optional(parameter)
    return Command(name, settings, dict(options)).tool()


def command_tools(
    tables: Mapping[str, Any],
    folder: Path,
    locate: Callable[[str], str] | None = None,
    **shared: Unpack[ToolOptions],
) -> list[Tool]:
    """Return a tool for each of a file's tables. Relative paths in them start at the file's `folder`.

    Args:
        locate: Turns an argument that names a file in the folder into its path. By default only an
            argument of the form `./script` is changed.
    """
    if not isinstance(tables, Mapping):
        raise DefinitionError("tools", ["expected a table for each tool, under its name"])
    locate = locate or partial(_locate_script, folder)
    tools = []
    for name, fields in tables.items():
        table = _parse(name, fields, _Table)
        for parameter in table.parameters.values():
            _default_to_optional(parameter)
        table.command = [map_arguments(piece, locate) for piece in table.command]
        program = table.command[0] if table.command else None
        if isinstance(program, str) and os.path.dirname(program):
            table.command[0] = path_from(folder, program)
        if "cwd" in fields:
            table.cwd = path_from(folder, table.cwd)
        options = {key: getattr(table, key) for key in fields if key in ToolOptions.__optional_keys__}
        tools.append(Command(name, table, options | dict(shared)).tool())
    return tools


def _default_to_optional(parameter: Parameter) -> None:
    """Make a parameter and its parts optional unless they say otherwise, as in JSON Schema."""
    parameter.required = bool(parameter.required)
    for child in (parameter.properties or {}).values():
        _default_to_optional(child)
    if parameter.items:
        _default_to_optional(parameter.items)


def _locate_script(folder: Path, argument: str) -> str:
    if argument.startswith("./") and os.path.isfile(folder / argument):
        return path_from(folder, argument)
    return argument


def _parse(name: str, fields: Any, kind: type[T]) -> T:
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
    return Validator(inline_root(describe_type(kind, definitions)[0], definitions), may_quote=False)
