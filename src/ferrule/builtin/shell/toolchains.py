"""The parts of this machine that a confined command needs in order to run programs."""

import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from ferrule.workspace.sensitive import is_secret

SYSTEM = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# What lies beside a toolchain's bin folder. The folder above is not shown whole: it may hold credentials.
_BESIDE = (
    *("bin", "lib", "lib64", "libexec", "include", "share", "pkg", "registry"),
    *("pyvenv.cfg", "conda-meta", "version", "versions", "installs", "plugins", "Cellar"),
)
_BESIDE_IF = {"conda-meta": "ssl", "release": "conf", "Cellar": "opt"}  # conda, a JDK and Homebrew


def trusted_program(name: str) -> str | None:
    """A program to run outside the sandbox, from no folder that a command could have put it in."""
    here = Path.cwd()
    folders = [
        each
        for each in _path_folders()
        if not (each.is_relative_to(here) and here.parent != here)
        and "node_modules" not in each.parts
        and not os.path.exists(each.parent / "pyvenv.cfg")
    ]
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def toolchains(root: Path) -> list[str]:
    """What the programs on PATH and the workspace's interpreter need, beyond the system's folders."""
    waiting = [*_path_folders(), root / ".venv/bin", root / "venv/bin"]
    seen, needed = set(), set()
    while waiting:
        folder = waiting.pop()
        if folder in seen or _is_system(folder) or not os.path.isdir(folder):
            continue
        seen.add(folder)
        # A command can plant links in the workspace, so those there may ask for nothing but a Python.
        if any(Path(os.path.realpath(each)).is_relative_to(root) for each in (folder, *folder.parents)):
            waiting += _linked_folders(folder, "python*")
        else:
            waiting += _linked_folders(folder, "*")
            needed |= {folder, *_support(folder)}
    private = (root, Path.home(), Path.home() / ".local/share", Path("/tmp"), Path("/run"))
    usable = {
        each
        for each in needed
        if os.path.exists(each)
        and not _is_system(each)
        and not any(place.resolve().is_relative_to(each.resolve()) for place in private)
    }
    return sorted(str(each) for each in usable if usable.isdisjoint(each.parents))


def _support(folder: Path) -> Iterator[Path]:
    prefix = folder.parent
    if folder.name == ".bin":
        yield prefix
    if folder.name in ("bin", "shims") and prefix.resolve() != Path.home().resolve():
        yield from (prefix / name for name in _BESIDE)
        yield from (prefix / name for sign, name in _BESIDE_IF.items() if os.path.exists(prefix / sign))
    if prefix.name == ".cargo":
        yield Path(os.environ.get("RUSTUP_HOME") or prefix.with_name(".rustup"))


def _linked_folders(folder: Path, programs: str) -> Iterator[Path]:
    """Where a folder's links lead, as those of pipx and of a virtual environment do."""
    for link in folder.glob(programs):
        if link.is_symlink() and os.access(link, os.X_OK):
            target = Path(os.path.normpath(folder / link.readlink()))
            if target.parent.name == "bin" and target.match(programs):
                yield target.parent


def secrets_in(folders: list[str]) -> Iterator[str]:
    """The secret files at the top of some folders, such as the .env beside a user's scripts."""
    for folder in folders:
        for path in Path(folder).glob("*"):
            if not path.is_symlink() and is_secret(path.name, folder):
                yield str(path)


def private_configuration(folder: str = "/etc") -> Iterator[str]:
    """What not every user of the machine may read, such as password hashes and host keys."""
    for parent, folders, files in os.walk(folder):
        for name in [*folders, *files]:
            path = os.path.join(parent, name)
            mode = os.lstat(path).st_mode
            if not stat.S_ISLNK(mode) and (not mode & stat.S_IROTH or is_secret(name, parent)):
                yield path
                folders[:] = [each for each in folders if each != name]


def _path_folders() -> list[Path]:
    return [Path(os.path.normpath(each)) for each in os.get_exec_path() if os.path.isabs(each)]


def _is_system(path: Path) -> bool:
    return any(map(path.is_relative_to, SYSTEM))
