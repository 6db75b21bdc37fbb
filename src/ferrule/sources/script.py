"""A Python file as a source. It was written to run alone, so its text is read for what would go amiss."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_loader
from itertools import takewhile
from pathlib import Path
from types import ModuleType

from ferrule.core.errors import SetupError

_SERVING = ("serve", "serve_async", "asgi", "Runtime")
_GUARDS = ("policy", "auth", "middleware", "before", "after", "transforms", "audit")
_folders: set[Path] = set()
"""Those of the files that this process has run."""


def check_no_guard_is_lost(path: Path) -> None:
    """Only a file's skills are taken. What it gives its own `serve`, often under `__main__`, never runs."""
    if not re.search(rb"\b(?:serve|serve_async|asgi)\(", path.read_bytes()):
        return
    calls = (node for node in _nodes(path) if isinstance(node, ast.Call))
    serving = (call for call in calls if ast.unparse(call.func).rpartition(".")[2] in _SERVING)
    given = {each.arg for call in serving for each in call.keywords}
    if guards := [f"{name}=" for name in _GUARDS if name in given]:
        raise SetupError(
            f"{path} serves its skills with {' and '.join(guards)}, which only `python {path.name}` applies. "
            f"To take a skill without that, name it: {path.name}:NAME."
        )


def imported_packages(path: Path) -> set[str]:
    return set(_imports(path))


def load_module(where: str | Path) -> ModuleType:
    """Run a file (a `Path`), or import a module, which may lie in the current folder."""
    if isinstance(where, Path):
        return run_file(where)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return import_module(where)


def run_file(path: Path) -> ModuleType:
    path = path.resolve()
    if _folders - {path.parent}:
        _check_neighbours(path)
    _folders.add(path.parent)
    sys.path.append(str(path.parent))
    if dotted := _name_in_package(path):
        return import_module(dotted)
    name = path.stem
    # A file called `time.py` must not displace the real module, nor one `tools.py` another.
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    loader = SourceFileLoader(name, str(path))
    module = sys.modules[name] = module_from_spec(spec_from_loader(name, loader))  # type: ignore[arg-type]
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _name_in_package(path: Path) -> str | None:
    """For a file that imports from the package that it lies in, unless another has taken that name."""
    packages = [*takewhile(lambda folder: (folder / "__init__.py").exists(), path.parents)]
    if not packages or not {".", packages[-1].name} & set(_imports(path)):
        return None
    top = packages[-1]
    parts = path.relative_to(top.parent).with_suffix("").parts
    sys.path.append(str(top.parent))
    return ".".join(parts) if all(map(str.isidentifier, parts)) and _place_of(top.name) == top else None


def _check_neighbours(path: Path) -> None:
    """A process has one module of each name, so a file would silently get that of an earlier source."""
    files = [path]
    for file in files:  # It grows as it is read.
        for name in sorted(set(_imports(file)) - {"."}):
            own = next(filter(Path.exists, (path.with_name(f"{name}.py"), path.with_name(name))), None)
            taken = own and _place_of(name)
            if own and taken and taken.parent in _folders and taken.exists() and not taken.samefile(own):
                raise SetupError(
                    f"{file} imports its own {name!r}, but another source has {taken}, and a process holds "
                    "only one. Rename one, or run one source as a server of its own."
                )
            if own and own.is_file() and own not in files:
                files.append(own)


def _place_of(module: str) -> Path | None:
    """The file or folder that importing a top-level name would give."""
    try:
        spec = find_spec(module)
    except ValueError:  # It was put in `sys.modules` by hand.
        return None
    place = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(os.path.abspath(place)) if place else None


def _imports(path: Path) -> Iterator[str]:
    """The top-level name of each, or a dot for a relative one."""
    for node in _nodes(path):
        if isinstance(node, ast.Import):
            yield from (each.name.partition(".")[0] for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." if node.level else (node.module or "").partition(".")[0]


def _nodes(path: Path) -> Iterator[ast.AST]:
    return ast.walk(ast.parse(path.read_bytes(), path))
