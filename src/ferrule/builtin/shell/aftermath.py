"""What mounts cannot do: dealing with the files that a command made, and with the text that it showed."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from ferrule.workspace import paths, provenance
from ferrule.workspace.access import Access
from ferrule.workspace.sensitive import protected
from ferrule.workspace.survey import PACKAGE_FOLDERS, Findings, Survey

MAX_COMPARED = 4000
_CLOCK_TICK = 0.011  # File times come from a clock that lags by up to this many seconds.
_ENDING = 20
# All that `git init` and `git clone` write, and an identity.
_PLAIN_GIT_SETTING = re.compile(
    r"""\[(core|user|extensions|(remote|branch)\ "[^"\\]*")\]
      | (repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|objectformat
         |name|email|url|fetch|remote|merge|tagopt)\ =\ (?!ext::)[^\\]*
      |""",
    re.VERBOSE | re.IGNORECASE,
)


def _set_aside(survey: Survey, before: Findings) -> Iterator[str]:
    """Rename the protected files that a command created: only what exists can be mounted read-only."""
    access = survey.access
    for name, target in survey.take().protected.items():
        if before.protected.get(name) == target or name.endswith(".unapproved"):
            continue
        aside = f"{name}.{os.urandom(2).hex()}.unapproved"
        with suppress(FileNotFoundError):
            if not _may_stay(access, name):
                Path(access.root, name).rename(Path(access.root, aside))
                yield (
                    f"{name} is protected, so it was renamed {aside}. To create it, use write_file. "
                    "If git tracks it, do not commit its absence."
                )


def _may_stay(access: Access, name: str) -> bool:
    path, match = Path(access.root, name), protected(name)
    if access.by_rule(access.writing, name).effect == "allow":
        if match and match["git"] and _is_plain_git(path):
            return True
        # Hosts and editors read the top of the workspace, not the projects that are cloned into it.
        if "/" in name and not (match and (match["git"] or match.start() == 0)):
            return True
    return _is_approved(path)


def _is_approved(path: Path) -> bool:
    """Whether write_file made all that it holds, while the command ran."""
    waiting = [path]
    while waiting:
        path = waiting.pop()
        if os.path.isdir(path) and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK):
            waiting += path.iterdir()
        elif not paths.is_as_written(str(path)):
            return False
    return True


def _is_plain_git(path: Path) -> bool:
    if path.is_symlink() or path.name not in ("hooks", "config"):
        return False
    if path.is_dir():
        return all(each.suffix == ".sample" for each in path.iterdir())
    lines = path.read_text(errors="replace").splitlines()
    return all(_PLAIN_GIT_SETTING.fullmatch(line.strip()) for line in lines)


class Aftermath:
    """Deals with the files of one command that can write. Unconfined, it has no findings from before."""

    def __init__(self, survey: Survey, before: Findings | None, command: str, is_untrusted: bool) -> None:
        self._survey, self._before, self._root = survey, before, survey.access.root
        marked = provenance.marked(self._root, generated=False)
        self._marked = {path: each for path in marked if (each := _identity(path))}
        # A command that names an untrusted file may copy from it.
        sources = set(_named(self._root, marked, command))
        # A clean command that rewrites an untrusted file leaves it to its own mark.
        self._spared = set() if is_untrusted else sources
        self._span = provenance.Span(self._root, time.time_ns()) if is_untrusted or sources else None
        if self._span:
            self._span.renew()
            time.sleep(_CLOCK_TICK)

    def keep_up(self) -> list[str]:
        """To be called every so often while the command runs. It returns notes for the result."""
        if self._span:
            self._span.renew()
        return [*_set_aside(self._survey, self._before)] if self._before else []

    def finish(self) -> list[str]:
        """Mark what an untrusted command changed, and follow the marked files that any command moved."""
        try:
            return self.keep_up()
        finally:
            if moved := {identity for path, identity in self._marked.items() if _identity(path) != identity}:
                files = provenance.files(self._root, generated=False)
                found = {path for path, status in files if (status.st_ino, status.st_mtime_ns) in moved}
                provenance.mark(found - self._spared)
            if self._span:
                self._span.close()


def _identity(path: str) -> tuple[int, int] | None:
    """What a file keeps when it is moved."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def untrusted_source(root: str, command: str, output: str) -> str:
    """A marked file that the command names, or that a line of its output seems to be from."""
    marked = provenance.marked(root, generated=False)
    files = [*islice(filter(os.path.isfile, marked), MAX_COMPARED + 1)]
    if len(files) > MAX_COMPARED:
        return f"over {MAX_COMPARED:,} files that `ferrule trust` lists"
    source = next(chain(_named(root, files, command), _quoted(files, output)), None)
    return os.path.relpath(source, root) if source else ""


def _named(root: str, marked: list[str], command: str) -> Iterator[str]:
    """The untrusted files that a command names. One of a package counts only by its whole path."""
    words = re.split(r"""[\s'"<>|;&()=]+""", command)
    names = {name for word in words for name in word.split("/")}
    paths = [path for path in marked if os.path.basename(path) in names]
    for word in words:
        if not set(PACKAGE_FOLDERS).isdisjoint(word.split("/")):
            paths.append(os.path.normpath(os.path.join(root, word)))
    return filter(provenance.is_untrusted, paths)


def _quoted(marked: list[str], output: str) -> Iterator[str]:
    shown = _endings(output) if marked else frozenset()
    for path in marked:
        with suppress(OSError):
            endings = _file_endings(path, os.stat(path).st_ctime_ns)
            if not shown.isdisjoint(endings) and provenance.is_untrusted(path):
                yield path


@lru_cache(maxsize=MAX_COMPARED)
def _file_endings(path: str, version: int) -> frozenset[str]:
    with open(path, encoding="utf-8", errors="replace") as file:
        return _endings(file.read(200_000))


def _endings(text: str) -> frozenset[str]:
    """How each line of some length ends, which survives the prefixes that grep, diff and `cat -n` add."""
    lines = (line.strip() for line in text.splitlines())
    return frozenset(line[-_ENDING:] for line in lines if len(line) >= _ENDING)
