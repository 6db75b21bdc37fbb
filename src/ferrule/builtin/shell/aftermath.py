"""What mounts cannot do: dealing with the files that a command made, and with the text that it showed."""

import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from ferrule.workspace import provenance
from ferrule.workspace.sensitive import protected
from ferrule.workspace.survey import PACKAGE_FOLDERS, Findings, Survey

MAX_COMPARED = 4000
_CLOCK_TICK = 0.011  # File times come from a clock that lags by up to this many seconds.
_GENERATED = {".git", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", *PACKAGE_FOLDERS}
_ENDING = 20
# All that `git init` and `git clone` write, and an identity.
_PLAIN_GIT_SETTING = re.compile(
    r"""\[(core|user|extensions|(remote|branch)\ "[^"\\]*")\]
      | (repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|objectformat
         |name|email|url|fetch|remote|merge|tagopt)\ =\ (?!ext::)[^\\]*
      |""",
    re.VERBOSE | re.IGNORECASE,
)


def set_aside(survey: Survey, before: Findings) -> Iterator[str]:
    """Rename the protected files that a command created: only what exists can be mounted read-only."""
    access = survey.access
    for name, target in survey.take().protected.items():
        path, match = Path(access.root, name), protected(name)
        if before.protected.get(name) == target or name.endswith(".unapproved"):
            continue
        if access.by_rule(access.writing, name).effect == "allow":
            if match and match["git"] and _is_plain_git(path):
                continue
            # Hosts and editors read the top of the workspace, not the projects that are cloned into it.
            if "/" in name and not (match and (match["git"] or match.start() == 0)):
                continue
        aside = f"{name}.{os.urandom(2).hex()}.unapproved"
        with suppress(FileNotFoundError):
            path.rename(Path(access.root, aside))
            yield f"{name} is protected, so it was renamed {aside}. To create it, use write_file."


def _is_plain_git(path: Path) -> bool:
    if path.is_symlink() or path.name not in ("hooks", "config"):
        return False
    if path.is_dir():
        return all(each.suffix == ".sample" for each in path.iterdir())
    lines = path.read_text(errors="replace").splitlines()
    return all(_PLAIN_GIT_SETTING.fullmatch(line.strip()) for line in lines)


class Provenance:
    """Keeps the marks on files true across one command that can write."""

    def __init__(self, root: Path, command: str, is_untrusted: bool) -> None:
        self._root, self._is_untrusted = root, is_untrusted
        self._marked = {path: each for path in provenance.marked(str(root)) if (each := _identity(path))}
        named = _words(command)
        # A command that names an untrusted file may copy from it.
        self._sources = {
            path for path in self._marked if os.path.basename(path) in named and provenance.is_untrusted(path)
        }
        self._since = time.time_ns() if is_untrusted or self._sources else None
        if self._since:
            time.sleep(_CLOCK_TICK)

    def update(self) -> None:
        """Mark what an untrusted command changed, and follow the marked files that any command moved."""
        moved = {identity for path, identity in self._marked.items() if _identity(path) != identity}
        if not (moved or self._since):
            return
        found = set()
        for path, status in _files(self._root):
            is_changed = self._since and status.st_ctime_ns >= self._since
            if is_changed or (status.st_ino, status.st_mtime_ns) in moved:
                found.add(path)
        # A clean command that rewrites an untrusted file leaves it to its own mark.
        provenance.mark(found if self._is_untrusted else found - self._sources)


def _identity(path: str) -> tuple[int, int] | None:
    """What a file keeps when it is moved."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _files(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    for parent, folders, files in os.walk(root):
        folders[:] = set(folders) - _GENERATED
        for name in files:
            with suppress(OSError):
                status = os.lstat(path := f"{parent}{os.sep}{name}")
                if stat.S_ISREG(status.st_mode):
                    yield path, status


def untrusted_source(root: Path, marked: list[str], command: str, output: str) -> str:
    """A marked file that the command names, or that a line of its output seems to be from."""
    files = [*islice(filter(os.path.isfile, marked), MAX_COMPARED + 1)]
    if len(files) > MAX_COMPARED:
        return f"over {MAX_COMPARED:,} files that `ferrule trust` lists"
    named, shown = _words(command), _endings(output)
    for path in files:
        with suppress(OSError):
            endings = _file_endings(path, os.stat(path).st_ctime_ns)
            is_source = os.path.basename(path) in named or not shown.isdisjoint(endings)
            if is_source and provenance.is_untrusted(path):
                return os.path.relpath(path, root)
    return ""


def _words(command: str) -> set[str]:
    return set(re.split(r"""[\s/'"<>|;&()=]+""", command))


@lru_cache(maxsize=MAX_COMPARED)
def _file_endings(path: str, version: int) -> frozenset[str]:
    with open(path, encoding="utf-8", errors="replace") as file:
        return _endings(file.read(200_000))


def _endings(text: str) -> frozenset[str]:
    """How each line of some length ends, which survives the prefixes that grep, diff and `cat -n` add."""
    lines = (line.strip() for line in text.splitlines())
    return frozenset(line[-_ENDING:] for line in lines if len(line) >= _ENDING)
