"""Building the `View` of a confined process: this machine's programs, and folders without their secrets."""

import os
import stat
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from ferrule.system.sandbox.programs import SYSTEM
from ferrule.system.sandbox.table import Sandbox, SandboxError
from ferrule.system.sandbox.view import View, is_inside
from ferrule.workspace.access import Access
from ferrule.workspace.git_settings import git_files
from ferrule.workspace.ledger import state_folder, state_prefixes
from ferrule.workspace.sensitive import is_secret, without_credentials
from ferrule.workspace.survey import Findings, survey_of


def granted_paths(sandbox: Sandbox, cwd: str) -> tuple[list[str], list[str]]:
    """Return a table's paths to read and to write, made absolute. Raises `SandboxError`."""
    read = [os.path.abspath(os.path.join(cwd, os.path.expanduser(path))) for path in sandbox.read]
    write = [os.path.abspath(os.path.join(cwd, os.path.expanduser(path))) for path in sandbox.write]
    for path in write:
        if not os.path.lexists(path) and not Path(path).suffix:
            os.makedirs(path, exist_ok=True)
    for path in [*read, *write]:
        if not os.path.exists(path):
            raise SandboxError(
                f"its sandbox lists {path}, which does not exist. List its folder, or create it"
            )
        real = os.path.realpath(path)
        # A link in a folder where tools write may be their work.
        for folder in [cwd, *write]:
            plain = os.path.normpath(os.path.join(os.path.realpath(folder), os.path.relpath(path, folder)))
            if is_inside(path, [folder]) and real != plain:
                raise SandboxError(f"its sandbox lists {path}, a link. List {real} if you mean that")
        if f"{real}/".lower().startswith(state_prefixes()):
            raise SandboxError(f"its sandbox lists {path}, where Ferrule keeps approvals, grants and marks")
    return read, write


def add_programs(view: View, paths: Iterable[str]) -> None:
    """Show some toolchains, without the secrets at their tops or those of the system's configuration."""
    shown = (*SYSTEM, *view.read, *view.write)
    paths = [path for path in paths if not is_inside(path, shown)]
    view.read += paths
    view.hidden += _system_secrets()
    for path in paths:
        view.hidden += _secrets_at_top(path)


def add_path(view: View, path: str, is_writable: bool) -> None:
    """Show a file, or a folder without its secrets. One that a link leads to is shown under both names."""
    real = os.path.realpath(path)
    names = [real]
    if path != real and not is_inside(path, [*view.read, *view.write]):
        names.append(path)
    if is_writable:
        reserve_state_folder(real)
    findings = survey_of(Access(real, (), ())).take() if os.path.isdir(real) else Findings()
    for name in names:
        add_folder(view, real, findings, is_writable, seen_as=name)


def add_folder(view: View, folder: str, findings: Findings, is_writable: bool, seen_as: str = "") -> None:
    """Show a folder as a survey has found it."""
    seen_as = seen_as or folder

    def inside(names: Iterable[str]) -> list[str]:
        paths = (os.path.realpath(os.path.join(folder, name)) for name in names)
        below = [
            path for path in paths if path != folder and is_inside(path, [folder]) and os.path.exists(path)
        ]
        return [seen_as + path.removeprefix(folder) for path in below]

    view.hidden += inside(findings.hidden)
    for path in inside(findings.git_configs):  # git does not run without its config.
        view.stand_ins[path] = without_credentials(Path(path).read_bytes())
    if is_writable:
        view.write.append(seen_as)
        view.protected += inside(findings.protected)
    else:
        view.read.append(seen_as)


def add_git_settings(view: View, repository: str, hidden: Iterable[str]) -> None:
    """Let git commit under the user's name, and see the files as the user's own git does."""
    shown = [*view.read, *view.write]
    files = git_files(repository, (path for path in hidden if is_inside(path, shown)))
    view.stand_ins |= {path: data for path, data in files.items() if not is_inside(path, shown)}


def reserve_state_folder(writable: str) -> None:
    """Only what exists can be hidden, and a process must not be the one to create Ferrule's state."""
    if is_inside(state_folder(), [writable]):
        os.makedirs(state_folder(), 0o700, exist_ok=True)


def private_configuration(folder: str) -> Iterator[str]:
    """Yield what not every user of the machine may read, such as password hashes and host keys."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink():
                continue
            if not entry.stat().st_mode & stat.S_IROTH or is_secret(entry.name, folder):
                yield entry.path
            elif entry.is_dir() and os.access(entry.path, os.R_OK | os.X_OK):
                yield from private_configuration(entry.path)


@cache
def _system_secrets() -> list[str]:
    # Each mount takes time, and what this user cannot open needs none.
    paths = private_configuration("/etc")
    return [path for path in paths if os.access(path, os.R_OK) or os.access(path, os.X_OK)]


@cache
def _secrets_at_top(folder: str) -> list[str]:
    """Return secret files such as the .env beside a user's scripts."""
    paths = Path(folder).glob("*")
    return [str(path) for path in paths if is_secret(path.name, folder) and not path.is_symlink()]
