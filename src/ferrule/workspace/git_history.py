"""This module finds out whether a repository's history holds a secret or denied file.

Every object is examined once, whether or not a branch leads to it, since a command could read them all.
The results are saved, so a new process searches only the objects that have been added.
"""

import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from hashlib import sha256
from itertools import pairwise
from pathlib import Path

import msgspec
from msgspec import Struct, field

from ferrule.system.disk import replace_file
from ferrule.system.sandbox.layout import Layout
from ferrule.workspace.access import Access
from ferrule.workspace.git_store import GitError, GitStore, StagedFile
from ferrule.workspace.layouts import FolderAccess
from ferrule.workspace.ledger import state_folder
from ferrule.workspace.scan import SETTLED_NS, Scan
from ferrule.workspace.sensitive import GIT_COPIES, MAX_JUDGED_BYTES, may_be_harmless

# A line of `git diff-tree` has a colon for each parent, and ends with the new mode, id and path.
_CHANGE = re.compile(r":+(?:\d{6} )+?(\d{6}) (?:\w{40,} )+?(\w{40,}) [A-Z]+\0([^\0]*)\0")


class _SearchState(Struct):
    """A _SearchState is the saved result of a search. File names are bytes, since they need not be UTF-8."""

    files: set[str] = set()
    """These loose objects and packs have been searched."""
    candidates: dict[str, set[bytes]] = field(default_factory=dict, name="suspects")
    """This maps each blob that is yet to be checked to the names under which it may be secret or denied."""
    hidden: dict[str, bytes] = {}
    """This maps each secret or denied blob to a name that it has had."""
    nameless: set[str] = set()
    """No tree names these blobs."""
    is_too_large: bool = False


