"""What mounts cannot do: dealing with the files that a command has made."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ferrule.builtin.shell.plan import Plan
from ferrule.workspace import paths, provenance
from ferrule.workspace.reads import TaintedFiles
from ferrule.workspace.sensitive import protected
from ferrule.workspace.survey import survey_of

# All that `git init` and `git clone` write, and an identity.
_PLAIN_GIT_SETTING = re.compile(
    r"""\[(core|user|extensions|(remote|branch)\ "[^"\\]*")\]
      | (repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|objectformat
         |name|email|url|fetch|remote|merge|tagopt)\ =\ (?!ext::)[^\\]*
      |""",
    re.VERBOSE | re.IGNORECASE,
)


class NewProtectedFiles:
    """NewProtectedFiles renames those that a command creates, as only what exists can be read-only."""

    def __init__(self, plan: Plan, made: set[str]) -> None:
        self._plan = plan
        self._made = made
        self._absent: list[str] = []
        if plan.outer:
            self._absent = [path for path in plan.outer.settings() if not os.path.lexists(path)]

    def set_aside(self) -> Iterator[str]:
        """Rename those that may not stay, and yield a note on each."""
        plan = self._plan
        for name, target in survey_of(plan.access).take().protected.items():
            path = Path(plan.root, name)
            if plan.findings.protected.get(name) == target or name.endswith(".unapproved"):
                continue
            with suppress(FileNotFoundError):
                if not (plan.is_unlocked(str(path)) or self._may_stay(name) or _is_approved(path)):
                    yield _rename(path, name)
        for absent in filter(os.path.lexists, self._absent):
            yield _rename(Path(absent), absent)

    def _may_stay(self, name: str) -> bool:
        access, match = self._plan.access, protected(name)
        if access.by_rule(access.writing, name).effect != "allow":
            return False
        if match and match["git"]:
            return _is_plain_git(Path(access.root, name))
        # Hosts and editors read the top of the workspace, not the projects that are cloned into it.
        if "/" in name and not (match and match.start() == 0):
            self._made.add(name)
            return True
        return self._plan.takes_new_files


def _rename(path: Path, name: str) -> str:
    suffix = f".{os.urandom(2).hex()}.unapproved"
    path.rename(f"{path}{suffix}")
    return (
        f"{name} is protected, so it was renamed {name}{suffix}. To create it, use write_file. "
        "If git tracks it, do not commit its absence."
    )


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


class ChangeTracker:
    """ChangeMarks marks what a command writes in some folders, from its start, once it proves untrusted."""

    def __init__(self, folders: Sequence[str], tainted: TaintedFiles, may_be_untrusted: bool) -> None:
        self._spans = [provenance.Span(folder, time.time_ns()) for folder in folders]
        self._is_open = False
        self._identities = {path: _identity(path) for path in list(tainted.untrusted)}
        if may_be_untrusted:  # So that what the command writes is later than all that came before.
            time.sleep(provenance.CLOCK_TICK_NS / 1e9)

    def keep_open(self) -> None:
        """Say that the command is untrusted. This has to be said again every few seconds."""
        self._is_open = True
        for span in self._spans:
            span.renew()

    def finish(self) -> None:
        """Mark what an untrusted command has changed, and the new names of the marked files that any has."""
        changed = {
            before[:2] for path, before in self._identities.items() if before and _identity(path) != before
        }
        for span in self._spans:
            if changed:
                files = provenance.files(span.folder, generated=False)
                provenance.label(
                    path for path, status in files if (status.st_ino, status.st_mtime_ns) in changed
                )
            if self._is_open:
                span.close()


def _identity(path: str) -> tuple[int, int, int] | None:
    """Return what a file keeps when it is moved or linked to, and then its number of names."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_nlink
