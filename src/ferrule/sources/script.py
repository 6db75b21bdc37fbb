"""This module runs a Python file as a source, and refuses one that would behave differently by itself."""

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
"""The folders of the files that this process has run."""


def check_no_guard_is_lost(path: Path) -> None:
    """Raise `SetupError` if a file passes a guard, such as a policy, to its own `serve`.

    Only a file's skills are loaded. Its call to `serve` never runs, so the guard would be lost.
    """
    if not re.search(rb"\b(?:serve|serve_async|asgi)\(", path.read_bytes()):
        return
    keywords: set[str | None] = set()
    for node in _nodes(path):
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in _SERVING:
            keywords.update(keyword.arg for keyword in node.keywords)
    guards = [f"{name}=" for name in _GUARDS if name in keywords]
    if guards:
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
    _add_to_import_path(os.getcwd())
    return import_module(where)


def run_file(path: Path) -> ModuleType:
    """Run a Python file as a module, unless it has run already, and return the module."""
    path = path.resolve()
    if any(folder != path.parent for folder in _folders):
        _check_for_name_clashes(path)
    _folders.add(path.parent)
    _add_to_import_path(str(path.parent))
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


def _add_to_import_path(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


def _name_in_package(path: Path) -> str | None:
    """Return a file's dotted name if it imports from its own package, and that package can be imported."""
    packages = list(takewhile(lambda folder: (folder / "__init__.py").exists(), path.parents))
    if not packages:
        return None
    top = packages[-1]
    if {".", top.name}.isdisjoint(_imports(path)):
        return None
    parts = path.relative_to(top.parent).with_suffix("").parts
    _add_to_import_path(str(top.parent))
    if all(map(str.isidentifier, parts)) and _location_of(top.name) == top:
        return ".".join(parts)
    return None


def _check_for_name_clashes(path: Path) -> None:
    """Raise `SetupError` if a file imports a module beside it whose name an earlier source has taken.

    A process has one module of each name, so the file would silently get the other source's.
    """
    files = [path]
    for file in files:  # The list grows with the modules that each file imports.
        for name in sorted(set(_imports(file)) - {"."}):
            own = next(filter(Path.exists, (path.with_name(f"{name}.py"), path.with_name(name))), None)
            if own is None:
                continue
            taken = _location_of(name)
            if taken and taken.parent in _folders and taken.exists() and not taken.samefile(own):
                raise SetupError(
                    f"{file} imports its own {name!r}, but another source has {taken}, and a process holds "
                    "only one. Rename one, or run one source as a server of its own."
                )
            if own.is_file() and own not in files:
                files.append(own)


def _location_of(module: str) -> Path | None:
    """Return the file or folder that importing a top-level name would load."""
    try:
        spec = find_spec(module)
    except ValueError:  # It was put in `sys.modules` by hand.
        return None
    if spec is None:
        return None
    location = next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(os.path.abspath(location)) if location else None


def _imports(path: Path) -> Iterator[str]:
    """Yield the top-level name of each import in a file, or a dot for a relative import."""
    for node in _nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield "." if node.level else (node.module or "").partition(".")[0]


def _nodes(path: Path) -> Iterator[ast.AST]:
    return ast.walk(ast.parse(path.read_bytes(), path))
