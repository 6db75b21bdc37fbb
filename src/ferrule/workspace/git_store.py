"""This module asks git what a repository contains, without running anything that its config names."""

import hashlib
import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ferrule.system.disk import replace_file
from ferrule.system.sandbox.programs import trusted_program
from ferrule.system.sandbox.scratch import scratch_folder

TIMEOUT = 60
_STAGED = re.compile(r"(\d+) (\w+) \d\t([^\0]*)\0")


class GitError(Exception):
    """A GitError means that git could not read a repository."""


class StagedFile(NamedTuple):
    mode: str
    blob: str
    path: str

    @property
    def is_regular(self) -> bool:
        """Return whether this is a file, and not a link or a submodule."""
        return self.mode.startswith("100")


class GitStore:
    """A GitStore reads a repository's objects and indexes. Objects are named by their hexadecimal ids."""

    def __init__(self, git_folder: str) -> None:
        self.git_folder = Path(git_folder)
        self.path = self.git_folder / "objects"

    @property
    def _format(self) -> str:
        return "sha256" if self.setting("objectformat") == "sha256" else "sha1"

    def setting(self, key: str) -> str:
        """Return a key's value in the repository's config, in any section, or an empty string."""
        config = self.git_folder / "config"
        text = config.read_text(errors="replace") if config.is_file() else ""
        match = re.search(rf'(?im)^\s*{key}\s*=\s*"?(.*?)"?\s*$', text)
        return match[1] if match else ""

    def blob_id(self, file: str) -> str:
        """Return the id that a file would have as a blob."""
        with open(file, "rb") as stream:
            digest = hashlib.new(self._format, b"blob %d\0" % os.fstat(stream.fileno()).st_size)
            return hashlib.file_digest(stream, lambda: digest).hexdigest()

    @property
    def empty_tree(self) -> str:
        return hashlib.new(self._format, b"tree 0\0").hexdigest()

    def indexes(self) -> list[str]:
        """Return the index of each work tree. Links are skipped, since they could lead anywhere."""
        paths = [self.git_folder / "index", *self.git_folder.glob("worktrees/*/index")]
        return [str(path) for path in paths if path.is_file() and path.resolve() == path]

    def folders(self) -> list[str]:
        """Return the names of the folders that hold objects."""
        return [name for name in os.listdir(self.path) if len(name) == 2 or name == "pack"]

    def files(self) -> set[str]:
        """Return the names of the loose objects and pack indexes. A name always means the same content."""
        names = (f"{folder}/{name}" for folder in self.folders() for name in os.listdir(self.path / folder))
        return {name for name in names if re.fullmatch(r"\w\w/[0-9a-f]+|pack/.*\.idx", name)}

    def ids_in(self, files: Iterable[str]) -> set[str]:
        """Return the ids of the objects in some of the `files`."""
        ids = set()
        for name in files:
            if not name.startswith("pack/"):
                ids.add(name.replace("/", ""))
            elif (self.path / name).is_file():
                listing = self.run("show-index", data=(self.path / name).read_bytes())
                ids.update(line.split()[1] for line in listing.splitlines())
        return ids

    def describe(self, names: Iterable[str]) -> dict[str, tuple[str, int]]:
        """Return the kind and size of each named object that exists, keyed by its id."""
        output = self.run_on_lines(names, "cat-file", "--buffer", "--batch-check")
        rows = re.findall(r"(?m)^(\w+) (\w+) (\d+)$", output)
        return {object_id: (kind, int(size)) for object_id, kind, size in rows}

    def staged(self, index: str) -> list[StagedFile]:
        """Return the files in an index."""
        output = self.run("ls-files", "-sz", GIT_INDEX_FILE=index)
        return [StagedFile(*fields) for fields in _STAGED.findall(output)]

    def untracked(self, index: str, work_tree: str) -> list[str]:
        """Return the absolute paths of a work tree's untracked and ignored files and folders."""
        variables = {"GIT_INDEX_FILE": index, "GIT_WORK_TREE": work_tree}
        output = self.run("ls-files", "--others", "--directory", "-z", data=b"", **variables)
        return [str(Path(work_tree, name)) for name in output.split("\0") if name]

    def run_on_lines(self, lines: Iterable[str], *arguments: str) -> str:
        """Run git with the lines as its input. If there are none, return an empty string at once."""
        data = "".join(f"{line}\n" for line in lines).encode()
        return self.run(*arguments, data=data) if data else ""

    def run(self, *arguments: str, data: bytes = b"", **variables: str) -> str:
        """Run git in an empty repository that borrows the objects, so that no config or hook takes effect."""
        git = trusted_program("git")
        if not git:
            raise GitError("git is not installed")
        empty = self._empty_repository()
        env = {"GIT_DIR": empty, "GIT_OBJECT_DIRECTORY": str(self.path), "GIT_CONFIG_NOSYSTEM": "1"}
        env |= {"GIT_SHALLOW_FILE": str(self.git_folder / "shallow"), **variables}
        try:
            done = subprocess.run(
                [git, *arguments],
                input=data,
                cwd=variables.get("GIT_WORK_TREE", empty),
                env=env,
                capture_output=True,
                timeout=TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            raise TimeoutError("it is too large") from None
        if done.returncode:
            # git's own message is left out, because it may quote the repository's content.
            raise GitError(f"git could not read it, with status {done.returncode}")
        return os.fsdecode(done.stdout)

    def _empty_repository(self) -> str:
        folder = Path(scratch_folder(), f"git-{self._format}")
        if not (folder / "HEAD").exists():
            (folder / "refs").mkdir(parents=True, exist_ok=True)
            config = f"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = {self._format}\n"
            replace_file(str(folder / "config"), config.encode())
            replace_file(str(folder / "HEAD"), b"ref: refs/heads/main\n")
        return str(folder)


def git_copies_of(path: str) -> Iterator[str]:
    """Yield a file's loose object, and the packs that were written after the file and so may hold it."""
    file = Path(path)
    work_tree = next((folder for folder in file.parents if (folder / ".git/objects").is_dir()), None)
    if work_tree is None:
        return
    store = GitStore(str(work_tree / ".git"))
    with suppress(OSError):
        blob = store.blob_id(path)
        yield str(store.path / blob[:2] / blob[2:])
        written = file.stat().st_mtime_ns
        yield from (str(pack) for pack in store.path.glob("pack/*.pack") if pack.stat().st_ctime_ns > written)
