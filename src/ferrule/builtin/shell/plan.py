"""This module works out what a command gets of the workspace and of git, and what that needs approval for."""

import os
import subprocess

from ferrule.builtin.shell.git.external import find_external_repository, invisible_worktrees
from ferrule.builtin.shell.git.prediction import GitCommand, git_commands
from ferrule.builtin.shell.git.stale import IndexSnapshot
from ferrule.builtin.shell.syntax import runs_git
from ferrule.system.process import minimal_environment
from ferrule.system.sandbox.backend import Backend
from ferrule.system.sandbox.layout import Layout, is_inside
from ferrule.system.sandbox.scratch import temporary_folder
from ferrule.workspace import layouts
from ferrule.workspace.access import Access
from ferrule.workspace.git_history import History, hide_history, history_of
from ferrule.workspace.git_store import GitStore
from ferrule.workspace.scan import scan
from ferrule.workspace.sensitive import is_top_level_config

PREDICTION_SECONDS = 30


class Plan:
    """A Plan describes one command in the workspace as it is now. Creating one blocks, so use a thread.

    Args:
        own_files: The protected paths in nested projects that this conversation's commands have created.
    """

    def __init__(self, access: Access, command: str, cwd: str, write: bool, own_files: set[str]) -> None:
        self.access = access
        self.root = access.root
        self.command = command
        self.cwd = cwd
        self.write = write
        self.runs_git = runs_git(command)
        layouts.reserve_state_folder(self.root)
        self.scan = scan(access)
        for name in own_files:
            self.scan.protected.pop(name, None)
        self.external = find_external_repository(self.root, search_parents=self.runs_git)
        self._git_folders = [os.path.dirname(f"{self.root}/{store}") for store in self.scan.git_stores]
        histories = [history_of(access, folder) for folder in self._git_folders]
        if self.external:
            self._git_folders.append(self.external.common_folder)
            histories.append(history_of(access, self.external.common_folder, self.external.work_tree))
        self.restricted_histories: dict[History, str] = {}
        """Only an approved command that names git may read these. Each is mapped to the reason."""
        for history in histories:
            if reason := history.why_restricted(self.scan):
                self.restricted_histories[history] = reason
        self.protected_changes: set[str] = set()
        """git will change these protected paths, which a person can approve."""
        self.adds_protected_files = False
        """git may add protected files whose names are not yet known, which a person can approve."""
        self.impossible_changes: set[str] = set()
        """git would change these paths, but no confined command can."""

    @property
    def work_tree(self) -> str:
        """Return the outermost folder of the project that the command can read."""
        return self.external.work_tree if self.external else self.root

    def predict_git_changes(self, backend: Backend, programs: list[str]) -> None:
        """Find out which read-only paths the line's git commands will change."""
        if not (self.write and self.runs_git):
            return
        for command in git_commands(self.command, self.cwd):
            if worktree := command.worktree():
                self._add_worktree_change(command, worktree)
            if script := command.prediction_script():
                work_tree, *names = self._run_confined(script, backend, programs).split("\0")
                for name in filter(None, names):
                    path = os.path.join(work_tree, name.lstrip("\n"))
                    self._add_change(path, is_certain=not command.may_change_anything)
            if command.clones_into(self.root) or (command.may_change_anything and self.protected_changes):
                self.adds_protected_files = True

    def _run_confined(self, script: str, backend: Backend, programs: list[str]) -> str:
        """Return a script's output. It is confined because git runs what the repository's config names."""
        with temporary_folder() as folder:
            layout = Layout(cwd=self.cwd, temporary=f"{folder}/tmp", caches=f"{folder}/caches")
            os.mkdir(layout.temporary)
            layout.read += [self.root, *programs]
            if self.external:
                layout.read += [self.external.work_tree, self.external.common_folder]
            hidden = [f"{self.root}/{name}" for name in self.scan.hidden]
            layouts.add_git_settings(layout, self.root, hidden)
            try:
                done = subprocess.run(
                    [*backend.prefix(layout), "/bin/sh", "-c", script],
                    input=b"",
                    capture_output=True,
                    cwd=self.cwd,
                    env=minimal_environment(),
                    timeout=PREDICTION_SECONDS,
                )
            except subprocess.TimeoutExpired:
                return ""
        return os.fsdecode(done.stdout)

    def _add_worktree_change(self, command: GitCommand, folder: str) -> None:
        if not is_inside(folder, [self.root]):
            self.impossible_changes.add(folder)
        elif not command.has("add"):
            for path in self.scan.protected.values():
                if is_inside(path, [folder]):
                    self._add_change(path, is_certain=True)

    def _add_change(self, path: str, is_certain: bool) -> None:
        """Record a path that git will change, if it is protected or cannot be changed at all."""
        name = os.path.relpath(path, self.root)
        if self.external and path == f"{self.external.common_folder}/config":
            self.protected_changes.add(path)
        elif not is_inside(path, [self.root]):
            self.impossible_changes.add(path)
        elif self.is_write_restricted(name) or is_inside(name, self.scan.hidden):
            if is_certain:
                self.impossible_changes.add(path)
        elif is_inside(name, self.scan.protected) or is_top_level_config(name):
            self.protected_changes.add(path)

    def is_write_restricted(self, name: str) -> bool:
        """Return whether a deny or ask rule covers writing to a path."""
        return self.access.by_rule(self.access.writing, name).effect != "allow"

    def is_unlocked(self, path: str) -> bool:
        """Return whether a protected path is writable this time, because git will change something in it."""
        return any(is_inside(changed, [path]) for changed in self.protected_changes)

    def add_to(self, layout: Layout) -> None:
        """Add the workspace and its repositories to a layout."""
        layouts.add_folder(layout, self.root, self.scan, self.write)
        if self.external:
            self.external.add_to(layout, self.access, self.write)
        if self.write:
            for folder in self._git_folders:
                layout.protected += invisible_worktrees(folder, [self.root, self.work_tree])
        layout.protected = [path for path in layout.protected if not self.is_unlocked(path)]
        for path in self.protected_changes:
            layout.replacements.pop(path, None)
        for history in self.restricted_histories:
            if self.runs_git:
                self._reveal_unchanged_secrets(layout, history)
            else:
                hide_history(layout, str(history.store.git_folder))
        if self.write or "git" in self.command:
            layouts.add_git_settings(layout, self.root, layout.hidden)

    def _reveal_unchanged_secrets(self, layout: Layout, history: History) -> None:
        """Make tracked secret files readable if the approved history has the same content anyway.

        git fails on a tracked file that it cannot open.
        """
        for name, blob in history.tracked_secrets.items():
            path = os.path.normpath(os.path.join(self.root, name))
            is_denied = self.access.by_rule(self.access.reading, name).effect != "allow"
            if is_denied or path not in layout.hidden or not os.path.isfile(path):
                continue
            if history.store.blob_id(path) == blob:
                layout.hidden.remove(path)
                layout.protected.append(path)

    def index_snapshots(self, layout: Layout) -> list[IndexSnapshot]:
        """Return a snapshot of each index whose work tree has read-only files that git could leave stale."""
        if self.runs_git and any(
            command.may_change_only_index for command in git_commands(self.command, self.cwd)
        ):
            return []
        repositories = [
            (folder, folder, os.path.dirname(folder))
            for folder in self._git_folders
            if os.path.basename(folder) == ".git" and is_inside(folder, [self.root])
        ]
        if self.external:
            repositories.append((self.external.common_folder, self.external.git_folder, self.work_tree))
        snapshots = []
        for common_folder, git_folder, work_tree in repositories:
            paths = [path for path in layout.protected if is_inside(path, [work_tree])]
            paths = [path for path in paths if not is_inside(path, [common_folder])]
            index = f"{git_folder}/index"
            if paths and not os.path.islink(index):
                snapshots.append(IndexSnapshot(GitStore(common_folder), index, work_tree, paths))
        return snapshots
