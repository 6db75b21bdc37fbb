"""The repository of a workspace that is a linked worktree, a submodule or a subfolder. It lies outside."""

import os
from pathlib import Path

from msgspec import Struct

from ferrule.system.sandbox.view import View, home_folder, is_inside
from ferrule.workspace import views
from ferrule.workspace.access import Access
from ferrule.workspace.git_store import GitError, Store
from ferrule.workspace.sensitive import without_credentials
from ferrule.workspace.survey import survey_of

# What says which programs git runs, or where it finds that out.
_SETTINGS = ("config", "config.worktree", "hooks", "commondir", "gitdir", "modules")


class OuterRepository(Struct, frozen=True):
    top: str
    """Its work tree, which is the workspace or holds it."""
    git_folder: str
    """That work tree's own."""
    common_folder: str
    """The one with the objects and the config."""
    untracked: tuple[str, ...] = ()
    """What the work tree has outside the workspace and the repository does not."""

    def settings(self) -> list[str]:
        """Return the paths that a command must neither change nor create."""
        folders = dict.fromkeys([self.common_folder, self.git_folder])
        paths = [os.path.join(folder, name) for folder in folders for name in _SETTINGS]
        if self.git_folder != self.common_folder:  # These are the main work tree's.
            paths += [os.path.join(self.common_folder, name) for name in ("HEAD", "index")]
        return paths

    def show(self, view: View, access: Access, is_writable: bool) -> None:
        """Add it to a view. Without the rest of its work tree, git would commit those files as deleted."""
        if self.top != access.root:
            findings = survey_of(Access(self.top, access.reading, ())).take()
            outside = View(cwd="", temporary="", caches="")
            views.add_folder(outside, self.top, findings, is_writable=False)
            view.read.append(self.top)
            view.hidden += [path for path in outside.hidden if not is_inside(path, [access.root])]
            view.hidden += self.untracked
        if is_writable:
            view.write.append(self.common_folder)
            view.protected += [path for path in self.settings() if os.path.exists(path)]
        else:
            view.read.append(self.common_folder)
        view.hidden.append(os.path.join(self.common_folder, "modules"))
        config = Path(self.common_folder, "config")
        data = config.read_bytes()
        if without_credentials(data) != data:
            view.stand_ins[str(config)] = without_credentials(data)


def find_outer(root: str, looks_above: bool) -> OuterRepository | None:
    """Return the repository that the workspace belongs to, if its git folder is not inside the workspace."""
    for top in [Path(root), *Path(root).parents]:
        if str(top) != root and (not looks_above or is_inside(home_folder(), [str(top)])):
            return None
        if os.path.lexists(top / ".git"):
            try:
                return _repository_at(top, root)
            except (OSError, GitError):
                return None
    return None


def _repository_at(top: Path, root: str) -> OuterRepository | None:
    git_folder = common_folder = top / ".git"
    if git_folder.is_file():
        git_folder = common_folder = _pointed_to(top / ".git")
        # A command could write this file, so it counts only if the repository points back.
        if (git_folder / "commondir").is_file():
            common_folder = _pointed_to(git_folder / "commondir")
            points_back = _pointed_to(git_folder / "gitdir") == top / ".git"
            points_back = points_back and git_folder.parent.parent == common_folder
        else:
            points_back = (git_folder / Store(str(git_folder)).setting("worktree")).resolve() == top
        if not points_back:
            return None
    if is_inside(str(git_folder), [root]) or not (common_folder / "config").is_file():
        return None
    untracked: tuple[str, ...] = ()
    if str(top) != root:
        variables = {"GIT_INDEX_FILE": str(git_folder / "index"), "GIT_WORK_TREE": str(top)}
        names = Store(str(common_folder)).run(
            "ls-files", "--others", "--directory", "-z", data=b"", **variables
        )
        paths = [str(top / name) for name in names.split("\0") if name]
        if is_inside(root, paths):  # The workspace only happens to lie there.
            return None
        untracked = tuple(path for path in paths if not is_inside(path, [root]) and not os.path.islink(path))
    return OuterRepository(str(top), str(git_folder), str(common_folder), untracked)


def _pointed_to(file: Path) -> Path:
    text = os.fsdecode(file.read_bytes()).strip().removeprefix("gitdir: ")
    return (file.parent / text).resolve()


def worktrees_out_of_sight(git_folder: str, shown: list[str]) -> list[str]:
    """Return git's records of the worktrees that a command cannot see, which git would take for gone."""
    links = Path(git_folder).glob("worktrees/*/gitdir")
    return [
        str(link.parent) for link in links if link.is_file() and not is_inside(str(_pointed_to(link)), shown)
    ]
