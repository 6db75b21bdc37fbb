"""This module fills in the `Layout` of a confined process: programs, and folders without their secrets."""

import os
import stat
import time
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path

from ferrule.core.verdict import Verdict
from ferrule.policy.rules import Rule
from ferrule.system.sandbox.layout import Layout, is_inside
from ferrule.system.sandbox.programs import SYSTEM
from ferrule.system.sandbox.table import Sandbox, SandboxError
from ferrule.workspace.access import Access
from ferrule.workspace.git_settings import git_files
from ferrule.workspace.ledger import state_folder, state_prefixes
from ferrule.workspace.scan import SETTLED_NS, Scan, scan
from ferrule.workspace.sensitive import is_secret, looks_secret, without_credentials


class FolderAccess(Access, frozen=True):
    """A FolderAccess applies the workspace's rules to another root folder, inside the workspace or not."""

    workspace: str

    def by_rule(self, rules: tuple[Rule, ...], *names: str) -> Verdict:
        paths = [os.path.normpath(os.path.join(self.root, name)) for name in names]
        base = self.workspace if is_inside(paths[0], [self.workspace]) else "/"
        relative_paths = [path.removeprefix(base).lstrip("/") for path in paths]
        return Access(base, (), ()).by_rule(rules, *filter(None, relative_paths))


def access_to(folder: str, workspace: Access) -> Access:
    """Return the workspace's deny and ask rules, as they apply to paths relative to another folder."""
    reading, writing = restrictions(workspace.reading), restrictions(workspace.writing)
    if not (reading or writing):
        return Access(folder, (), ())
    return FolderAccess(folder, reading, writing, workspace.root)


def restrictions(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    """Return the deny and ask rules that name paths, without duplicates."""
    return tuple(dict.fromkeys(rule for rule in rules if rule.restricts and rule.subject))


def granted_paths(sandbox: Sandbox, cwd: str) -> tuple[list[str], list[str]]:
    """Return a table's paths to read and to write, made absolute. Raises `SandboxError`."""
    read = [os.path.abspath(os.path.join(cwd, os.path.expanduser(path))) for path in sandbox.read]
    write = [os.path.abspath(os.path.join(cwd, os.path.expanduser(path))) for path in sandbox.write]
    for listed, path in zip([*sandbox.read, *sandbox.write], [*read, *write], strict=True):
        if "*" in listed and not os.path.lexists(path):
            folder = os.path.dirname(listed.partition("*")[0]) or "."
            raise SandboxError(f"its sandbox lists {listed}, but paths are not globs. List {folder}")
    for path in write:
        if not os.path.lexists(path) and not Path(path).suffix:
            os.makedirs(path, exist_ok=True)
    for path in [*read, *write]:
        _check_granted_path(path, writable=[cwd, *write])
    return read, write


def _check_granted_path(path: str, writable: list[str]) -> None:
    if not os.path.exists(path):
        raise SandboxError(f"its sandbox lists {path}, which does not exist. List its folder, or create it")
    real = os.path.realpath(path)
    # A link in a folder where tools write may have been made by a tool.
    for folder in writable:
        if is_inside(path, [folder]):
            without_links = os.path.join(os.path.realpath(folder), os.path.relpath(path, folder))
            if real != os.path.normpath(without_links):
                raise SandboxError(f"its sandbox lists {path}, a link. List {real} if you mean that")
    if f"{real}/".lower().startswith(state_prefixes()):
        raise SandboxError(f"its sandbox lists {path}, where Ferrule keeps approvals, grants and taint")


def add_programs(layout: Layout, paths: Iterable[str]) -> None:
    """Add toolchains, and hide the secret files directly inside them and in the system's configuration."""
    present = (*SYSTEM, *layout.read, *layout.write)
    paths = [path for path in paths if not is_inside(path, present)]
    layout.read += paths
    layout.hidden += _system_secrets()
    for path in paths:
        layout.hidden += _secrets_directly_in(path)


def add_path(layout: Layout, path: str, workspace: Access, is_writable: bool) -> Scan:
    """Add a file or folder, without its secrets and whatever the workspace's rules deny. Return its scan.

    If the path is a link, its target is added under both names.
    """
    real = os.path.realpath(path)
    mount_points = [real]
    if path != real and not is_inside(path, [*layout.read, *layout.write]):
        mount_points.append(path)
    access = access_to(real, workspace)
    if access.reading and access.by_rule(access.reading, ".").effect != "allow":
        layout.read += mount_points
        layout.hidden += mount_points
        return Scan()
    if access.writing and access.by_rule(access.writing, ".").effect != "allow":
        is_writable = False
    if is_writable:
        reserve_state_folder(real)
    found = scan(access) if os.path.isdir(real) else Scan()
    for mount_point in mount_points:
        add_folder(layout, real, found, is_writable, mount_point)
    return found


def add_folder(layout: Layout, folder: str, found: Scan, is_writable: bool, mount_point: str = "") -> None:
    """Add a folder, hiding and protecting what its scan has found."""
    mount_point = mount_point or folder

    def mounted(names: Iterable[str]) -> Iterator[str]:
        for name in names:
            path = os.path.realpath(os.path.join(folder, name))
            if path != folder and is_inside(path, [folder]) and os.path.exists(path):
                yield mount_point + path.removeprefix(folder)

    layout.hidden += mounted(found.hidden)
    for path in mounted(found.git_configs):  # These cannot be hidden, as git does not run without its config.
        layout.replacements[path] = without_credentials(Path(path).read_bytes())
    if is_writable:
        layout.write.append(mount_point)
        layout.protected += mounted(found.protected)
    else:
        layout.read.append(mount_point)


def add_git_settings(layout: Layout, repository: str, hidden: Iterable[str]) -> None:
    """Let git commit under the user's name, and treat files as the user's own git does."""
    present = [*layout.read, *layout.write]
    files = git_files(repository, [path for path in hidden if is_inside(path, present)])
    layout.replacements |= {path: data for path, data in files.items() if not is_inside(path, present)}


def reserve_state_folder(writable: str) -> None:
    """Create Ferrule's state folder if a process could do so, since only existing paths can be hidden."""
    if is_inside(state_folder(), [writable]):
        os.makedirs(state_folder(), 0o700, exist_ok=True)


def private_configuration(folder: str) -> Iterator[str]:
    """Yield the paths that not every user of the machine may read, such as password hashes and host keys."""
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
    # Each mount takes time, and a path that this user cannot open does not need one.
    paths = private_configuration("/etc")
    return [path for path in paths if os.access(path, os.R_OK) or os.access(path, os.X_OK)]


def _secrets_directly_in(folder: str) -> list[str]:
    """Return secret files such as the .env beside a user's scripts."""
    try:
        changed_ns = os.stat(folder).st_ctime_ns
    except OSError:
        return []
    if changed_ns > time.time_ns() - SETTLED_NS:
        names = _secret_looking_names(folder)
    else:
        names = _cached_secret_looking_names(folder, changed_ns)
    return [os.path.join(folder, name) for name in names if is_secret(name, folder)]


def _secret_looking_names(folder: str) -> list[str]:
    return [path.name for path in Path(folder).glob("*") if looks_secret(path.name) and not path.is_symlink()]


@lru_cache(maxsize=1024)
def _cached_secret_looking_names(folder: str, changed_ns: int) -> list[str]:
    """Return `_secret_looking_names`. `changed_ns` only keys the cache."""
    return _secret_looking_names(folder)
