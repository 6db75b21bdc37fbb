"""Skills from a Python file or module."""

import inspect
import os
import re
import sys
from contextlib import suppress
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_loader
from itertools import takewhile
from pathlib import Path
from types import ModuleType

from ferrule.core.data import as_sequence
from ferrule.core.errors import SetupError
from ferrule.core.names import suggest
from ferrule.core.skill import Skill
from ferrule.mcp.serving import LOADING_SOURCE

_IMPORT = re.compile(r"^[ \t]*(?:import|from) +(\w+)", re.MULTILINE)
_loaded_files: set[Path] = set()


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


def _run_file(path: Path) -> ModuleType:
    path = path.resolve()
    _check_neighbours(path)
    if module := _as_part_of_a_package(path):
        return module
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


def _as_part_of_a_package(path: Path) -> ModuleType | None:
    """So that its relative imports work. Nothing, if another package has taken that name."""
    packages = [*takewhile(lambda folder: (folder / "__init__.py").exists(), path.parents)]
    if not packages or not all(folder.name.isidentifier() for folder in packages):
        return None
    sys.path += [str(packages[-1].parent), str(path.parent)]
    found = find_spec(packages[-1].name)
    if not (found and found.origin and Path(found.origin).resolve().parent == packages[-1]):
        return None
    return import_module(".".join(path.relative_to(packages[-1].parent).with_suffix("").parts))


def _check_neighbours(path: Path) -> None:
    """A process has one module of each name, so one source would silently get the other's."""
    for other in (each for each in _loaded_files if each.parent != path.parent and each.exists()):
        for name in sorted(_neighbours_in_use(path) & _neighbours_in_use(other)):
            raise SetupError(
                f"{path} and {other} each import their own {name!r}, and one process cannot hold both. "
                "Rename one, or run one source as a server of its own."
            )
    _loaded_files.add(path)


def _neighbours_in_use(path: Path) -> set[str]:
    """The modules beside a file that it imports, directly or through each other."""
    from pkgutil import iter_modules

    beside = {each.name for each in iter_modules([str(path.parent)])}
    used, files = set[str](), [path]
    for file in files:  # It grows as it is read.
        with suppress(OSError):
            names = set(_IMPORT.findall(file.read_text(errors="replace"))) & beside - used
            files += [path.with_name(f"{name}.py") for name in names]
            used |= names
    return used


def _line(error: BaseException, where: str | Path) -> str:
    from traceback import extract_tb

    lines = [
        frame.lineno
        for frame in extract_tb(error.__traceback__)
        if Path(frame.filename).name == Path(where).name
    ]
    return f" at line {lines[-1]}" if lines else ""
