"""This module handles a repository whose git folder lies outside the workspace.

That is the case if the workspace is a linked worktree, a submodule, or a subfolder of a repository.
"""

import os
from pathlib import Path

from msgspec import Struct

from ferrule.system.sandbox.layout import Layout, home_folder, is_inside
from ferrule.workspace import layouts
from ferrule.workspace.access import Access
from ferrule.workspace.git_store import GitError, GitStore
from ferrule.workspace.scan import scan
from ferrule.workspace.sensitive import without_credentials

# These entries of a git folder choose the programs that git runs, or say where git finds its config.
_SETTINGS = ("config", "config.worktree", "hooks", "commondir", "gitdir", "modules")


class ExternalRepository(Struct, frozen=True):
    """An ExternalRepository is the repository that the workspace belongs to, but does not contain."""

    work_tree: str
    """This is the workspace itself, or a folder above it."""
    git_folder: str
    """This folder has the work tree's own HEAD and index."""
    common_folder: str
    """This folder has the objects and the config. Only in a linked worktree is it not `git_folder`."""
    untracked: tuple[str, ...] = ()
    """These are the untracked paths of the work tree that lie outside the workspace."""

    def settings(self) -> list[str]:
        """Return the paths that a command must neither change nor create."""
        folders = dict.fromkeys([self.common_folder, self.git_folder])
        paths = [os.path.join(folder, name) for folder in folders for name in _SETTINGS]
        if self.git_folder != self.common_folder:  # These two belong to the main work tree.
            paths += [os.path.join(self.common_folder, name) for name in ("HEAD", "index")]
        return paths

    def add_to(self, layout: Layout, access: Access, is_writable: bool) -> None:
        """Add the repository to a layout."""
        if self.work_tree != access.root:
            self._add_rest_of_work_tree(layout, access)
        if is_writable:
            layout.write.append(self.common_folder)
            layout.protected += [path for path in self.settings() if os.path.exists(path)]
        else:
            layout.read.append(self.common_folder)
        layout.hidden.append(os.path.join(self.common_folder, "modules"))
        config = Path(self.common_folder, "config")
        data = config.read_bytes()
        if without_credentials(data) != data:
            layout.replacements[str(config)] = without_credentials(data)

    def _add_rest_of_work_tree(self, layout: Layout, access: Access) -> None:
        """Add the tracked files outside the workspace, read-only. Otherwise git would see them as deleted."""
        whole = Layout(cwd=self.work_tree)
        found = scan(Access(self.work_tree, access.reading, ()))
        layouts.add_folder(whole, self.work_tree, found, is_writable=False)
        layout.read.append(self.work_tree)
        layout.hidden += [path for path in whole.hidden if not is_inside(path, [access.root])]
        layout.hidden += self.untracked


def find_external_repository(root: str, search_parents: bool) -> ExternalRepository | None:
    """Return the repository that the workspace belongs to, if its git folder is not inside the workspace."""
    folders = [Path(root)]
    if search_parents:  # A repository in the home folder or above it holds far more than the project.
        folders += [parent for parent in Path(root).parents if not is_inside(home_folder(), [str(parent)])]
    for folder in folders:
        if os.path.lexists(folder / ".git"):
            try:
                return _repository_at(folder, root)
            except (OSError, GitError):
                return None
    return None


def _repository_at(work_tree: Path, root: str) -> ExternalRepository | None:
    folders = _git_folders(work_tree)
    if folders is None:
        return None
    git_folder, common_folder = folders
    if is_inside(str(git_folder), [root]) or not (common_folder / "config").is_file():
        return None
    untracked = []
    if str(work_tree) != root:
        paths = GitStore(str(common_folder)).untracked(str(git_folder / "index"), str(work_tree))
        if is_inside(root, paths):  # The workspace lies in the work tree, but is not part of the project.
            return None
        untracked = [path for path in paths if not is_inside(path, [root]) and not os.path.islink(path)]
    return ExternalRepository(str(work_tree), str(git_folder), str(common_folder), tuple(untracked))


def _git_folders(work_tree: Path) -> tuple[Path, Path] | None:
    """Return a work tree's own git folder and its common folder.

    A command could have written a `.git` file, so that counts only if the repository points back to it.
    """
    dot_git = work_tree / ".git"
    if not dot_git.is_file():
        return dot_git, dot_git
    git_folder = _target_of(dot_git)
    if (git_folder / "commondir").is_file():  # This is a linked worktree.
        common_folder = _target_of(git_folder / "commondir")
        if _target_of(git_folder / "gitdir") == dot_git and git_folder.parent.parent == common_folder:
            return git_folder, common_folder
    elif (git_folder / GitStore(str(git_folder)).setting("worktree")).resolve() == work_tree:
        return git_folder, git_folder
    return None


def _target_of(file: Path) -> Path:
    """Return the path that one of git's pointer files names."""
    text = os.fsdecode(file.read_bytes()).strip().removeprefix("gitdir: ")
    return (file.parent / text).resolve()


def invisible_worktrees(git_folder: str, visible: list[str]) -> list[str]:
    """Return git's records of the worktrees that a command cannot see, and that git would therefore prune."""
    records = []
    for pointer in Path(git_folder).glob("worktrees/*/gitdir"):
        if pointer.is_file() and not is_inside(str(_target_of(pointer)), visible):
            records.append(str(pointer.parent))
    return records
