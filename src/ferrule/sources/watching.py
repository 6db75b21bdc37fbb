"""This module notices changes to the files of some sources, and runs their Python code again."""

import importlib
import linecache
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path

from ferrule.sources.load import Loaded

Stamp = tuple[int, int, int] | None
"""A Stamp is a file's modification time, size and inode, or None if the file is missing."""
_INSTALLED = {"site-packages", "dist-packages"}
_MODULE_GLOBS = ("*.py", "*/__init__.py")


class SourceWatcher:
    """A SourceWatcher watches the configs that were read, and the modules that are not installed."""

    def __init__(self) -> None:
        # Cached bytecode is matched by whole seconds, so it would hide the second of two quick edits.
        sys.dont_write_bytecode = True
        self._seen_modules = set(sys.modules)
        self._own_modules: set[str] = set()
        self._stamps: dict[Path, Stamp] = {}
        self._is_code_stale = False
        self._has_failed = False

    def has_changed(self) -> bool:
        """Return whether any file has changed since the last load."""
        self._watch_new_modules()  # A tool may import one at its first call.
        if self._has_failed:  # The module that was missing may have been written since.
            self._stamps = dict.fromkeys(self._nearby_files()) | self._stamps
        return bool(self._changed_files())

    def load(self, load_sources: Callable[[], Loaded]) -> Loaded:
        """Load the sources. If any Python file has changed, all of the user's modules run again."""
        changed = self._changed_files()
        self._stamps |= {file: _stamp(file) for file in changed}
        if any(file.suffix == ".py" for file in changed):
            self._is_code_stale = True
        earlier = {}
        if self._is_code_stale:
            earlier = {name: sys.modules.pop(name) for name in self._own_modules & sys.modules.keys()}
        importlib.invalidate_caches()
        linecache.checkcache()
        self._has_failed = False
        try:
            loaded = load_sources()
        except Exception:
            sys.modules.update(earlier)  # The old tools go on, and may import these when they are called.
            self._watch_nearby_files()
            raise
        finally:
            self._watch_new_modules()
        self._watch(loaded.files)
        if any(skill.failure and not skill.upstream for skill in loaded.skills):
            self._watch_nearby_files()
        else:
            self._is_code_stale = False
        return loaded

    def _changed_files(self) -> list[Path]:
        return [file for file, stamp in self._stamps.items() if _stamp(file) != stamp]

    def _watch_nearby_files(self) -> None:
        """Watch all nearby Python files, since a failure may lie in one that never became a module."""
        self._watch(self._nearby_files())
        self._has_failed = True

    def _nearby_files(self) -> list[Path]:
        """Return the modules and packages that are beside a watched file."""
        folders = {file.parent for file in self._stamps}
        return [file for folder in folders for glob in _MODULE_GLOBS for file in folder.glob(glob)]

    def _watch(self, files: Iterable[Path]) -> None:
        self._stamps |= {file: _stamp(file) for file in files if file not in self._stamps}

    def _watch_new_modules(self) -> None:
        for name in set(sys.modules) - self._seen_modules:
            self._seen_modules.add(name)
            # A lazy module would start importing if it were asked for an attribute that it lacks.
            attributes = getattr(sys.modules.get(name), "__dict__", {})
            file = Path(attributes.get("__file__") or "")
            if name.partition(".")[0] != "ferrule" and _is_users_code(file):
                self._own_modules.add(name)
                self._watch([file])


def _is_users_code(file: Path) -> bool:
    is_installed = bool(_INSTALLED & set(file.parts)) or file.is_relative_to(sysconfig.get_path("stdlib"))
    return file.suffix == ".py" and not is_installed


def _stamp(file: Path) -> Stamp:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino
