"""Confining a command with bubblewrap, so that the operating system enforces what its flags claim."""

import os
import shutil
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from ferrule import ToolError
from ferrule.builtin.shell.toolchains import (
    SYSTEM,
    private_configuration,
    secrets_in,
    toolchains,
    trusted_program,
)
from ferrule.workspace.sensitive import without_credentials
from ferrule.workspace.survey import Findings

MAX_WORDS = 8900  # bubblewrap takes 9,000.
SCRATCH = ("--size", str(2**31), "--tmpfs")
_ISOLATION = ("--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--proc", "/proc", "--dev", "/dev")


class Sandbox:
    """What it learns of the machine, it learns at the first command."""

    def __init__(self) -> None:
        self._machine: dict[Path, tuple[list[str], list[str]]] = {}
        """By root: the toolchains to show, and the files outside the workspace to hide."""
        self._copying = threading.Lock()

    @cached_property
    def program(self) -> str:
        return (sys.platform == "linux" and trusted_program("bwrap")) or ""

    @cached_property
    def problem(self) -> str:
        """Why commands cannot be confined here, or nothing."""
        if not self.program:
            return "bubblewrap is not installed"
        trial = [self.program, *_ISOLATION, *_system(), "/bin/sh", "-c", ":"]
        try:
            done = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"bubblewrap does not work: {error}"
        reason = done.stderr.decode(errors="replace").strip()
        return f"bubblewrap does not work: {reason}" if done.returncode else ""

    def wrap(self, root: Path, cwd: str, findings: Findings, write: bool, network: bool) -> list[str]:
        """The words to put before a command. Later mounts cover earlier ones."""
        words = self._machine_words(root)
        if network:
            words += ["--share-net", *_bind("--ro-bind-try", [os.path.realpath("/etc/resolv.conf")])]
        words += _bind("--bind" if write else "--ro-bind", [str(root)])
        hidden = _resolved(root, findings.hidden)
        if write:
            fixed = _resolved(root, [*findings.protected, *_outside_worktrees(root, findings.git_stores)])
            # A mount point cannot be renamed. Otherwise `mv .git old` would make room for a new .git/hooks.
            above = {
                str(each) for path in hidden + fixed for each in Path(path).parents if root in each.parents
            }
            words += [*_bind("--bind", sorted(above)), *_bind("--ro-bind", fixed)]
        for path in _resolved(root, findings.git_configs):
            words += ["--ro-bind", self._without_credentials(path), path]
        for path, stand_in in findings.stand_ins.items():
            words += ["--ro-bind", stand_in, path]
        words += _masks(hidden)
        if len(words) > MAX_WORDS:
            raise ToolError(
                "The workspace has too many secret, denied or protected paths to confine a command. "
                "Give a smaller one with --root, or have rules name folders in place of their files."
            )
        return [*words, "--remount-ro", "/", "--setenv", "TMPDIR", "/tmp", "--chdir", cwd, "--"]

    def without_workspace(self, root: Path) -> list[str]:
        """The start of a command that sees this machine's programs, and only what it adds to them."""
        # The workspace may be inside one of the system's folders, such as /usr/src.
        return [*self._machine_words(root), "--tmpfs", str(root)]

    def new_folder(self) -> Path:
        """A private one, which lasts as long as the sandbox."""
        from tempfile import mkdtemp

        with self._copying:
            return Path(mkdtemp(dir=self._copies))

    def _machine_words(self, root: Path) -> list[str]:
        if root not in self._machine:
            folders = toolchains(root)
            private = [*private_configuration(), *secrets_in(folders)]
            # Each mount takes time, and what this user cannot open needs none.
            private = [each for each in private if os.access(each, os.R_OK) or os.access(each, os.X_OK)]
            self._machine[root] = folders, private
        folders, private = self._machine[root]
        home = os.path.expanduser("~")
        words = [self.program, *_ISOLATION, *SCRATCH, "/tmp", *(*SCRATCH, home) * (home != "/")]
        return [*words, *_system(), *_bind("--ro-bind-try", folders), *_masks(private)]

    def _without_credentials(self, git_config: str) -> str:
        """A copy to show in its place, since git does not run without its config."""
        from hashlib import sha256

        data = without_credentials(Path(git_config).read_bytes())
        copy = Path(self._copies, sha256(data).hexdigest())
        with self._copying:
            if not copy.exists():
                copy.write_bytes(data)
        return str(copy)

    @cached_property
    def _copies(self) -> str:
        from tempfile import mkdtemp

        folder = mkdtemp(prefix="ferrule-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        return folder


def _outside_worktrees(root: Path, stores: Iterable[str]) -> Iterator[str]:
    """git's records of the worktrees that a command cannot see, which git would take for gone, and delete."""
    for store in stores:
        for link in (root / store).parent.glob("worktrees/*/gitdir"):
            place = os.fsdecode(link.read_bytes().strip()) if link.is_file() else ""
            if root not in Path(os.path.realpath(link.parent / place)).parents:
                yield str(link.parent)


def _system() -> Iterator[str]:
    for path in SYSTEM:
        if os.path.islink(path):
            yield from ("--symlink", os.readlink(path), path)
        elif os.path.exists(path):
            yield from ("--ro-bind", path, path)


def _bind(option: str, paths: Iterable[str]) -> list[str]:
    return [word for path in paths for word in (option, path, path)]


def _masks(paths: Iterable[str]) -> Iterator[str]:
    """Each stays in place and refuses to open. If it vanished or seemed empty, git could commit that."""
    for path in paths:
        if os.path.isdir(path):
            yield from ("--perms", "0", "--tmpfs", path, "--remount-ro", path)
        elif os.path.exists(path):
            yield from ("--ro-bind", "/dev/null", path)


def _resolved(root: Path, names: Iterable[str]) -> list[str]:
    """What the names lead to inside the root, without those that another of them holds."""
    paths = {Path(os.path.realpath(root / name)) for name in names}
    inside = {each for each in paths if root in each.parents and os.path.exists(each)}
    return sorted(str(each) for each in inside if inside.isdisjoint(each.parents))
