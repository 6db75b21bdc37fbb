"""What a confined command will get of the workspace and of git, and what a person must allow for that."""

import os
import subprocess
from contextlib import suppress

from ferrule.builtin.shell.git.forecast import GitCommand, git_commands
from ferrule.builtin.shell.git.history import History, history_of
from ferrule.builtin.shell.git.outer import find_outer, worktrees_out_of_sight
from ferrule.builtin.shell.syntax import runs_git
from ferrule.system.process import minimal_environment
from ferrule.system.sandbox.backend import Backend
from ferrule.system.sandbox.view import View, is_inside, temporary_folder
from ferrule.workspace import views
from ferrule.workspace.access import Access
from ferrule.workspace.sensitive import GIT_COPIES, protected
from ferrule.workspace.survey import survey_of

FORECAST_SECONDS = 30


class Plan:
    """A Plan is made from the workspace as it is now. Making one blocks, so it belongs in a thread.

    Args:
        made: The protected names in nested projects that the conversation's own commands have made.
    """

    def __init__(self, access: Access, command: str, cwd: str, write: bool, made: set[str]) -> None:
        self.access = access
        self.root = access.root
        self.command = command
        self.cwd = cwd
        self.write = write
        self.runs_git = runs_git(command)
        views.reserve_state_folder(self.root)
        self.findings = survey_of(access).take()
        for name in made:
            self.findings.protected.pop(name, None)
        self.outer = find_outer(self.root, looks_above=self.runs_git)
        self._git_folders = [os.path.dirname(f"{self.root}/{store}") for store in self.findings.git_stores]
        histories = [history_of(access, folder) for folder in self._git_folders]
        if self.outer:
            self._git_folders.append(self.outer.common_folder)
            histories.append(history_of(access, self.outer.common_folder, self.outer.top))
        concerns = {history: history.concern(self.findings) for history in histories}
        self.concerns: dict[History, str] = {history: text for history, text in concerns.items() if text}
        """The histories that only a command which names git gets, with permission."""
        self.to_unlock: set[str] = set()
        """The protected paths that git will change, which a person can allow."""
        self.takes_new_files = False
        """git will bring protected files whose names are not known yet, which a person can allow."""
        self.out_of_reach: set[str] = set()
        """The paths that git would change, and that no confined command can."""

    def forecast(self, backend: Backend, programs: list[str]) -> None:
        """Find out what the line's git commands will change that a command cannot."""
        if not (self.write and self.runs_git):
            return
        for command in git_commands(self.command, self.cwd):
            if worktree := command.worktree():
                self._sort_worktree(command, worktree)
            if script := command.script():
                top, *names = self._ask_git(script, backend, programs).split("\0")
                for name in filter(None, names):
                    self._sort(
                        os.path.join(top, name.lstrip("\n")), is_certain=not command.may_change_anything
                    )
            if command.clones_into(self.root) or (command.may_change_anything and self.to_unlock):
                self.takes_new_files = True

    def _ask_git(self, script: str, backend: Backend, programs: list[str]) -> str:
        """Run git confined, since it obeys the repository's config. Only names come back."""
        with temporary_folder() as folder:
            view = View(
                cwd=self.cwd,
                temporary=f"{folder}/tmp",
                caches=f"{folder}/caches",
                read=[self.root, *programs],
            )
            os.mkdir(view.temporary)
            if self.outer:
                view.read += [self.outer.top, self.outer.common_folder]
            hidden = [f"{self.root}/{name}" for name in self.findings.hidden]
            views.add_git_settings(view, self.root, hidden)
            env = minimal_environment()
            words = [*backend.wrap(view), "/bin/sh", "-c", script]
            with suppress(subprocess.TimeoutExpired):
                done = subprocess.run(
                    words, input=b"", capture_output=True, cwd=self.cwd, env=env, timeout=FORECAST_SECONDS
                )
                return os.fsdecode(done.stdout)
        return ""

    def _sort_worktree(self, command: GitCommand, folder: str) -> None:
        if not is_inside(folder, [self.root]):
            self.out_of_reach.add(folder)
        elif not command.has("add"):
            for path in self.findings.protected.values():
                if is_inside(path, [folder]):
                    self._sort(path, is_certain=True)

    def _sort(self, path: str, is_certain: bool) -> None:
        name = os.path.relpath(path, self.root)
        if self.outer and path == f"{self.outer.common_folder}/config":
            self.to_unlock.add(path)
        elif not is_inside(path, [self.root]):
            self.out_of_reach.add(path)
        elif self.access.by_rule(self.access.writing, name).effect != "allow" or is_inside(
            name, self.findings.hidden
        ):
            if is_certain:
                self.out_of_reach.add(path)
        elif is_inside(name, self.findings.protected) or ((match := protected(name)) and match.start() == 0):
            self.to_unlock.add(path)

    def is_unlocked(self, path: str) -> bool:
        """Return whether a protected file or folder is, or holds, something that git will change."""
        return any(is_inside(changed, [path]) for changed in self.to_unlock)

    def fill(self, view: View) -> None:
        """Add the workspace and its repositories to a view."""
        views.add_folder(view, self.root, self.findings, self.write)
        if self.outer:
            self.outer.show(view, self.access, self.write)
        if self.write:
            for folder in self._git_folders:
                view.protected += worktrees_out_of_sight(
                    folder, [self.root, self.outer.top if self.outer else self.root]
                )
        view.protected = [path for path in view.protected if not self.is_unlocked(path)]
        view.stand_ins = {path: data for path, data in view.stand_ins.items() if path not in self.to_unlock}
        for history in self.concerns:
            if self.runs_git:
                self._show_unchanged_secrets(view, history)
            else:
                view.hidden += [str(history.store.git_folder / name) for name in ("objects", *GIT_COPIES)]
                # If a command could delete the index or HEAD, the next search would miss something.
                view.protected.append(str(history.store.git_folder))
        if self.write or "git" in self.command:
            views.add_git_settings(view, self.root, view.hidden)

    def _show_unchanged_secrets(self, view: View, history: History) -> None:
        """git stops at a tracked file that it cannot open, and the open history shows the same text."""
        for name, blob in history.tracked.items():
            path = os.path.normpath(os.path.join(self.root, name))
            is_denied = self.access.by_rule(self.access.reading, name).effect != "allow"
            if (
                path in view.hidden
                and not is_denied
                and os.path.isfile(path)
                and history.store.id_of(path) == blob
            ):
                view.hidden.remove(path)
                view.protected.append(path)
