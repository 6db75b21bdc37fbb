"""Finding out whether a repository's history holds a secret or denied file.

Every object is looked at once, whether or not a branch leads to it, since a command could read them all.
What has been found is saved, so a new process searches only what has been added.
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
from msgspec import Struct

from ferrule.system.disk import replace_file
from ferrule.workspace import survey
from ferrule.workspace.access import Access
from ferrule.workspace.git_store import GitError, Store
from ferrule.workspace.ledger import state_folder
from ferrule.workspace.sensitive import MAX_JUDGED_BYTES, may_be_harmless
from ferrule.workspace.survey import Findings

# A line of `git diff-tree` has a colon for each parent, and ends with the new mode, id and path.
_CHANGE = re.compile(r":+(?:\d{6} )+?(\d{6}) (?:\w{40,} )+?(\w{40,}) [A-Z]+\0([^\0]*)\0")


class Searched(Struct):
    """Searched is what is known of a store. It is saved, so its names are bytes, which need not be UTF-8."""

    files: set[str] = set()
    suspects: dict[str, set[bytes]] = {}
    """By blob, the names under which it may be secret or denied, until it has been judged."""
    hidden: dict[str, bytes] = {}
    """By blob, a secret or denied name that it has had."""
    nameless: set[str] = set()
    """The blobs that no tree names."""
    is_too_large: bool = False


class History:
    """A History is one repository's, as the rules of one workspace see it. Any thread may use it."""

    def __init__(self, access: Access, git_folder: str, top: str) -> None:
        self.store = Store(git_folder)
        self.tracked: dict[str, str] = {}
        """By name in the workspace, the staged blob of each secret or denied file."""
        self._access = access
        self._top = top
        self._name = cache(lambda path: os.path.relpath(os.path.join(top, path), access.root))
        self._may_hide = cache(lambda path: access.hides_version(self._name(path), None))
        rules = sorted(f"{rule.kind} {rule.text}" for rule in access.reading)
        key = sha256(os.fsencode(repr((git_folder, top, access.root, rules)))).hexdigest()[:32]
        self._file = Path(state_folder(), "git-histories", key)
        self._lock = threading.Lock()
        self._stamp: object = None
        self._concern = ""

    def concern(self, findings: Findings) -> str:
        """Return why a command may read this history only with permission, or nothing."""
        label = os.path.relpath(self.store.git_folder, self._access.root)
        with self._lock:
            stamp = None
            try:
                stamp = self._stamp_now(findings)
                if stamp != self._stamp:
                    names = sorted(set(self._search(findings).values()))
                    self._concern = f"{label} holds the secret or denied {listed(names)}" if names else ""
            except (GitError, OSError) as error:
                self._concern = f"{label} cannot be checked for secret and denied files ({error})"
            self._stamp = stamp
            return self._concern

    def _stamp_now(self, findings: Findings) -> object:
        """Return a value that changes whenever the answer can."""
        folders = [f"{self.store.path}/{name}" for name in self.store.folders()]
        times = [os.stat(path).st_ctime_ns for path in folders]
        indexes = [(status.st_ino, status.st_ctime_ns) for status in map(os.stat, self.store.indexes())]
        # A change within one tick of the clock leaves no trace, so a folder that has just changed is listed.
        recent = time.time_ns() - survey.SETTLED_NS
        listings = [
            os.listdir(path) for path, changed in zip(folders, times, strict=True) if changed > recent
        ]
        return times, listings, indexes, list(findings.hidden)

    def _search(self, findings: Findings) -> dict[str, str]:
        """Return the blobs that a command must not read, with a name that each has had."""
        searched = self._load()
        before = msgspec.msgpack.encode(searched)
        try:
            if searched.is_too_large:
                raise TimeoutError("it is too large")
            files = self.store.files()
            self._search_objects(searched, self.store.ids_in(files - searched.files))
            searched.files = files
            staged = [entry for index in self.store.indexes() for entry in self.store.staged(index)]
            self._search_work_tree(searched, staged, findings)
            self._judge_suspects(searched)
        except TimeoutError:
            searched.is_too_large = True  # Or else every process would wait as long.
            raise
        finally:
            if (after := msgspec.msgpack.encode(searched)) != before:
                with suppress(OSError):
                    os.makedirs(state_folder(), 0o700, exist_ok=True)
                    replace_file(str(self._file), after, new_mode=0o600)
        present = self.store.describe(searched.hidden)
        hidden = {blob: os.fsdecode(searched.hidden[blob]) for blob, (_, size) in present.items() if size}
        # The same text may be in plain sight, as when .env is a copy of .env.example.
        for _, blob, path in staged:
            if blob in hidden and self._is_in_plain_sight(path, findings):
                del hidden[blob]
        return hidden

    def _is_in_plain_sight(self, path: str, findings: Findings) -> bool:
        if self._may_hide(path) or self._name(path) in findings.links:
            return False
        return os.path.isfile(os.path.join(self._top, path))

    def _load(self) -> Searched:
        try:
            return msgspec.msgpack.decode(self._file.read_bytes(), type=Searched)
        except (OSError, msgspec.DecodeError):
            return Searched()

    def _search_objects(self, searched: Searched, ids: set[str]) -> None:
        objects = self.store.describe(ids)
        commits = [commit for commit, (kind, _) in objects.items() if kind == "commit"]
        # What a commit shares with a parent is found in that parent.
        named = self._compare(searched, commits, "--root", "-c", "--no-commit-id")
        named.update(self.store.describe(f"{commit}^{{tree}}" for commit in commits))
        # Some tools keep trees with no commit. Those of a size are much alike.
        trees = sorted(
            (size, tree) for tree, (kind, size) in objects.items() if kind == "tree" and tree not in named
        )
        pairs = pairwise([self.store.empty_tree, *(tree for _, tree in trees)])
        named |= self._compare(searched, [f"{old} {new}" for old, new in pairs])
        searched.nameless.update(blob for blob, (kind, _) in objects.items() if kind == "blob")
        searched.nameless -= named

    def _compare(self, searched: Searched, lines: list[str], *options: str) -> set[str]:
        """Note the suspects that some commits or pairs of trees add, and return all the objects met."""
        changes = _CHANGE.findall(
            self.store.ask(lines, "diff-tree", "--stdin", "--raw", "-r", "-t", "-z", *options)
        )
        for mode, blob, path in changes:
            self._note(searched, mode, blob, path)
        return {object_id for _, object_id, _ in changes}

    def _note(self, searched: Searched, mode: str, blob: str, path: str) -> None:
        if mode.startswith("100") and blob not in searched.hidden and self._may_hide(path):
            searched.suspects.setdefault(blob, set()).add(os.fsencode(self._name(path)))

    def _search_work_tree(
        self, searched: Searched, staged: list[tuple[str, str, str]], findings: Findings
    ) -> None:
        self.tracked = {}
        for mode, blob, path in staged:
            if self._may_hide(path):
                self._note(searched, mode, blob, path)
                self.tracked[self._name(path)] = blob
            elif findings.links and (original := findings.links.get(self._name(path))):
                searched.hidden[blob] = os.fsencode(original)
        # A file that was staged and then unstaged leaves a blob that only its content gives away.
        nameless = self.store.describe(searched.nameless.difference(blob for _, blob, _ in staged))
        sizes = {size for _, size in nameless.values()}
        if sizes:
            for file in _files(self._access.root, findings.hidden):
                with suppress(OSError):
                    if file.lstat().st_size in sizes and (blob := self.store.id_of(str(file))) in nameless:
                        searched.hidden[blob] = os.fsencode(os.path.relpath(file, self._access.root))

    def _judge_suspects(self, searched: Searched) -> None:
        """A partial clone lacks some blobs, and those wait until they come."""
        for blob, (_, size) in self.store.describe(searched.suspects).items():
            for name in map(os.fsdecode, searched.suspects[blob]):
                text = None
                if may_be_harmless(name) and size <= MAX_JUDGED_BYTES:
                    text = os.fsencode(self.store.run("cat-file", "blob", blob))
                if self._access.hides_version(name, text):
                    searched.hidden[blob] = os.fsencode(name)
            del searched.suspects[blob]


@lru_cache(maxsize=4096)
def history_of(access: Access, git_folder: str, top: str = "") -> History:
    """Return a repository's history. `top` is its work tree, if that does not follow from where it lies."""
    return History(access, git_folder, top or _work_tree(git_folder, access.root))


def _work_tree(git_folder: str, root: str) -> str:
    """The paths of a bare repository are taken as the workspace's."""
    if setting := Store(git_folder).setting("worktree"):
        return os.path.normpath(os.path.join(git_folder, setting))
    folder = os.path.relpath(git_folder, root)
    if ".git" in folder.split("/"):
        return os.path.join(root, re.sub(r"(?<![^/])\.git(/modules/|$)", "", folder))
    return root


def listed(names: list[str]) -> str:
    """Return the first few of some names, for a person to read."""
    text = ", ".join(name.encode(errors="replace").decode() for name in names[:3])
    return f"{text} and {len(names) - 3:,} more" if len(names) > 3 else text


def _files(root: str, names: list[str]) -> Iterator[Path]:
    for name in names:
        path = Path(root, name)
        if not path.is_symlink():
            yield from (file for file in [path, *path.rglob("*")] if file.is_file())
