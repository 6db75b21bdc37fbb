"""Finding what in the workspace a command must not read or change, quickly enough to do it every time."""

import os
import re
import stat
import time
from collections.abc import Iterator

from msgspec import Struct

from ferrule import ToolError
from ferrule.workspace.paths import Access
from ferrule.workspace.sensitive import is_git_config, looks_secret, protected

MAX_FOLDERS = 200_000
PACKAGE_FOLDERS = ("node_modules", "site-packages")
_SETTLED_NS = 2_000_000_000  # The coarsest clock of a file system: a change within one tick leaves no trace.
_GIT_STORE = re.compile(r"(?:^|/)\.git/(?:modules/.+/)?(?:objects|refs|logs)$")


class Findings(Struct):
    hidden: list[str] = []
    git_configs: list[str] = []
    """Those that hold credentials, and that no rule hides."""
    protected: dict[str, str] = {}
    """With where each leads. A link cannot be mounted on, so a command can replace it."""


class _Folder(Struct):
    changed: int
    folders: list[str]
    suspects: list[str]


class Survey:
    """Remembers each folder's listing until the folder changes. Paths are relative to the root."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self._top = os.path.join(access.root, "")
        self._folders: dict[str, _Folder] = {}

    def take(self) -> Findings:
        if self._top == "/":
            raise ToolError("The workspace is the whole machine. Give a smaller one with --root.")
        findings = Findings()
        for name in sorted(self._suspects("")):
            try:
                status = os.lstat(self._top + name)
            except OSError:
                continue
            # A socket or FIFO leads to a process outside, even on a read-only mount.
            is_channel = stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode)
            is_closed = stat.S_ISDIR(status.st_mode) and not os.access(self._top + name, os.R_OK | os.X_OK)
            if stat.S_ISREG(status.st_mode) and self._is_secret_git_config(name):
                findings.git_configs.append(name)
            elif is_channel or is_closed or self.access.hides(name):
                findings.hidden.append(name)
            if self._is_protected(name):
                findings.protected[name] = os.path.realpath(self._top + name)
        return findings

    def _is_secret_git_config(self, name: str) -> bool:
        access = self.access
        is_hidden = is_git_config(name) and access.hides(name) and os.access(self._top + name, os.R_OK)
        return is_hidden and access.by_rule(access.reading, name).effect == "allow"

    def _suspects(self, start: str) -> Iterator[str]:
        waiting = [start]
        for _ in range(MAX_FOLDERS):
            if not waiting:
                return
            folder = self._list(waiting.pop())
            waiting += folder.folders
            yield from folder.suspects
        raise ToolError(f"The workspace has over {MAX_FOLDERS:,} folders. Give a smaller one with --root.")

    def _list(self, name: str) -> _Folder:
        try:
            changed = os.lstat(self._top + name).st_ctime_ns
        except OSError:
            return _Folder(0, [], [])
        folder = self._folders.get(name)
        if folder and folder.changed == changed:
            return folder
        is_settled = changed < time.time_ns() - _SETTLED_NS
        folder = self._read(name, changed)
        # Installed packages are most of a workspace. They are looked at again when one comes or goes.
        if name.endswith(PACKAGE_FOLDERS) and not self.access.reading:
            folder.suspects += [each for below in folder.folders for each in self._suspects(below)]
            folder.folders = []
        if is_settled:
            self._folders[name] = folder
        return folder

    def _read(self, name: str, changed: int) -> _Folder:
        folder = _Folder(changed, [], [])
        try:
            entries = [*os.scandir(self._top + name)]
        except OSError:
            # A command could make the folder readable again, and what it holds is not known.
            return _Folder(changed, [], [name])
        for entry in entries:
            path, is_folder = entry.path[len(self._top) :], entry.is_dir(follow_symlinks=False)
            is_doubtful = looks_secret(path)
            is_hidden = (is_doubtful or self.access.reading) and self.access.hides(path)
            is_odd = not (is_folder or entry.is_file() or entry.is_symlink())
            if is_doubtful or is_hidden or is_odd or self._is_protected(path):
                folder.suspects.append(path)
            if is_folder and not is_hidden and not _GIT_STORE.search(path):
                folder.folders.append(path)
        return folder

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
