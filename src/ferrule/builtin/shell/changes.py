"""This module deals with the files that a command has written, where mounts alone are not enough."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ferrule.builtin.shell.plan import Plan, is_top_level_config
from ferrule.workspace import paths, provenance
from ferrule.workspace.reads import ReadLog
from ferrule.workspace.scan import scan
from ferrule.workspace.sensitive import protected

# This matches the lines that `git init` and `git clone` write, a user's identity, and a blank line.
_HARMLESS_GIT_SETTING = re.compile(
    r"""\[(core|user|extensions|(remote|branch)\ "[^"\\]*")\]
      | (repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|objectformat
         |name|email|url|fetch|remote|merge|tagopt)\ =\ (?!ext::)[^\\]*
      |""",
    re.VERBOSE | re.IGNORECASE,
)


class NewProtectedFiles:
    """NewProtectedFiles renames the protected files that a command creates.

    A read-only mount cannot prevent that, because only a path that exists can be mounted.

    Args:
        own_files: The new files that may stay in nested projects are added to this set.
    """

    def __init__(self, plan: Plan, own_files: set[str]) -> None:
        self._plan = plan
        self._own_files = own_files
        self._absent_settings: list[str] = []
        if plan.external:
            self._absent_settings = [path for path in plan.external.settings() if not os.path.lexists(path)]

    def rename_unapproved(self) -> Iterator[str]:
        """Rename the new protected files that may not stay, and yield a note on each."""
        plan = self._plan
        for name, real_path in scan(plan.access).protected.items():
            if plan.scan.protected.get(name) == real_path or name.endswith(".unapproved"):
                continue
            path = Path(plan.root, name)
            with suppress(FileNotFoundError):
                if not (plan.is_unlocked(str(path)) or self._may_stay(name) or _is_from_write_file(path)):
                    yield _rename(path, name)
        for setting in self._absent_settings:
            if os.path.lexists(setting):
                yield _rename(Path(setting), setting)

    def _may_stay(self, name: str) -> bool:
        if self._plan.is_write_restricted(name):
            return False
        match = protected(name)
        if match and match["git"]:
            return _is_harmless_git_file(Path(self._plan.root, name))
        # Hosts and editors read the workspace's own configuration, not that of projects cloned into it.
        if "/" in name and not is_top_level_config(name):
            self._own_files.add(name)
            return True
        return self._plan.adds_protected_files


def _rename(path: Path, name: str) -> str:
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


def _is_harmless_git_file(path: Path) -> bool:
    """Return whether a hooks folder or a config has only what a new repository has."""
    if path.is_symlink() or path.name not in ("hooks", "config"):
        return False
    if path.is_dir():
        return all(hook.suffix == ".sample" for hook in path.iterdir())
    lines = path.read_text(errors="replace").splitlines()
    return all(_HARMLESS_GIT_SETTING.fullmatch(line.strip()) for line in lines)


class WriteTainter:
    """A WriteTainter taints all that a command has written to some folders, if the command is untrusted."""

    def __init__(self, folders: Sequence[str], log: ReadLog, may_be_untrusted: bool) -> None:
        self._folders = folders
        self._log = log
        self._spans = [provenance.Span(folder, time.time_ns()) for folder in folders]
        self._is_untrusted = False
        if may_be_untrusted:  # The command's files must get later times than all files written before it.
            time.sleep(provenance.CLOCK_TICK_NS / 1e9)

    def declare_untrusted(self) -> None:
        """Record that the command is untrusted. This expires, so it must be repeated every few seconds."""
        self._is_untrusted = True
        for span in self._spans:
            span.renew()

    def finish(self) -> None:
        """Taint the new names of tainted files, and everything that an untrusted command has changed."""
        self._log.taint_new_names(self._folders)
        if self._is_untrusted:
            for span in self._spans:
                span.close()
