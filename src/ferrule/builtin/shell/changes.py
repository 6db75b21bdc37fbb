"""This module deals with the files that a command has written, where mounts alone are not enough."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from ferrule.builtin.shell.plan import Plan
from ferrule.workspace import provenance, unapproved
from ferrule.workspace.reads import ReadLog
from ferrule.workspace.sensitive import is_git_setting


class NewProtectedFiles:
    """NewProtectedFiles renames the protected files that a command creates.

    Args:
        own_files: The new files that may stay in nested projects are added to this set.
    """

    def __init__(self, plan: Plan, own_files: set[str]) -> None:
        self._plan = plan
        self._own_files = own_files
        self._absent_settings: list[str] = []
        if plan.external:
            self._absent_settings = [path for path in plan.external.settings() if not os.path.lexists(path)]

    def rename_unapproved(self) -> list[str]:
        """Rename the new protected files that may not stay, and return a note on each."""
        notes = unapproved.rename_new_files(self._plan.access, self._plan.scan.protected, self._may_stay)
        for setting in self._absent_settings:
            if os.path.lexists(setting):
                notes.append(unapproved.rename_unapproved(Path(setting), setting))
        return notes

    def _may_stay(self, name: str) -> bool:
        path = Path(self._plan.root, name)
        if self._plan.is_unlocked(str(path)):
            return True
        if self._plan.is_write_restricted(name):
            return False
        if is_git_setting(name):
            return unapproved.is_harmless_git_file(path)
        # Hosts and editors read the workspace's own configuration, not that of projects cloned into it.
        if unapproved.is_in_nested_project(name):
            self._own_files.add(name)
            return True
        return self._plan.adds_protected_files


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
