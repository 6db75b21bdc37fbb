"""The back end for Linux: a `View` as bubblewrap's mounts."""

import os
import subprocess
from functools import cache

from ferrule.system.sandbox.programs import SYSTEM
from ferrule.system.sandbox.table import SandboxError
from ferrule.system.sandbox.view import View, cache_names, home_folder, is_inside, outermost, stored

MAX_WORDS = 8900  # bubblewrap takes 9,000.
_ISOLATION = ("--unshare-all", "--cap-drop", "ALL", "--die-with-parent", "--proc", "/proc", "--dev", "/dev")

Mounts = dict[str, list[str]]
"""By the path inside the sandbox, the words that put something there."""


def problem(*command: str) -> str:
    """Return why bubblewrap, started by some words, cannot confine a process here, or nothing."""
    trial = [*command, *_ISOLATION, *_system(), "/bin/sh", "-c", ":"]
    try:
        done = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"bubblewrap does not work: {error}"
    if done.returncode:
        return f"bubblewrap does not work: {done.stderr.decode(errors='replace').strip()}"
    return ""


def wrap(program: str, view: View, shares_network: bool) -> list[str]:
    """Return the words to put before a command. With `shares_network`, it keeps the network it starts in."""
    scratch = _scratch(view)
    mounts: Mounts = {path: ["--bind", source, path] for path, source in scratch.items()}
    mounts |= _granted(view)
    mounts |= {path: ["--ro-bind", stored(data), path] for path, data in view.stand_ins.items()}
    closed = outermost(path for path in view.hidden if os.path.exists(path))
    mounts = {path: words for path, words in mounts.items() if not is_inside(path, closed)}
    mounts |= {path: _mask(path) for path in closed}
    if not is_inside(view.cwd, [*view.read, *view.write, *SYSTEM]):
        mounts.setdefault(view.cwd, ["--dir", view.cwd])
    frames = _frames(mounts, scratch)
    mounts |= {path: ["--tmpfs", path] for path in frames}

    words = [program, *_ISOLATION, *_system()]
    if shares_network:
        words.append("--share-net")
    for path in sorted(mounts):  # A folder sorts before what it holds, and later mounts cover earlier ones.
        words += mounts[path]
    for path in [*frames, "/"]:
        words += ["--remount-ro", path]
    if len(words) > MAX_WORDS:
        raise SandboxError(
            "there are too many secret, denied or protected paths to confine a process. "
            "Give it a smaller folder, or have rules name folders in place of their files"
        )
    return [*words, "--setenv", "TMPDIR", "/tmp", "--chdir", view.cwd, "--"]


def _scratch(view: View) -> dict[str, str]:
    """Return the writable folders that are the sandbox's own, by where it sees them."""
    home = home_folder()
    scratch = {"/tmp": view.temporary}
    scratch |= {
        os.path.join(home, name): os.path.join(view.caches, name.replace("/", "-")) for name in cache_names()
    }
    taken = [*view.read, *view.write, *SYSTEM]
    scratch = {path: source for path, source in scratch.items() if not is_inside(path, taken)}
    for source in scratch.values():
        if not os.path.lexists(source):
            os.makedirs(source, exist_ok=True)
        elif os.path.islink(source):
            raise SandboxError(f"its cache {source} is a link. Delete it")
    return scratch


def _granted(view: View) -> Mounts:
    mounts = {path: ["--ro-bind-try", path, path] for path in view.read if not is_inside(path, view.write)}
    mounts |= {path: ["--bind", path, path] for path in view.write}
    protected = outermost(path for path in view.protected if is_inside(path, view.write))
    # A mount point cannot be renamed. Otherwise `mv .git old` would make room for a new .git/hooks.
    for path in [*protected, *view.hidden, *view.stand_ins]:
        parent = os.path.dirname(path)
        while is_inside(parent, view.write) and parent != "/":
            if not is_inside(parent, protected):
                mounts[parent] = ["--bind", parent, parent]
            parent = os.path.dirname(parent)
    return mounts | {path: ["--ro-bind-try", path, path] for path in protected}


def _frames(mounts: Mounts, scratch: dict[str, str]) -> list[str]:
    """Return the folders, at the top of a scratch folder, that only lead to other mounts.

    Each is made read-only. A write beside a workspace in /tmp then fails as it would anywhere else, and
    no process can leave a link on the way to the mount points of the next.
    """
    frames = set()
    for folder, source in scratch.items():
        prefix = f"{folder}/"
        below = [path.removeprefix(prefix) for path in mounts if path.startswith(prefix)]
        for name in {path.partition("/")[0] for path in below}:
            if os.path.islink(os.path.join(source, name)):
                os.remove(os.path.join(source, name))
            frames.add(f"{folder}/{name}")
    return sorted(path for path in frames if path not in mounts or mounts[path][0] == "--dir")


def _mask(path: str) -> list[str]:
    """The path stays in place and refuses to open. If it vanished or seemed empty, git could commit that."""
    if os.path.isdir(path):
        return ["--perms", "0", "--tmpfs", path, "--remount-ro", path]
    return ["--ro-bind", "/dev/null", path]


@cache
def _system() -> list[str]:
    words = []
    for path in SYSTEM:
        if os.path.islink(path):
            words += ["--symlink", os.readlink(path), path]
        elif os.path.exists(path):
            words += ["--ro-bind", path, path]
    return words
