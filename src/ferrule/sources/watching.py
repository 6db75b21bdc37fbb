"""Noticing that the files behind some sources have changed, and loading their Python code anew."""

import importlib
import linecache
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path

from ferrule.sources.load import Loaded

Stamp = tuple[int, int, int] | None
_INSTALLED = {"site-packages", "dist-packages"}


class SourceWatcher:
    """A SourceWatcher follows the configs that were read, and the modules that are not installed packages."""

    def __init__(self) -> None:
        # Cached bytecode is matched by whole seconds, so it would hide the second of two quick edits.
        sys.dont_write_bytecode = True
        self._seen_modules = set(sys.modules)
        self._own_modules: set[str] = set()
        self._stamps: dict[Path, Stamp] = {}
        self._is_code_stale = False

    def has_changed(self) -> bool:
        """Return whether a file differs from what the last loading found."""
        self._follow_new_modules()  # A tool may import one at its first call.
        return bool(self._changed_files())

    def load(self, load_sources: Callable[[], Loaded]) -> Loaded:
        """Load the sources. If any Python file has changed, all of the user's modules run again."""
        changed = self._changed_files()
        self._stamps |= {file: _stamp(file) for file in changed}
        self._is_code_stale |= any(file.suffix == ".py" for file in changed)
        forgotten = self._own_modules & sys.modules.keys() if self._is_code_stale else set()
        earlier = {name: sys.modules.pop(name) for name in forgotten}
        importlib.invalidate_caches()
        linecache.checkcache()
        try:
            loaded = load_sources()
        except Exception:
            sys.modules.update(earlier)  # The old tools go on, and may import these when they are called.
            self._follow_neighbours()
            raise
        finally:
            self._follow_new_modules()
        self._follow(loaded.files)
        if any(skill.failure and not skill.upstream for skill in loaded.skills):
            self._follow_neighbours()
        else:
            self._is_code_stale = False
        return loaded

    def _changed_files(self) -> list[Path]:
        return [file for file, stamp in self._stamps.items() if _stamp(file) != stamp]

    def _follow_neighbours(self) -> None:
        """After a failure, the mistake may be in a file that never became a module."""
        folders = {file.parent for file in self._stamps}
        self._follow(file for folder in folders for file in folder.glob("*.py"))

    def _follow(self, files: Iterable[Path]) -> None:
        self._stamps |= {file: _stamp(file) for file in files if file not in self._stamps}

    def _follow_new_modules(self) -> None:
        for name in set(sys.modules) - self._seen_modules:
            self._seen_modules.add(name)
            file = Path(getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or "")
            if name.partition(".")[0] != "ferrule" and _is_users_code(file):
                self._own_modules.add(name)
                self._follow([file])


def _is_users_code(file: Path) -> bool:
    is_installed = bool(_INSTALLED & set(file.parts)) or file.is_relative_to(sysconfig.get_path("stdlib"))
    return file.suffix == ".py" and not is_installed


def _stamp(file: Path) -> Stamp:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_mtime_ns, status.st_size, status.st_ino
