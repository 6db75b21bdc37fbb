"""Finding the blobs of a repository that are versions of secret or denied files."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path

from ferrule.builtin.shell.git_store import Store, lines
from ferrule.workspace.access import Access
from ferrule.workspace.sensitive import MAX_JUDGED_BYTES, may_be_harmless
from ferrule.workspace.survey import Findings

_COMMIT = re.compile(rb"tree (\w+)\n(?:parent (\w+))?")
_CHANGE = re.compile(rb":\d+ (\d+) \w+ (\w+) \w\0([^\0]*)\0")
_STAGED = re.compile(rb"(\d+) (\w+) (\d)\t([^\0]*)\0")


class Search:
    """Looks at every object once, whether or not a branch leads to it: a command can read them all."""

    def __init__(self, store: Store, access: Access) -> None:
        self._store, self._access = store, access
        self._prefix = _prefix(store, access.root)
        self._may_hide = cache(lambda path: access.hides_version(self._name(path), None))
        self._seen: set[bytes] = set()
        self._trees: dict[bytes, bytes] = {}
        """By commit."""
        self._nameless: set[bytes] = set()
        self._suspects: set[tuple[bytes, str]] = set()
        self._hidden: dict[bytes, str] = {}
        self.masked: dict[str, list[bytes]] = {}
        """By index, the paths in it that a command cannot open in the work tree."""

    def hidden(self, findings: Findings) -> dict[bytes, str]:
        """The blobs that a command must not read, with a name that each has had."""
        objects = self._store.objects
        self._search_trees()
        staged = self._search_indexes(findings)
        self._judge_suspects()
        self._search_nameless(findings, self._nameless.difference(blob for blob, _ in staged))
        hidden = {blob: name for blob, name in self._hidden.items() if blob in objects and objects[blob].size}
        # The same text may be in plain sight, as when .env is a copy of .env.example.
        for blob, path in staged:
            if blob in hidden and not self._may_hide(path) and self._is_shown(self._name(path), findings):
                del hidden[blob]
        return hidden

    def _name(self, path: bytes) -> str:
        return self._prefix + os.fsdecode(path)

    def _is_shown(self, name: str, findings: Findings) -> bool:
        return name not in findings.links and os.path.isfile(f"{self._access.root}/{name}")

    def _search_trees(self) -> None:
        objects, empty = self._store.objects, self._store.hash(b"tree", b"")
        new = objects.keys() - self._seen
        commits = [each for each in objects if each in new and objects[each].kind == b"commit"]
        parents = {}
        for commit, data in self._store.read(commits):
            if (match := _COMMIT.match(data)) and match[1] in objects:
                self._trees[commit], parents[commit] = match.groups()
        # What a commit shares with its parent is found there. A shallow clone lacks some parents.
        bases = {commit: self._trees.get(parent) for commit, parent in parents.items()}
        pairs = [(base if base in objects else empty, self._trees[commit]) for commit, base in bases.items()]
        unnamed = new - self._compare(pairs)
        # Some tools keep trees with no commit. Those of a size are much alike.
        trees = sorted((objects[each].size, each) for each in unnamed if objects[each].kind == b"tree")
        unnamed -= self._compare([*pairwise([empty, *(each for _, each in trees)])])
        self._nameless |= {each for each in unnamed if objects[each].kind == b"blob"}
        self._seen |= new

    def _compare(self, pairs: list[tuple[bytes, bytes]]) -> set[bytes]:
        """Note the suspects that the second tree of each pair adds, and return all the objects met."""
        data, met = lines(map(b" ".join, pairs)), {tree for _, tree in pairs}
        output = self._store.run("diff-tree", "--stdin", "-r", "-t", "-z", data=data) if pairs else b""
        for change in _CHANGE.finditer(output):
            self._note(*change.groups())
            met.add(change[2])
        self._nameless -= met
        return met

    def _note(self, mode: bytes, blob: bytes, path: bytes) -> None:
        if mode.startswith(b"100") and self._may_hide(path):
            self._suspects.add((blob, self._name(path)))

    def _search_indexes(self, findings: Findings) -> list[tuple[bytes, bytes]]:
        staged, self.masked = [], {}
        links = {os.fsencode(name.removeprefix(self._prefix)): name for name in findings.links}
        for index in self._store.indexes():
            self.masked[index] = []
            for mode, blob, stage, path in _STAGED.findall(self._store.run("ls-files", "-sz", index=index)):
                staged.append((blob, path))
                if path in links:
                    self._hidden[blob] = links[path]
                elif not self._may_hide(path):
                    continue
                self._note(mode, blob, path)
                if stage == b"0" and (path in links or self._is_masked(self._name(path))):
                    self.masked[index].append(path)
        return staged

    def _is_masked(self, name: str) -> bool:
        return os.path.lexists(f"{self._access.root}/{name}") and self._access.hides(name)

    def _judge_suspects(self) -> None:
        """A partial clone lacks some blobs, and those wait until they come."""
        objects = self._store.objects
        present = {(blob, name) for blob, name in self._suspects if blob in objects}
        unclear = {blob for blob, name in present if may_be_harmless(name)}
        texts = dict(self._store.read([blob for blob in unclear if objects[blob].size <= MAX_JUDGED_BYTES]))
        for blob, name in present:
            if self._access.hides_version(name, texts.get(blob)):
                self._hidden[blob] = name
        self._suspects -= present

    def _search_nameless(self, findings: Findings, blobs: set[bytes]) -> None:
        """A file that was staged and then unstaged leaves a blob that only its content gives away."""
        objects = self._store.objects
        sizes = {objects[blob].size for blob in blobs.difference(self._hidden) if blob in objects}
        for path in _files(self._access.root, findings.hidden) if sizes else ():
            with suppress(OSError):
                may_match = path.is_file() and path.lstat().st_size in sizes
                if may_match and (blob := self._store.hash(b"blob", path.read_bytes())) in blobs:
                    self._hidden[blob] = os.path.relpath(path, self._access.root)


def _prefix(store: Store, root: str) -> str:
    """What makes the repository's paths the workspace's. Those of a bare one are taken as they are."""
    folder = os.path.relpath(store.git_folder, root)
    if work_tree := store.setting("worktree"):
        top = os.path.relpath(store.git_folder / work_tree, root)
    elif ".git" in folder.split("/"):
        top = re.sub(r"(?<![^/])\.git(/modules/|$)", "", folder)
    else:
        top = ""
    return "" if top in ("", ".") or top.startswith("..") else os.path.join(top, "")


def _files(root: str, names: list[str]) -> Iterator[Path]:
    for name in names:
        yield Path(root, name)
        if not os.path.islink(Path(root, name)):
            yield from Path(root, name).rglob("*")
