"""Finding what in the workspace must not be read or changed, quickly enough to do it for every command."""

import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache

from msgspec import Struct

from ferrule.core.errors import ToolError
from ferrule.workspace.access import Access
from ferrule.workspace.sensitive import is_git_config, looks_secret, protected

MAX_FOLDERS = 200_000
PACKAGE_FOLDERS = ("node_modules", "site-packages")
SETTLED_NS = 2_000_000_000  # The coarsest clock of a file system: a change within one tick leaves no trace.
_GIT_STORE = re.compile(r"(?:^|/)\.git/(?:modules/.+/)?(?:objects|refs|logs)$")

Statuses = dict[str, os.stat_result]


class Findings(Struct):
    hidden: list[str] = []
    links: dict[str, str] = {}
    """The paths that are hidden only as hard links, with the hidden name of each."""
    git_configs: list[str] = []
    """Those that hold credentials, and that no rule hides."""
    git_stores: list[str] = []
    """The `objects` folder of each repository."""
    protected: dict[str, str] = {}
    """With where each leads. A link cannot be mounted on, so a command can replace it."""
    stand_ins: dict[str, str] = {}
    """What to show in the place of some absolute paths."""


class _Folder(Struct):
    name: str
    changed: int = 0
    folders: list[str] = []
    suspects: list[str] = []
    git_stores: list[str] = []
    inodes: set[int] = set()
    """Those of its files that are not suspects. A listing gives them, with no call for each file."""
    packages: list["_Folder"] = []
    """The folders below, where this one answers for them."""