class History:
    """A History searches one repository under the rules of one workspace. Any thread may use it."""

    def __init__(self, access: Access, git_folder: str, work_tree: str) -> None:
        self.store = GitStore(git_folder)
        self.tracked_secrets: dict[str, str] = {}
        """This maps the workspace path of each secret or denied file to its staged blob."""
        self._access = access
        self._work_tree = work_tree
        self._workspace_path = cache(lambda path: os.path.relpath(os.path.join(work_tree, path), access.root))
        self._may_be_hidden = cache(lambda path: access.hides_version(self._workspace_path(path), None))
        rules = sorted(f"{rule.kind} {rule.text}" for rule in access.reading)
        if isinstance(access, FolderAccess):
            rules.append(f"from {access.workspace}")
        key = sha256(os.fsencode(repr((git_folder, work_tree, access.root, rules)))).hexdigest()[:32]
        self._file = Path(state_folder(), "git-histories", key)
        self._lock = threading.Lock()
        self._version: object = None
        self._reason = ""

    def why_restricted(self, scan: Scan) -> str:
        """Return why a command may read this history only with approval, or an empty string."""
        label = os.path.relpath(self.store.git_folder, self._access.root)
        with self._lock:
            version = None
            try:
                version = self._current_version(scan)
                if version != self._version:
                    names = sorted(set(self._search(scan).values()))
                    self._reason = ""
                    if names:
                        self._reason = f"{label} holds the secret or denied {summarize_names(names)}"
            except (GitError, OSError) as error:
                self._reason = f"{label} cannot be checked for secret and denied files ({error})"
            self._version = version
            return self._reason

    def _current_version(self, scan: Scan) -> object:
        """Return a value that changes whenever the result of the search can."""
        folders = [f"{self.store.path}/{name}" for name in self.store.folders()]
        times = [os.stat(path).st_ctime_ns for path in folders]
        indexes = [(status.st_ino, status.st_ctime_ns) for status in map(os.stat, self.store.indexes())]
        # Two changes within one clock tick look like one, so a recently changed folder is also listed.
        recent = time.time_ns() - SETTLED_NS
        listings = [
            os.listdir(path) for path, changed in zip(folders, times, strict=True) if changed > recent
        ]
        return times, listings, indexes, list(scan.hidden)

    def _search(self, scan: Scan) -> dict[str, str]:
        """Return the blobs that a command must not read, with a name that each has had."""
        state = self._load()
        before = msgspec.msgpack.encode(state)
        try:
            if state.is_too_large:
                raise TimeoutError("it is too large")
            files = self.store.files()
            self._search_objects(state, self.store.ids_in(files - state.files))
            state.files = files
            staged = [entry for index in self.store.indexes() for entry in self.store.staged(index)]
            self._search_work_tree(state, staged, scan)
            self._check_candidates(state)
        except TimeoutError:
            state.is_too_large = True  # Otherwise every new process would wait as long again.
            raise
        finally:
            after = msgspec.msgpack.encode(state)
            if after != before:
                with suppress(OSError):
                    os.makedirs(state_folder(), 0o700, exist_ok=True)
                    replace_file(str(self._file), after, new_mode=0o600)
        present = self.store.describe(state.hidden)
        hidden = {blob: os.fsdecode(state.hidden[blob]) for blob, (_, size) in present.items() if size}
        # The same content may be readable anyway, as when .env is a copy of .env.example.
        for _, blob, path in staged:
            if blob in hidden and self._is_readable(path, scan):
                del hidden[blob]
        return hidden

    def _is_readable(self, path: str, scan: Scan) -> bool:
        if self._may_be_hidden(path) or self._workspace_path(path) in scan.hard_links:
            return False
        return os.path.isfile(os.path.join(self._work_tree, path))

    def _load(self) -> _SearchState:
        try:
            return msgspec.msgpack.decode(self._file.read_bytes(), type=_SearchState)
        except (OSError, msgspec.DecodeError):
            return _SearchState()

    def _search_objects(self, state: _SearchState, ids: set[str]) -> None:
        objects = self.store.describe(ids)
        commits = [commit for commit, (kind, _) in objects.items() if kind == "commit"]
        # What a commit shares with a parent is found in that parent.
        named = self._compare(state, commits, "--root", "-c", "--no-commit-id")
        named.update(self.store.describe(f"{commit}^{{tree}}" for commit in commits))
        # Some tools keep trees without a commit. Trees of similar size differ little, so they are paired.
        trees = sorted(
            (size, tree) for tree, (kind, size) in objects.items() if kind == "tree" and tree not in named
        )
        pairs = pairwise([self.store.empty_tree, *(tree for _, tree in trees)])
        named |= self._compare(state, [f"{old} {new}" for old, new in pairs])
        state.nameless.update(blob for blob, (kind, _) in objects.items() if kind == "blob")
        state.nameless -= named

    def _compare(self, state: _SearchState, lines: list[str], *options: str) -> set[str]:
        """Record the candidates that some commits or pairs of trees add, and return all the ids seen."""
        output = self.store.run_on_lines(lines, "diff-tree", "--stdin", "--raw", "-r", "-t", "-z", *options)
        changes = _CHANGE.findall(output)
        for mode, blob, path in changes:
            self._add_candidate(state, mode, blob, path)
        return {object_id for _, object_id, _ in changes}

    def _add_candidate(self, state: _SearchState, mode: str, blob: str, path: str) -> None:
        if mode.startswith("100") and blob not in state.hidden and self._may_be_hidden(path):
            state.candidates.setdefault(blob, set()).add(os.fsencode(self._workspace_path(path)))

    def _search_work_tree(self, state: _SearchState, staged: list[StagedFile], scan: Scan) -> None:
        self.tracked_secrets = {}
        for mode, blob, path in staged:
            if self._may_be_hidden(path):
                self._add_candidate(state, mode, blob, path)
                self.tracked_secrets[self._workspace_path(path)] = blob
            elif self._workspace_path(path) in scan.hard_links:
                state.hidden[blob] = os.fsencode(scan.hard_links[self._workspace_path(path)])
        # A file that was staged and then unstaged leaves a blob that only its content gives away.
        nameless = self.store.describe(state.nameless.difference(blob for _, blob, _ in staged))
        sizes = {size for _, size in nameless.values()}
        if not sizes:
            return
        for file in _files_in(self._access.root, scan.hidden):
            with suppress(OSError):
                if file.lstat().st_size in sizes:
                    blob = self.store.blob_id(str(file))
                    if blob in nameless:
                        state.hidden[blob] = os.fsencode(os.path.relpath(file, self._access.root))

    def _check_candidates(self, state: _SearchState) -> None:
        """Decide which candidates are hidden. A blob that a partial clone lacks stays a candidate."""
        for blob, (_, size) in self.store.describe(state.candidates).items():
            for name in map(os.fsdecode, state.candidates[blob]):
                text = None
                if may_be_harmless(name) and size <= MAX_JUDGED_BYTES:
                    text = os.fsencode(self.store.run("cat-file", "blob", blob))
                if self._access.hides_version(name, text):
                    state.hidden[blob] = os.fsencode(name)
            del state.candidates[blob]


def hide_history(layout: Layout, git_folder: str) -> None:
    """Keep a process from reading a repository's objects, and from changing its git folder."""
    layout.hidden += [os.path.join(git_folder, name) for name in ("objects", *GIT_COPIES)]
    # If a process could delete the index or HEAD, the next search would miss something.
    layout.protected.append(git_folder)


@lru_cache(maxsize=4096)
def history_of(access: Access, git_folder: str, work_tree: str = "") -> History:
    """Return a repository's history. Give `work_tree` if it does not follow from the git folder's path."""
    return History(access, git_folder, work_tree or _work_tree_of(git_folder, access.root))


def _work_tree_of(git_folder: str, root: str) -> str:
    """Return a repository's work tree. For a bare repository, that is taken to be the workspace."""
    if setting := GitStore(git_folder).setting("worktree"):
        return os.path.normpath(os.path.join(git_folder, setting))
    folder = os.path.relpath(git_folder, root)
    if ".git" in folder.split("/"):
        return os.path.join(root, re.sub(r"(?<![^/])\.git(/modules/|$)", "", folder))
    return root


def summarize_names(names: list[str]) -> str:
    """Return the first few of some names, for a person to read."""
    text = ", ".join(name.encode(errors="replace").decode() for name in names[:3])
    return f"{text} and {len(names) - 3:,} more" if len(names) > 3 else text


def _files_in(root: str, names: list[str]) -> Iterator[Path]:
    for name in names:
        path = Path(root, name)
        if not path.is_symlink():
            yield from (file for file in [path, *path.rglob("*")] if file.is_file())
