"""This module reads skill folders from a git repository.

Nothing is checked out, so no hook or filter can run.
"""

import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from msgspec import Struct

from ferrule.core.errors import SetupError
from ferrule.core.masking import mask
from ferrule.sources.skills.folder import MAIN, UNSERVED

MAX_FILES = 5000
MAX_BYTES = 100 << 20
GIT_SECONDS = 300
_LINK, _SUBMODULE, _EXECUTABLE = "120000", "160000", "100755"
# On some file systems these names would lead out of the folder, or make it a repository with hooks.
_UNSAFE_SEGMENT = re.compile(r"\.{1,2}[. ]*|(?:\.git|git~1)[. ]*|.*[\\:].*", re.IGNORECASE)
# Git sets these for its hooks, and they would point the commands here at the user's own repository.
_OTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR")


class File(Struct, frozen=True):
    data: bytes
    is_executable: bool = False


class _TreeEntry(Struct, frozen=True):
    mode: str
    id: str
    size: int


class Repository:
    """A Repository gives access to the files of one fetched commit."""

    def __init__(self, folder: str, url: str, ref: str) -> None:
        self._folder = folder
        self._url = url
        self._git("init", "--bare", "--quiet", "--template=")
        self._git("fetch", "--quiet", "--depth=1", "--no-tags", "--no-recurse-submodules", "--", url, ref)
        self.commit = self._git("rev-parse", "FETCH_HEAD^{commit}").decode().strip()
        self.left_out: list[str] = []
        """The paths that `files` could not copy."""
        self._tree: dict[PurePosixPath, _TreeEntry] = {}
        for line in self._git("ls-tree", "-r", "-l", "-z", self.commit).split(b"\0")[:-1]:
            details, _, path = os.fsdecode(line).partition("\t")
            mode, _, object_id, size = details.split()
            self._tree[PurePosixPath(path)] = _TreeEntry(mode, object_id, 0 if size == "-" else int(size))

    @cached_property
    def skills(self) -> dict[PurePosixPath, list[PurePosixPath]]:
        """The paths in each skill's folder, with visible and shallow folders first.

        A skill that is nested in another counts as part of the outer one.
        """
        paths = [path for path in self._tree if not is_generated(str(path))]
        folders = {path.parent for path in paths if path.name.lower() == MAIN.lower()}
        skills: dict[PurePosixPath, list[PurePosixPath]] = {}
        for path in paths:
            for folder in reversed(path.parents):
                if folder in folders:
                    skills.setdefault(folder, []).append(path)
                    break
        order = sorted(skills, key=lambda folder: (str(folder).startswith("."), len(folder.parts), folder))
        return {folder: skills[folder] for folder in order}

    def files(self, folder: PurePosixPath, only_main: bool = False) -> dict[str, File]:
        """Return a folder's files by relative path. A symlink becomes a copy of its target."""
        entries = {}
        for path in self.skills[folder]:
            inner = path.relative_to(folder)
            if only_main and str(inner).lower() != MAIN.lower():
                continue
            entry = self._regular_file(path)
            if entry and str(inner).isprintable() and not any(map(_UNSAFE_SEGMENT.fullmatch, inner.parts)):
                entries[str(inner)] = entry
            elif not only_main:
                self.left_out.append(str(path))
            if len(entries) > MAX_FILES:
                raise SetupError(f"The skill in {folder}/ has more than {MAX_FILES:,} files.")
        if sum(entry.size for entry in entries.values()) > MAX_BYTES:
            raise SetupError(f"The skill in {folder}/ is larger than {MAX_BYTES >> 20} MB.")
        contents = zip(entries.items(), self._contents(list(entries.values())), strict=True)
        return {name: File(data, entry.mode == _EXECUTABLE) for (name, entry), data in contents}

    def _regular_file(self, path: PurePosixPath) -> _TreeEntry | None:
        entry = self._tree.get(path)
        if entry and entry.mode == _LINK and entry.size < 4096:
            target = os.fsdecode(next(self._contents([entry])))
            entry = self._tree.get(PurePosixPath(Path(os.path.normpath(path.parent / target)).as_posix()))
        return None if entry is None or entry.mode in (_LINK, _SUBMODULE) else entry

    def _contents(self, entries: list[_TreeEntry]) -> Iterator[bytes]:
        output = self._git("cat-file", "--batch", stdin="".join(f"{entry.id}\n" for entry in entries))
        end = -1
        for entry in entries:  # For each object, git prints a header line, the bytes and a newline.
            start = output.index(b"\n", end + 1) + 1
            end = start + entry.size
            yield output[start:end]

    def _git(self, *words: str, stdin: str = "") -> bytes:
        # The `ext::` protocol is disabled, because such a URL runs a command.
        command = ["git", "--git-dir", self._folder, "-c", "protocol.ext.allow=never", *words]
        env = {name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY}
        try:
            done = subprocess.run(
                command, input=stdin.encode(), capture_output=True, env=env, timeout=GIT_SECONDS
            )
        except FileNotFoundError:
            raise SetupError("This needs git, which is not installed.") from None
        except subprocess.TimeoutExpired:
            raise SetupError(f"{mask(self._url)} was not read within {GIT_SECONDS} s.") from None
        if done.returncode:
            cause = " ".join(done.stderr.decode(errors="replace").split())
            raise SetupError(mask(f"{self._url} cannot be read: {''.join(filter(str.isprintable, cause))}"))
        return done.stdout


def is_generated(path: str) -> bool:
    """Return whether a path is a by-product of using a skill, which is not installed and is not an edit."""
    return not {*UNSERVED, ".DS_Store"}.isdisjoint(path.split("/"))


@contextmanager
def fetched(url: str, ref: str) -> Iterator[Repository]:
    with TemporaryDirectory(prefix="ferrule-skills-") as folder:
        yield Repository(folder, url, ref)
