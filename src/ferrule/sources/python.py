"""Skills from a Python file or module."""

import inspect
import os
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

from ferrule.core.data import as_sequence
from ferrule.core.errors import SetupError
from ferrule.core.names import suggest
from ferrule.core.skill import Skill
from ferrule.serving import LOADING_SOURCE
from ferrule.sources.script import check_no_guard_is_lost, run_file


def python_skills(where: str | Path, name: str = "") -> list[Skill]:
    """The skills of a file (a `Path`) or a module: all of them, or what `name` holds or returns."""
    loading = LOADING_SOURCE.set(True)
    own_arguments, sys.argv = sys.argv, [str(where)]  # A script would take Ferrule's arguments for its own.
    try:
        if isinstance(where, Path) and not name:
            check_no_guard_is_lost(where)
        module = run_file(where) if isinstance(where, Path) else _import(where)
        if name and not hasattr(module, name):
            raise SetupError(f"{where} has no {name!r}.{suggest(name, vars(module))}")
        found = getattr(module, name) if name else [*vars(module).values()]
        found = found() if inspect.isfunction(found) else found
    except SetupError:
        raise
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        raise SetupError(f"{where} failed to load{_line(error, where)}: {cause}") from error
    finally:
        LOADING_SOURCE.reset(loading)
        sys.argv = own_arguments
    skills = [each for each in as_sequence(found) if isinstance(each, Skill)]
    if not skills:
        raise SetupError(f'{where}{name and ":"}{name} holds no skill. Make one with ferrule.Skill("name").')
    return [*dict.fromkeys(skills)]


def _import(module: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return import_module(module)


def _line(error: BaseException, where: str | Path) -> str:
    from traceback import extract_tb

    frames = [
        each for each in extract_tb(error.__traceback__) if Path(each.filename).name == Path(where).name
    ]
    return f" at line {frames[-1].lineno}" if frames else ""
