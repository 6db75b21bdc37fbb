"""Asking git what a repository's object store holds, while running nothing that the repository names."""

import os
import re
import subprocess
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from ferrule.builtin.shell.sandbox import Sandbox
from ferrule.builtin.shell.toolchains import trusted_program
from ferrule.workspace import survey

TIMEOUT = 60
# An empty repository borrows the objects, so there is no config, hook or remote to act on.
_START = '"$0" init -q --template= . && GIT_ALTERNATE_OBJECT_DIRECTORIES=/tmp/objects exec "$0" "$@"'
_LISTING = "--batch-check=%(objectname) %(objecttype) %(objectsize) %(objectsize:disk)"
_LOOSE = re.compile(r"[0-9a-f]{2}/[0-9a-f]+")


class GitError(Exception):
    pass


class Object(Struct, gc=False):
    kind: bytes
    size: int
    disk_size: int


class Store:
    """Objects go by their ids, in hexadecimal bytes."""

    def __init__(self, sandbox: Sandbox, root: Path, name: str) -> None:
        self._sandbox, self._root = sandbox, root
        self.path = root / name
        self.git_folder = self.path.parent
        self.objects: dict[bytes, Object] = {}
        self._files = self._listed = frozenset[str]()
        self._folders, self._times = ["."], list[int]()
        self._is_too_large = False

    def setting(self, key: str) -> str:
        config = self.git_folder / "config"
        text = config.read_text(errors="replace") if config.is_file() else ""
        match = re.search(rf'(?im)^\s*{key}\s*=\s*"?(.*?)"?\s*$', text)
        return match[1] if match else ""

    def hash(self, kind: bytes, data: bytes) -> bytes:
        import hashlib

        content = b"%s %d\0%s" % (kind, len(data), data)
        return hashlib.new(self._format(), content, usedforsecurity=False).hexdigest().encode()

    def _format(self) -> str:
        return "sha256" if self.setting("objectformat") == "sha256" else "sha1"

    def indexes(self) -> list[str]:
        """The index of each work tree. A link could lead anywhere, and is left out."""
        linked = f"{self.git_folder}/worktrees"
        folders = [f"{linked}/{name}" for name in _names(linked)]
        return [index for each in (self.git_folder, *folders) if _is_plain(index := f"{each}/index")]

    def files(self) -> frozenset[str]:
        """The names of the store's files, which follow from their content."""
        now, top = time.time_ns(), os.open(self.path, os.O_RDONLY)
        try:
            times = [os.stat(name, dir_fd=top).st_ctime_ns for name in self._folders]
        except FileNotFoundError:
            times = []
        finally:
            os.close(top)
        if not times or times != self._times:
            folders = [name for name in os.listdir(self.path) if len(name) == 2 or name == "pack"]
            files = frozenset(f"{name}/{each}" for name in folders for each in _names(self.path / name))
            self._listed = self._listed if files == self._listed else files  # Quick to compare again.
            self._folders = [".", *folders]
            self._times = times if max(times, default=now) < now - survey.SETTLED_NS else []
        return self._listed

    def update(self, files: frozenset[str]) -> None:
        """Bring `objects` up to date. Most changes only add loose ones, and then only those are read."""
        added = files - self._files
        if self._files <= files and all(map(_LOOSE.fullmatch, added)):
            ids = [name.replace("/", "").encode() for name in added]
            self.objects |= _objects(
                self.run("cat-file", "--buffer", _LISTING, data=lines(ids)) if ids else b""
            )
        else:
            everything = ("--batch-all-objects", "--unordered")
            self.objects = _objects(self.run("cat-file", "--buffer", _LISTING, *everything))
        self._files = files

    def read(self, ids: list[bytes]) -> Iterator[tuple[bytes, bytes]]:
        output, position = self.run("cat-file", "--buffer", "--batch=", data=lines(ids)) if ids else b"", 0
        for each in ids:
            size = self.objects[each].size
            yield each, output[position + 1 : position + 1 + size]
            position += size + 2
        if position != len(output):
            raise GitError("it changed while it was read")

    def run(self, *arguments: str, data: bytes = b"", index: str = "", out: str = "") -> bytes:
        """Run git where it sees only the objects, an index, and a folder to write in as /tmp/out."""
        git = trusted_program("git")
        if self._is_too_large or not git:
            raise GitError("it is too large" if git else "git is not installed")
        words = [*self._sandbox.without_workspace(self._root), "--ro-bind", str(self.path), "/tmp/objects"]
        env = {"GIT_DEFAULT_HASH": self._format(), "GIT_CONFIG_NOSYSTEM": "1"}
        if out:
            words += ["--bind", out, "/tmp/out"]
            env |= {"GIT_OBJECT_DIRECTORY": "/tmp/out", "GIT_INDEX_FILE": "/tmp/out/index"}
        if index:
            for part in filter(_is_plain, [index, *map(str, Path(index).parent.glob("sharedindex.*"))]):
                words += ["--ro-bind", part, f"/tmp/work/.git/{os.path.basename(part)}"]
        words += ["--dir", "/tmp/work", "--chdir", "/tmp/work", "/bin/sh", "-c", _START, git, *arguments]
        try:
            done = subprocess.run(words, input=data, env=env, capture_output=True, timeout=TIMEOUT)
        except subprocess.TimeoutExpired:
            self._is_too_large = True  # Or else every command would wait as long.
            raise GitError("it is too large") from None
        if done.returncode:
            # What git says may quote the repository.
            raise GitError(f"git could not read it, with status {done.returncode}")
        return done.stdout


def lines(items: Iterable[bytes]) -> bytes:
    return b"".join(item + b"\n" for item in items)


def _objects(listing: bytes) -> dict[bytes, Object]:
    rows = re.findall(rb"(\w+) (\w+) (\d+) (\d+)\n", listing)
    return {each: Object(kind, int(size), int(disk_size)) for each, kind, size, disk_size in rows}


def _names(folder: str | Path) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []


def _is_plain(path: str) -> bool:
    return os.path.isfile(path) and os.path.realpath(path) == path
