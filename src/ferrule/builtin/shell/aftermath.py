"""What mounts cannot do: dealing with the files that a command made, and with the text that it showed."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from ferrule.builtin.files import provenance
from ferrule.builtin.files.sensitive import protected
from ferrule.builtin.shell.survey import PACKAGE_FOLDERS, Findings, Survey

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


def mark_changes(root: Path, since_ns: int) -> None:
    """Record the files that changed while an untrusted command ran."""
    changed = []
    for parent, folders, files in os.walk(root):
        folders[:] = set(folders) - _GENERATED
        for path in (os.path.join(parent, name) for name in files):
            with suppress(OSError):
                changed += [path] * (os.lstat(path).st_ctime_ns >= since_ns)
    provenance.mark(changed)


def untrusted_source(root: Path, command: str, output: str) -> str:
    """A file written under taint that the command names, or that a line of its output seems to be from."""
    top = os.path.join(root, "")
    marked = sorted(each for each in provenance.untrusted_files() if each.startswith(top))
    if not marked or not output:
        return ""
    named, shown = set(re.split(r"""[\s/'"<>|;&()=]+""", command)), _endings(output)
    for path in filter(os.path.isfile, marked):
        with suppress(OSError):
            endings = _file_endings(path, os.stat(path).st_ctime_ns)
            if os.path.basename(path) in named or not shown.isdisjoint(endings):
                return path.removeprefix(top)
    return ""


@lru_cache(maxsize=4096)
def _file_endings(path: str, version: int) -> frozenset[str]:
    with open(path, encoding="utf-8", errors="replace") as file:
        return _endings(file.read(200_000))


def _endings(text: str) -> frozenset[str]:
    """How each line of some length ends, which survives the prefixes that grep, diff and `cat -n` add."""
    lines = (line.strip() for line in text.splitlines())
    return frozenset(line[-_ENDING:] for line in lines if len(line) >= _ENDING)
