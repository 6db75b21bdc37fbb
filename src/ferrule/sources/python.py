"""Skills from a Python file or module."""

import inspect
import os
import sys
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

from ferrule.core.errors import SetupError
from ferrule.core.names import suggest
from ferrule.core.skill import Skill
from ferrule.mcp.serving import LOADING_SOURCE


def python_skills(where: str | Path, name: str = "") -> list[Skill]:
    """The skills of a file (a `Path`) or a module: all of them, or what `name` holds or returns."""
    loading = LOADING_SOURCE.set(True)
    own_arguments, sys.argv = sys.argv, [str(where)]  # A script would take Ferrule's arguments for its own.
    try:
        module = _run_file(where) if isinstance(where, Path) else _import(where)
        if name and not hasattr(module, name):
            raise SetupError(f"{where} has no {name!r}.{suggest(name, vars(module))}")
        found = getattr(module, name) if name else [*vars(module).values()]
        found = found() if inspect.isfunction(found) else found
    except SetupError:
        raise
    except (Exception, SystemExit) as error:
        raise SetupError(
            f"{where} failed to load{_line(error, where)}: {type(error).__name__}: {error}"
        ) from error
    finally:
        LOADING_SOURCE.reset(loading)
        sys.argv = own_arguments
    skills = [
        each for each in (found if isinstance(found, list | tuple) else [found]) if isinstance(each, Skill)
    ]
    if not skills:
        raise SetupError(f'{where}{name and ":"}{name} holds no skill. Make one with ferrule.Skill("name").')
    return [*dict.fromkeys(skills)]


def _import(module: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return import_module(module)


def _run_file(path: Path) -> ModuleType:
    path = path.resolve()
    name = path.stem
    # A file called `time.py` must not displace the real module, nor one `tools.py` another.
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    sys.path.append(str(path.parent))
    loader = SourceFileLoader(name, str(path))
    module = sys.modules[name] = module_from_spec(spec_from_loader(name, loader))  # type: ignore[arg-type]
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _line(error: BaseException, where: str | Path) -> str:
    from traceback import extract_tb

    lines = [
        frame.lineno
        for frame in extract_tb(error.__traceback__)
        if Path(frame.filename).name == Path(where).name
    ]
    return f" at line {lines[-1]}" if lines else ""
