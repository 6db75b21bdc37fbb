"""This module finds the paths that must not be read or changed, fast enough to run before every command."""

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
SETTLED_NS = 2_000_000_000  # Two changes within one tick of the coarsest file system clock look like one.
_GIT_INTERNALS = re.compile(r"(?:^|/)\.git/(?:modules/.+/)?(?:objects|refs|logs)$")

Statuses = dict[str, os.stat_result]


class Scan(Struct):
    """A Scan lists the paths of a folder that need special treatment. They are relative to that folder."""

    hidden: list[str] = []
    """These paths must not be read."""
    hard_links: dict[str, str] = {}
    """This maps each path that is hidden only because it is a hard link to the hidden file's other name."""
    git_configs: list[str] = []
    """These git configs hold credentials, and no rule hides them."""
    git_stores: list[str] = []
    """These are the `objects` folders of the repositories."""
    protected: dict[str, str] = {}
    """This maps each path that must not be changed to its real path, since a command can replace a link."""


class _Listing(Struct):
    """A _Listing is what a Scanner remembers of one folder."""

    name: str
    changed_ns: int = 0
    subfolders: list[str] = []
    candidates: list[str] = []
    """These paths may have to be hidden or protected. They are checked again in every scan."""
    git_stores: list[str] = []
    inodes: set[int] = set()
    """These are the inodes of its other files. A listing includes them, so they cost no system calls."""
    packages: list["_Listing"] = []
    """If this is a folder of installed packages, these are the listings that were merged into it."""


