"""This module renames the protected files that a confined process creates.

A read-only mount cannot prevent that, because only a path that exists can be mounted.
"""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ferrule.system.sandbox.layout import is_inside
from ferrule.workspace import paths
from ferrule.workspace.access import Access
from ferrule.workspace.scan import scan
from ferrule.workspace.sensitive import is_git_setting, is_top_level_config

# This matches the lines that `git init` and `git clone` write, a user's identity, and a blank line.
_HARMLESS_GIT_SETTING = re.compile(
    r"""\[(core|user|extensions|(remote|branch)\ "[^"\\]*")\]
      | (repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|objectformat
         |name|email|url|fetch|remote|merge|tagopt)\ =\ (?!ext::)[^\\]*
      |""",
    re.VERBOSE | re.IGNORECASE,
)


class WritableFolder:
    """A WritableFolder remembers which protected files a folder had before a call. Its methods block.

    Args:
        projects: The workspace and other folders whose configuration counts, if they lie in this one.
    """

    def __init__(self, access: Access, projects: Sequence[str]) -> None:
        self._access = access
        self._projects = [access.root, *projects]
        self._before = scan(access).protected
        self.has_new_files = False
        """`rename_new_files` has found a new protected file, whether or not it was allowed to stay."""

    def rename_new_files(self) -> list[str]:
        """Rename the new protected files that may not stay, and return a note on each."""
        return rename_new_files(self._access, self._before, self._may_stay)

    def _may_stay(self, name: str) -> bool:
        self.has_new_files = True
        access = self._access
        path = os.path.join(access.root, name)
        if access.by_rule(access.writing, name).effect != "allow":
            return False
        if is_git_setting(name):
            return is_harmless_git_file(Path(path))
        # Hosts and editors read a project's own configuration, not that of projects cloned into it.
        names = [os.path.relpath(path, project) for project in self._projects if is_inside(path, [project])]
        return all(map(is_in_nested_project, names))


def rename_new_files(access: Access, before: dict[str, str], may_stay: Callable[[str], bool]) -> list[str]:
    """Rename the protected files that an earlier scan did not find, and return a note on each."""
    notes = []
    for name, real_path in scan(access).protected.items():
        if before.get(name) == real_path or name.endswith(".unapproved"):
            continue
        path = Path(access.root, name)
        with suppress(FileNotFoundError):
            if not (may_stay(name) or _is_from_write_file(path)):
                notes.append(rename_unapproved(path, name))
    return notes


def is_in_nested_project(name: str) -> bool:
    """Return whether a protected path configures a project in a subfolder."""
    return "/" in name and not is_top_level_config(name)


def rename_unapproved(path: Path, name: str) -> str:
    """Give a new protected file a name that no program reads, and return a note that says so."""
    suffix = f".{os.urandom(2).hex()}.unapproved"
    path.rename(f"{path}{suffix}")
    return (
        f"{name} is protected, so it was renamed {name}{suffix}. To create it, use write_file. "
        "If git tracks it, do not commit its absence."
    )


def _is_from_write_file(path: Path) -> bool:
    """Return whether write_file created a file, or everything in a folder, while the command ran."""
    waiting = [path]
    while waiting:
        path = waiting.pop()
        if os.path.isdir(path) and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK):
            waiting += path.iterdir()
        elif not paths.is_as_written(str(path)):
            return False
    return True


def is_harmless_git_file(path: Path) -> bool:
    """Return whether a hooks folder or a config has only what a new repository has."""
    if path.is_symlink() or path.name not in ("hooks", "config"):
        return False
    if path.is_dir():
        return all(hook.suffix == ".sample" for hook in path.iterdir())
    lines = path.read_text(errors="replace").splitlines()
    return all(_HARMLESS_GIT_SETTING.fullmatch(line.strip()) for line in lines)
