"""This module is the back end for Linux. It turns a `Layout` into bubblewrap's mounts."""

import os
import re
import subprocess
from contextlib import suppress
from functools import cache

from ferrule.system.sandbox.layout import Layout, home_folder, is_inside, outermost
from ferrule.system.sandbox.programs import SYSTEM
from ferrule.system.sandbox.scratch import file_containing
from ferrule.system.sandbox.table import SandboxError

MAX_ARGUMENTS = 8900  # bubblewrap accepts 9,000.
_ISOLATION = ("--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--proc", "/proc", "--dev", "/dev")
_OCTAL_ESCAPE = re.compile(rb"\\([0-7]{3})")

Mounts = dict[str, list[str]]
"""Mounts maps a path inside the sandbox to the arguments that mount something there."""


def find_problem(bubblewrap: list[str]) -> str:
    """Try a command that starts bubblewrap. Return why it failed, or an empty string if it worked."""
    trial = [*bubblewrap, *_ISOLATION, *_system_mounts(), "/bin/sh", "-c", ":"]
    try:
        done = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"bubblewrap does not work: {error}"
    if done.returncode:
        return f"bubblewrap does not work: {done.stderr.decode(errors='replace').strip()}"
    return ""


def prefix(program: str, layout: Layout, shares_network: bool) -> list[str]:
    """Return the arguments that go before a command.

    With `shares_network`, the command keeps the network in which bubblewrap is started.
    """
    own_folders = _own_folders(layout)
    mounts: Mounts = {path: ["--bind", source, path] for path, source in own_folders.items()}
    mounts |= _granted_mounts(layout)
    for path, data in layout.replacements.items():
        mounts[path] = ["--ro-bind", file_containing(data), path]
    hidden = outermost(path for path in layout.hidden if os.path.exists(path))
    mounts = {path: mount for path, mount in mounts.items() if not is_inside(path, hidden)}
    mounts |= {path: _unreadable_mount(path) for path in hidden}
    if not is_inside(layout.cwd, [*layout.read, *layout.write, *SYSTEM]):
        mounts.setdefault(layout.cwd, ["--dir", layout.cwd])
    intermediates = _intermediate_folders(mounts, own_folders)
    mounts |= {path: ["--tmpfs", path] for path in intermediates}

    arguments = [program, *_ISOLATION, *_system_mounts()]
    if shares_network:
        arguments.append("--share-net")
    for path in sorted(mounts):  # A folder sorts before its contents, and later mounts cover earlier ones.
        arguments += mounts[path]
    for path in [*intermediates, "/"]:
        arguments += ["--remount-ro", path]
    if len(arguments) > MAX_ARGUMENTS:
        raise SandboxError(
            "there are too many secret, denied or protected paths to confine a process. "
            "Give it a smaller folder, or have rules name folders in place of their files"
        )
    return [*arguments, "--setenv", "TMPDIR", "/tmp", "--chdir", layout.cwd, "--"]


def mount_points(pid: int) -> set[str]:
    """Return the mount points in the sandbox of a bubblewrap process, or none if that has ended."""
    inside = _first_child(pid)
    if inside is None:
        return set()
    try:
        with open(f"/proc/{inside}/mountinfo", "rb") as file:
            escaped = [line.split(b" ")[4] for line in file]
    except OSError:
        return set()
    return {os.fsdecode(_OCTAL_ESCAPE.sub(_unescape, path)) for path in escaped}


def _first_child(pid: int) -> int | None:
    # Nearly every kernel lists a process's children. psutil has to read about all processes instead.
    with suppress(OSError, IndexError), open(f"/proc/{pid}/task/{pid}/children", "rb") as file:
        return int(file.read().split()[0])
    import psutil

    with suppress(psutil.Error, IndexError):
        return psutil.Process(pid).children()[0].pid
    return None


def _unescape(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 8)])


def _own_folders(layout: Layout) -> dict[str, str]:
    """Create the sandbox's own /tmp and caches. Return their real paths, keyed by their paths inside it."""
    home = home_folder()
    folders = {"/tmp": layout.temporary}
    for name, source in layout.cache_folders().items():
        folders[os.path.join(home, name)] = source
    granted = (*layout.read, *layout.write, *SYSTEM)
    folders = {path: source for path, source in folders.items() if not is_inside(path, granted)}
    for source in folders.values():
        if not os.path.lexists(source):
            os.makedirs(source, exist_ok=True)
        elif os.path.islink(source):
            raise SandboxError(f"its cache {source} is a link. Delete it")
    return folders


def _granted_mounts(layout: Layout) -> Mounts:
    mounts: Mounts = {}
    for path in layout.read:
        if not is_inside(path, layout.write):
            mounts[path] = ["--ro-bind-try", path, path]
    for path in layout.write:
        mounts[path] = ["--bind", path, path]
    protected = outermost(path for path in layout.protected if is_inside(path, layout.write))
    # The parents become mount points, which cannot be renamed. Otherwise `mv .git old` would make room for a
    # new .git/hooks.
    for path in [*protected, *layout.hidden, *layout.replacements]:
        parent = os.path.dirname(path)
        while is_inside(parent, layout.write) and parent != "/":
            if not is_inside(parent, protected):
                mounts[parent] = ["--bind", parent, parent]
            parent = os.path.dirname(parent)
    for path in protected:
        mounts[path] = ["--ro-bind-try", path, path]
    return mounts


def _intermediate_folders(mounts: Mounts, own_folders: dict[str, str]) -> list[str]:
    """Return the folders directly inside /tmp or a cache that exist only to hold other mount points.

    They are made read-only. A write beside a workspace in /tmp then fails as it would anywhere else, and
    one process cannot leave a link on the way to the next process's mount points.
    """
    intermediates = set()
    for folder, source in own_folders.items():
        start = f"{folder}/"
        below = [path.removeprefix(start) for path in mounts if path.startswith(start)]
        for name in {path.partition("/")[0] for path in below}:
            if os.path.islink(os.path.join(source, name)):
                os.remove(os.path.join(source, name))
            intermediates.add(start + name)
    return sorted(path for path in intermediates if path not in mounts or mounts[path][0] == "--dir")


def _unreadable_mount(path: str) -> list[str]:
    """Return a mount that cannot be opened. If the path vanished or seemed empty, git could commit that."""
    if os.path.isdir(path):
        return ["--perms", "0", "--tmpfs", path, "--remount-ro", path]
    return ["--ro-bind", "/dev/null", path]


@cache
def _system_mounts() -> list[str]:
    arguments = []
    for path in SYSTEM:
        if os.path.islink(path):
            arguments += ["--symlink", os.readlink(path), path]
        elif os.path.exists(path):
            arguments += ["--ro-bind", path, path]
    return arguments
