"""The parts of this machine that a confined process needs in order to run programs."""

import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ferrule.system.sandbox.view import home_folder, is_inside, outermost

SYSTEM = ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# What lies beside a toolchain's bin folder. The folder above is not shown whole: it may hold credentials.
_BESIDE = (
    *("bin", "lib", "lib64", "libexec", "include", "share", "pkg", "registry"),
    *("pyvenv.cfg", "conda-meta", "version", "versions", "installs", "plugins", "Cellar"),
)
_BESIDE_IF = {"conda-meta": "ssl", "release": "conf", "Cellar": "opt"}  # conda, a JDK and Homebrew
_SCRIPTS = (".py", ".pyz", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".pl", ".php", ".jar")


def trusted_program(name: str) -> str | None:
    """Return a program to run outside the sandbox, from no folder that a command could have put it in."""
    here = Path.cwd()
    folders = [
        folder
        for folder in path_folders()
        if not (folder.is_relative_to(here) and here.parent != here)
        and "node_modules" not in folder.parts
        and not os.path.exists(folder.parent / "pyvenv.cfg")
    ]
    return shutil.which(name, path=os.pathsep.join(map(str, folders)))


def path_folders(path: str | None = None) -> list[Path]:
    folders = path.split(os.pathsep) if path else os.get_exec_path()
    return [Path(os.path.normpath(folder)) for folder in folders if os.path.isabs(folder)]


def toolchains(program_folders: Iterable[Path], writable: Sequence[str] = ()) -> list[str]:
    """Return what the programs in some folders need, beyond the system's folders and the `writable` ones."""
    waiting = list(program_folders)
    seen, needed = set(), set()
    while waiting:
        folder = waiting.pop()
        if folder in seen or is_inside(str(folder), SYSTEM) or not os.path.isdir(folder):
            continue
        seen.add(folder)
        # A process can plant links where it writes, so those there may ask for nothing but a Python.
        if writable and any(
            is_inside(os.path.realpath(path), writable) for path in (folder, *folder.parents)
        ):
            waiting += _linked_folders(folder, "python*")
        else:
            waiting += _linked_folders(folder, "*")
            needed |= {folder, *_support(folder)}
    return _showable(needed, writable)


def program_files(command: Sequence[str], cwd: str, writable: Sequence[str] = ()) -> list[str]:
    """Return a command's program and the script that it is given, with their interpreters and libraries."""
    scripts = [word for word in command[1:] if word.endswith(_SCRIPTS)]
    needed: set[Path] = set()
    program_folders: list[Path] = []
    for word in [command[0], *scripts[:1]]:
        file = Path(os.path.abspath(os.path.join(cwd, word)))
        if not file.is_file():
            continue
        if is_inside(str(file), writable):
            program_folders.append(file.parent)
            continue
        needed |= {file, file.resolve(), *_node_packages(file.resolve())}
        for program in (file, file.resolve(), _interpreter(file)):
            if program.parent.name in ("bin", ".bin"):
                program_folders.append(program.parent)
                if not is_inside(str(program), writable):
                    needed.update(_editable_packages(program.parent.parent))
    return outermost([*toolchains(program_folders, writable), *_showable(needed, writable)])


def _showable(paths: Iterable[Path], writable: Sequence[str]) -> list[str]:
    """Leave out what is missing or shown anyway, and any folder that holds people's own files."""
    places = [*writable, home_folder(), f"{home_folder()}/.local/share", "/tmp", "/run"]
    private = [os.path.realpath(place) for place in places]
    shown = []
    for path in map(str, paths):
        if os.path.exists(path) and not is_inside(path, SYSTEM):
            real = [os.path.realpath(path)]
            if not any(is_inside(place, real) for place in private):
                shown.append(path)
    return outermost(shown)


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
    """Yield where a folder's links lead, as those of pipx and of a virtual environment do."""
    for link in folder.glob(programs):
        if link.is_symlink() and os.access(link, os.X_OK):
            target = Path(os.path.normpath(folder / link.readlink()))
            if target.parent.name == "bin" and target.match(programs):
                yield target.parent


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
    for file in environment.glob("lib/python*/site-packages/*.pth"):
        lines = file.read_text(errors="replace").splitlines()
        yield from (Path(line) for line in lines if os.path.isabs(line))
