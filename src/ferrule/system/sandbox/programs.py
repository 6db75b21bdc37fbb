"""This module finds the parts of this machine that a confined process needs in order to run programs."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from glob import glob
from pathlib import Path

from ferrule.system.sandbox.layout import home_folder, is_inside, outermost

SYSTEM = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# A toolchain needs these siblings of its bin folder. Their parent is not mounted, as it may hold credentials.
_SIBLINGS = (
    *("bin", "lib", "lib64", "libexec", "include", "share", "pkg", "registry"),
    *("pyvenv.cfg", "conda-meta", "version", "versions", "installs", "plugins", "Cellar"),
)
# conda, a JDK and Homebrew each need one more sibling. The key is a name by which the toolchain is known.
_EXTRA_SIBLINGS = {"conda-meta": "ssl", "release": "conf", "Cellar": "opt"}
_SCRIPT_SUFFIXES = (".py", ".pyz", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".pl", ".php", ".jar")


def trusted_program(name: str) -> str | None:
    """Find a program to run outside the sandbox, skipping folders in which a command could have put it."""
    here = Path.cwd()
    folders = []
    for folder in path_folders():
        is_in_project = folder.is_relative_to(here) and here.parent != here
        is_in_environment = "node_modules" in folder.parts or os.path.exists(folder.parent / "pyvenv.cfg")
        if not (is_in_project or is_in_environment):
            folders.append(str(folder))
    return shutil.which(name, path=os.pathsep.join(folders))


def path_folders(path: str | None = None) -> list[Path]:
    """Return the absolute folders of a PATH, which defaults to this process's."""
    folders = path.split(os.pathsep) if path else os.get_exec_path()
    return [Path(os.path.normpath(folder)) for folder in folders if os.path.isabs(folder)]


def toolchains(program_folders: Iterable[Path], writable: Sequence[str] = ()) -> list[str]:
    """Return the paths that the programs in some folders need, other than system and `writable` folders."""
    waiting = list(program_folders)
    seen, needed = set(), set()
    while waiting:
        folder = waiting.pop()
        if folder in seen or is_inside(str(folder), SYSTEM) or not os.path.isdir(folder):
            continue
        seen.add(folder)
        if _passes_through(folder, writable):
            # A process can plant links where it writes, so only links to a Python are followed there.
            waiting += _linked_folders(folder, prefix="python")
        else:
            waiting += _linked_folders(folder)
            needed |= {folder, *_supporting_paths(folder)}
    return _mountable(needed, writable)


def program_files(command: Sequence[str], cwd: str, writable: Sequence[str] = ()) -> list[str]:
    """Return a command's program and the script that it is given, with their interpreters and libraries."""
    scripts = [argument for argument in command[1:] if argument.endswith(_SCRIPT_SUFFIXES)]
    needed: set[Path] = set()
    program_folders: list[Path] = []
    for name in [command[0], *scripts[:1]]:
        file = Path(os.path.abspath(os.path.join(cwd, name)))
        if not file.is_file():
            continue
        if is_inside(str(file), writable):
            program_folders.append(file.parent)
            continue
        real_file = file.resolve()
        needed |= {file, real_file, *_node_packages(real_file)}
        for program in {file, real_file, _interpreter(file)}:
            if program.parent.name in ("bin", ".bin"):
                program_folders.append(program.parent)
                if not is_inside(str(program), writable):
                    needed.update(_editable_packages(program.parent.parent))
    return outermost([*toolchains(program_folders, writable), *_mountable(needed, writable)])


def _passes_through(folder: Path, writable: Sequence[str]) -> bool:
    """Return whether a folder, or any folder on the way to it, is writable."""
    if not writable:
        return False
    if os.path.realpath(folder) == str(folder):  # There are no links on the way.
        return is_inside(str(folder), writable)
    return any(is_inside(os.path.realpath(path), writable) for path in (folder, *folder.parents))


def _mountable(paths: Iterable[Path], writable: Sequence[str]) -> list[str]:
    """Return the paths that exist, are not system folders, and do not contain people's own files."""
    places = [*writable, home_folder(), f"{home_folder()}/.local/share", "/tmp", "/run"]
    private = [os.path.realpath(place) for place in places]
    mountable = []
    for path in map(str, paths):
        if os.path.exists(path) and not is_inside(path, SYSTEM):
            real = [os.path.realpath(path)]
            if not any(is_inside(place, real) for place in private):
                mountable.append(path)
    return outermost(mountable)


def _supporting_paths(folder: Path) -> Iterator[Path]:
    """Yield the libraries and other paths that belong to a folder of programs."""
    prefix = folder.parent
    if folder.name == ".bin":
        yield prefix
    if folder.name in ("bin", "shims") and prefix.resolve() != Path.home().resolve():
        yield from (prefix / name for name in _SIBLINGS if os.path.exists(f"{prefix}/{name}"))
        for marker, name in _EXTRA_SIBLINGS.items():
            if os.path.exists(prefix / marker):
                yield prefix / name
    if prefix.name == ".cargo":
        yield Path(os.environ.get("RUSTUP_HOME") or prefix.with_name(".rustup"))


def _linked_folders(folder: Path, prefix: str = "") -> Iterator[Path]:
    """Yield the bin folders to which a folder's programs link, as with pipx and virtual environments."""
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink() and entry.name.startswith(prefix) and os.access(entry, os.X_OK):
                target = os.path.normpath(os.path.join(folder, os.readlink(entry)))
                target_folder, target_name = os.path.split(target)
                if os.path.basename(target_folder) == "bin" and target_name.startswith(prefix):
                    yield Path(target_folder)


def _interpreter(file: Path) -> Path:
    """Return the program that a script's first line names, or else the file itself."""
    with suppress(OSError, IndexError), file.open("rb") as stream:
        if stream.read(2) == b"#!":
            return Path(os.fsdecode(stream.readline(1000).split()[0]))
    return file


def _node_packages(file: Path) -> Iterator[Path]:
    """Yield the places in which Node looks for what a script imports."""
    if file.suffix in (".js", ".mjs", ".cjs", ".ts") or "node_modules" in file.parts:
        for folder in file.parents:
            yield from (folder / "node_modules", folder / "package.json")


def _editable_packages(environment: Path) -> Iterator[Path]:
    """Yield the source folders that `pip install -e` has added to a Python environment."""
    for name in glob("lib/python*/site-packages/*.pth", root_dir=environment, include_hidden=True):
        lines = (environment / name).read_text(errors="replace").splitlines()
        yield from (Path(line) for line in lines if os.path.isabs(line))