class Survey:
    """Remembers each folder's listing until the folder changes. Paths are relative to the root."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self._top = os.path.join(access.root, "")
        self._folders: dict[tuple[str, bool], _Folder] = {}

    def take(self) -> Findings:
        if self._top == "/":
            raise ToolError("The workspace is the whole machine. Give a smaller one with --root.")
        folders = [*self._walk("")]
        findings = Findings(git_stores=[name for each in folders for name in each.git_stores])
        suspects = self._statuses(sorted(name for each in folders for name in each.suspects))
        for name, status in suspects.items():
            # A socket or FIFO leads to a process outside, even on a read-only mount.
            is_channel = stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode)
            is_closed = stat.S_ISDIR(status.st_mode) and not os.access(self._top + name, os.R_OK | os.X_OK)
            if stat.S_ISREG(status.st_mode) and self._is_secret_git_config(name):
                findings.git_configs.append(name)
            elif is_channel or is_closed or self.access.hides(name):
                findings.hidden.append(name)
            if self._is_protected(name):
                findings.protected[name] = os.path.realpath(self._top + name)
        hidden = {name: suspects.pop(name) for name in findings.hidden + findings.git_configs}
        findings.links = self._links(hidden, suspects, folders)
        findings.hidden += findings.links
        return findings

    def _links(self, hidden: Statuses, shown: Statuses, folders: list[_Folder]) -> dict[str, str]:
        """The other names of hidden files, among some files and in some folders."""
        closed = [name for name, status in hidden.items() if stat.S_ISDIR(status.st_mode)]
        inside = [each for name in closed for each in self._walk(name, is_hidden=True)]
        inodes = {status.st_ino for status in hidden.values() if _is_linked(status)}
        inodes.update(*(each.inodes for each in inside))
        if not inodes:
            return {}
        shown = shown | self._statuses(self._files(folders, inodes))
        shown = {name: status for name, status in shown.items() if _is_linked(status)}
        hidden = hidden | self._statuses(self._files(inside, {status.st_ino for status in shown.values()}))
        names = {(status.st_dev, status.st_ino): name for name, status in hidden.items()}
        found = {name: names.get((status.st_dev, status.st_ino)) for name, status in shown.items()}
        return {name: original for name, original in found.items() if original}

    def _files(self, folders: list[_Folder], inodes: set[int]) -> Iterator[str]:
        for folder in folders:
            if not folder.inodes.isdisjoint(inodes):
                with suppress(OSError), os.scandir(self._top + folder.name) as entries:
                    yield from (self._name(each) for each in entries if each.inode() in inodes)
                yield from self._files(folder.packages, inodes)

    def _statuses(self, names: Iterable[str]) -> Statuses:
        statuses = {}
        for name in names:
            with suppress(OSError):
                statuses[name] = os.lstat(self._top + name)
        return statuses

    def _name(self, entry: os.DirEntry[str]) -> str:
        return entry.path[len(self._top) :].replace(os.sep, "/")

    def _is_secret_git_config(self, name: str) -> bool:
        access = self.access
        is_hidden = is_git_config(name) and access.hides(name) and os.access(self._top + name, os.R_OK)
        return is_hidden and access.by_rule(access.reading, name).effect == "allow"

    def _walk(self, start: str, is_hidden: bool = False) -> Iterator[_Folder]:
        waiting = [start]
        for _ in range(MAX_FOLDERS):
            if not waiting:
                return
            folder = self._list(waiting.pop(), is_hidden)
            waiting += folder.folders
            yield folder
        raise ToolError(f"The workspace has over {MAX_FOLDERS:,} folders. Give a smaller one with --root.")

    def _list(self, name: str, is_hidden: bool) -> _Folder:
        try:
            changed = os.lstat(self._top + name).st_ctime_ns
        except OSError:
            return _Folder(name)
        folder = self._folders.get((name, is_hidden))
        if folder and folder.changed == changed:
            return folder
        is_settled = changed < time.time_ns() - SETTLED_NS
        folder = _Folder(name, changed)
        self._read(folder, is_hidden)
        # Installed packages are most of a workspace. They are looked at again when one comes or goes.
        if name.endswith(PACKAGE_FOLDERS) and (is_hidden or not self.access.reading):
            folder.packages = [each for below in folder.folders for each in self._walk(below, is_hidden)]
            folder.folders = []
            for each in folder.packages:
                folder.suspects += each.suspects
                folder.git_stores += each.git_stores
                folder.inodes |= each.inodes
        if is_settled:
            self._folders[name, is_hidden] = folder
        return folder

    def _read(self, folder: _Folder, is_hidden: bool) -> None:
        try:
            entries = [*os.scandir(self._top + folder.name)]
        except OSError:
            # A command could make the folder readable again, and what it holds is not known.
            folder.suspects.append(folder.name)
            return
        is_git = {"HEAD", "objects"} <= {entry.name for entry in entries}
        for entry in entries:
            path, is_folder = self._name(entry), entry.is_dir(follow_symlinks=False)
            if not is_hidden and self._is_suspect(path, entry):
                folder.suspects.append(path)
                if not is_folder or self.access.hides(path):
                    continue
            if not is_folder:
                folder.inodes.add(entry.inode())
                continue
            if is_git and entry.name == "objects":
                folder.git_stores.append(path)
            if not (is_git and _GIT_STORE.search(path)):
                folder.folders.append(path)

    def _is_suspect(self, name: str, entry: os.DirEntry[str]) -> bool:
        is_odd = not (entry.is_symlink() or entry.is_dir() or entry.is_file())
        is_denied = bool(self.access.reading) and self.access.hides(name)
        is_state = self.access.is_state(name)
        return is_odd or is_denied or is_state or looks_secret(name) or self._is_protected(name)

    def _is_protected(self, name: str) -> bool:
        """Whether this is the top of something that only an approved write_file may change."""
        if self.access.writing and self.access.by_rule(self.access.writing, name).effect != "allow":
            above = os.path.dirname(name)
            return not above or self.access.by_rule(self.access.writing, above).effect == "allow"
        if not set(PACKAGE_FOLDERS).isdisjoint(name.split("/")):
            return False
        if os.path.basename(name) == ".git":  # As a file or a link, it says where the config is.
            return os.path.islink(self._top + name) or os.path.isfile(self._top + name)
        match = protected(name)
        return bool(match and not match[0].endswith("/"))


@lru_cache(maxsize=16)
def survey_of(access: Access) -> Survey:
    return Survey(access)


class HardLinks:
    """Finds the hidden names of files, for one call. Only a file with a second name costs a survey."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def hidden_name(self, name: str) -> str | None:
        try:
            status = os.lstat(f"{self._access.root}/{name}")
        except OSError:
            return None
        return self._links.get(name) if _is_linked(status) else None

    @cached_property
    def _links(self) -> dict[str, str]:
        return survey_of(self._access).take().links


def _is_linked(status: os.stat_result) -> bool:
    """An empty file hides nothing, and pnpm makes all empty files one."""
    return status.st_nlink > 1 and status.st_size > 0 and stat.S_ISREG(status.st_mode)
