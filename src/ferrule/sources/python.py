"""This module loads skills from a Python file or module: its own, or one for the MCP server in it."""

import asyncio
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from ferrule.core.data import as_sequence
from ferrule.core.errors import SetupError
from ferrule.core.names import suggest
from ferrule.core.skill import Skill
from ferrule.serving import LOADING_SOURCE
from ferrule.sources.hosted.libraries import is_server
from ferrule.sources.script import check_no_guard_is_lost, imported_packages, load_module

_SERVER_LIBRARIES = {"mcp", "fastmcp"}
_first_arguments: WeakKeyDictionary[ModuleType, list[str]] = WeakKeyDictionary()
"""The arguments with which each source's module ran."""


def python_skills(where: str | Path, name: str = "", args: Sequence[str] = ()) -> list[Skill]:
    """Return the skills of a file (a `Path`) or a module: all of them, or what `name` holds or returns.

    The code sees `args` as its command-line arguments while it loads.
    """
    token = LOADING_SOURCE.set(True)
    own_arguments = sys.argv
    sys.argv = [str(where), *args]
    try:
        skills = _load(where, name)
    except SetupError:
        raise
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise SetupError(f"{where} failed to load{_at_line(error, where)}: {cause}") from error
    finally:
        LOADING_SOURCE.reset(token)
        sys.argv = own_arguments
    if not skills:
        source = f"{where}:{name}" if name else where
        raise SetupError(f'{source} holds no skill and no MCP server. Make one with ferrule.Skill("name").')
    return list(dict.fromkeys(skills))


def _load(where: str | Path, name: str) -> list[Skill]:
    if isinstance(where, Path) and not name:
        check_no_guard_is_lost(where)
    arguments = sys.argv[1:]
    packages = imported_packages(where) if isinstance(where, Path) else set()
    if packages & _SERVER_LIBRARIES:
        module = _without_serving(lambda: load_module(where), where, name, None, "fastmcp" in packages)
        if isinstance(module, Skill):
            return [module]
    else:
        module = load_module(where)
    # A module runs only once, but a function in it is called again and so sees the new arguments.
    is_called = callable(getattr(module, name, None)) and not is_server(getattr(module, name))
    if _first_arguments.setdefault(module, arguments) != arguments and not is_called:
        raise SetupError(
            f"{where} has already run with other args. Restart Ferrule, or start it with `command` instead."
        )
    if name:
        return _named_skills(module, where, name)
    skills = [value for value in vars(module).values() if isinstance(value, Skill)]
    if skills:
        return skills
    if not packages & _SERVER_LIBRARIES and not any(map(is_server, vars(module).values())):
        return []
    from ferrule.sources.hosted.loading import skill_of_file

    skill = skill_of_file(module, Path(where))
    return [skill] if skill else []


def _named_skills(module: ModuleType, where: str | Path, name: str) -> list[Skill]:
    if not hasattr(module, name):
        raise SetupError(f"{where} has no {name!r}.{suggest(name, vars(module))}")
    found = getattr(module, name)
    if "mcp" in sys.modules and callable(found) and not is_server(found):
        function = found  # It may be the entry point of a server.
        found = _without_serving(lambda: _call(function), where, name, module)
    elif inspect.isfunction(found):
        found = _call(found)
    skills = []
    for value in as_sequence(found):
        if is_server(value):
            from ferrule.sources.hosted.loading import skill_of_server

            skills.append(skill_of_server(value, where, name))
        elif isinstance(value, Skill):
            skills.append(value)
    return skills


def _call(function: Callable[[], Any]) -> Any:
    return asyncio.run(function()) if inspect.iscoroutinefunction(function) else function()


def _without_serving(
    run: Callable[[], Any],
    where: str | Path,
    name: str,
    module: ModuleType | None,
    uses_fastmcp: bool = False,
) -> Any:
    """Return the result of `run`, or a skill for the server that it tries to start."""
    from ferrule.sources.hosted.loading import skill_of_start
    from ferrule.sources.hosted.script import Started, stopping_at_start

    try:
        with stopping_at_start(uses_fastmcp):
            return run()
    except Started as started:
        return skill_of_start(started, where, name, module)


def _at_line(error: BaseException, where: str | Path) -> str:
    frames = extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).name == Path(where).name]
    return f" at line {lines[-1]}" if lines else ""