class Scanner:
    """A Scanner scans one root folder, and reuses each folder's listing until that folder changes."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._prefix = os.path.join(access.root, "")
        self._listings: dict[tuple[str, bool], _Listing] = {}

    def scan(self) -> Scan:
        if self._prefix == "/":
            raise ToolError("The workspace is the whole machine. Give a smaller one with --root.")
        listings = list(self._walk(""))
        found = Scan(git_stores=[name for listing in listings for name in listing.git_stores])
        candidates = self._statuses(sorted(name for listing in listings for name in listing.candidates))
        for name, status in candidates.items():
            if stat.S_ISREG(status.st_mode) and self._is_secret_git_config(name):
                found.git_configs.append(name)
            elif self._must_hide(name, status):
                found.hidden.append(name)
            if self._is_protected(name):
                found.protected[name] = os.path.realpath(self._prefix + name)
        hidden = {name: candidates.pop(name) for name in found.hidden + found.git_configs}
        found.hard_links = self._hard_links(hidden, candidates, listings)
        found.hidden += found.hard_links
        return found

    def _must_hide(self, name: str, status: os.stat_result) -> bool:
        if stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode):
            return True  # It leads to a process outside the sandbox, even on a read-only mount.
        if stat.S_ISDIR(status.st_mode) and not os.access(self._prefix + name, os.R_OK | os.X_OK):
            return True
        return self._access.hides(name)

    def _hard_links(self, hidden: Statuses, visible: Statuses, listings: list[_Listing]) -> dict[str, str]:
        """Find the other names of the `hidden` files, among the `visible` files and in the listed folders."""
        hidden_listings: list[_Listing] = []
        for name, status in hidden.items():
            if stat.S_ISDIR(status.st_mode):
                hidden_listings += self._walk(name, is_hidden=True)
        hidden_inodes = {status.st_ino for status in hidden.values() if _has_other_names(status)}
        for listing in hidden_listings:
            hidden_inodes |= listing.inodes
        if not hidden_inodes:
            return {}
        visible = visible | self._statuses(self._files_with(hidden_inodes, listings))
        linked = {name: status for name, status in visible.items() if _has_other_names(status)}
        linked_inodes = {status.st_ino for status in linked.values()}
        hidden = hidden | self._statuses(self._files_with(linked_inodes, hidden_listings))
        hidden_names = {(status.st_dev, status.st_ino): name for name, status in hidden.items()}
        links = {}
        for name, status in linked.items():
            if hidden_name := hidden_names.get((status.st_dev, status.st_ino)):
                links[name] = hidden_name
        return links

    def _files_with(self, inodes: set[int], listings: list[_Listing]) -> Iterator[str]:
        for listing in listings:
            if not listing.inodes.isdisjoint(inodes):
                with suppress(OSError), os.scandir(self._prefix + listing.name) as entries:
                    yield from (self._name(entry) for entry in entries if entry.inode() in inodes)
                yield from self._files_with(inodes, listing.packages)

    def _statuses(self, names: Iterable[str]) -> Statuses:
        statuses = {}
        for name in names:
            with suppress(OSError):
                statuses[name] = os.lstat(self._prefix + name)
        return statuses

    def _name(self, entry: os.DirEntry[str]) -> str:
        return entry.path[len(self._prefix) :].replace(os.sep, "/")

    def _is_secret_git_config(self, name: str) -> bool:
        access = self._access
        is_hidden = is_git_config(name) and access.hides(name) and os.access(self._prefix + name, os.R_OK)
        return is_hidden and access.by_rule(access.reading, name).effect == "allow"

    def _walk(self, start: str, is_hidden: bool = False) -> Iterator[_Listing]:
        """Yield the listing of a folder and of all below it. Inside a hidden folder, only inodes matter."""
        waiting = [start]
        for _ in range(MAX_FOLDERS):
            if not waiting:
                return
            listing = self._listing(waiting.pop(), is_hidden)
            waiting += listing.subfolders
            yield listing
        raise ToolError(f"The workspace has over {MAX_FOLDERS:,} folders. Give a smaller one with --root.")

    def _listing(self, name: str, is_hidden: bool) -> _Listing:
        try:
            changed_ns = os.lstat(self._prefix + name).st_ctime_ns
        except OSError:
            return _Listing(name)
        listing = self._listings.get((name, is_hidden))
        if listing and listing.changed_ns == changed_ns:
            return listing
        is_settled = changed_ns < time.time_ns() - SETTLED_NS
        listing = _Listing(name, changed_ns)
        self._read_entries(listing, is_hidden)
        if name.endswith(PACKAGE_FOLDERS) and (is_hidden or not self._access.reading):
            self._merge_packages(listing, is_hidden)
        if is_settled:
            self._listings[name, is_hidden] = listing
        return listing

    def _merge_packages(self, listing: _Listing, is_hidden: bool) -> None:
        """Merge all listings below a folder of packages into its own.

        Installed packages are most of a workspace. This way they are read again only when one is added or
        removed.
        """
        for subfolder in listing.subfolders:
            listing.packages += self._walk(subfolder, is_hidden)
        listing.subfolders = []
        for package in listing.packages:
            listing.candidates += package.candidates
            listing.git_stores += package.git_stores
            listing.inodes |= package.inodes

    def _read_entries(self, listing: _Listing, is_hidden: bool) -> None:
        try:
            entries = list(os.scandir(self._prefix + listing.name))
        except OSError:
            # The folder's contents are unknown, and a command could make it readable again.
            listing.candidates.append(listing.name)
            return
        is_git_folder = {"HEAD", "objects"} <= {entry.name for entry in entries}
        for entry in entries:
            name = self._name(entry)
            is_folder = entry.is_dir(follow_symlinks=False)
            if not is_hidden and self._is_candidate(name, entry):
                listing.candidates.append(name)
                if not is_folder or self._access.hides(name):
                    continue
            if not is_folder:
                listing.inodes.add(entry.inode())
                continue
            if is_git_folder and entry.name == "objects":
                listing.git_stores.append(name)
            if not (is_git_folder and _GIT_INTERNALS.search(name)):
                listing.subfolders.append(name)

    def _is_candidate(self, name: str, entry: os.DirEntry[str]) -> bool:
        is_special_file = not (entry.is_symlink() or entry.is_dir() or entry.is_file())
        is_denied = bool(self._access.reading) and self._access.hides(name)
        is_state = self._access.is_state(name)
        return is_special_file or is_denied or is_state or looks_secret(name) or self._is_protected(name)

    def _is_protected(self, name: str) -> bool:
        """Return whether a path is the outermost of those that only an approved write_file may change."""
        access = self._access
        if access.writing and access.by_rule(access.writing, name).effect != "allow":
            parent = os.path.dirname(name)
            return not parent or access.by_rule(access.writing, parent).effect == "allow"
        if not set(PACKAGE_FOLDERS).isdisjoint(name.split("/")):
            return False
        if os.path.basename(name) == ".git":  # A file or link with this name says where git's config is.
            return os.path.islink(self._prefix + name) or os.path.isfile(self._prefix + name)
        match = protected(name)
        return match is not None and not match[0].endswith("/")


def scan(access: Access) -> Scan:
    """Scan the root folder of an `Access`. Raises `ToolError` if it is too large."""
    return _scanner(access).scan()


@lru_cache(maxsize=16)
def _scanner(access: Access) -> Scanner:
    return Scanner(access)


class HardLinks:
    """HardLinks finds out, during one call, whether files are hard links to hidden files."""

    def __init__(self, access: Access) -> None:
        self._access = access

    def hidden_name(self, name: str) -> str | None:
        """Return a file's other, hidden name. The workspace is scanned only if the file has other names."""
        try:
            status = os.lstat(f"{self._access.root}/{name}")
        except OSError:
            return None
        return self._links.get(name) if _has_other_names(status) else None

    @cached_property
    def _links(self) -> dict[str, str]:
        return scan(self._access).hard_links


def _has_other_names(status: os.stat_result) -> bool:
    # An empty file has nothing to hide, and pnpm links all empty files together.
    return status.st_nlink > 1 and status.st_size > 0 and stat.S_ISREG(status.st_mode)
