"""The back end for macOS: a `View` as the settings of `srt`, Anthropic's sandbox runtime.

srt brings its own proxy. It cannot put one file in the place of another, so the process gets another
home, which holds the stand-ins and links to its caches.
"""

import json
import os
import sys
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from ferrule.system.disk import replace_file
from ferrule.system.sandbox.programs import SYSTEM, program_files
from ferrule.system.sandbox.table import Host, SandboxError
from ferrule.system.sandbox.view import View, cache_names, home_folder, is_inside, private_folder, stored

# macOS keeps its libraries in many places, so there the folders that hold people's files are closed.
_MACOS_DATA = ("/Users", "/Volumes", "/private/tmp", "/private/var/folders", "/private/var/root")


def wrap(program: str, view: View, hosts: Sequence[Host]) -> list[str]:
    """Return the words to put before a command."""
    if any(host.name == "*" for host in hosts):
        raise SandboxError("srt cannot allow every host, so list them")
    home = _home(view)
    closed = [*_MACOS_DATA, home_folder()] if sys.platform == "darwin" else ["/"]
    writable = [*view.write, view.temporary, view.caches]
    readable = [*SYSTEM, *program_files([program], view.cwd), home, *view.read, *writable]
    replaced = [path for path in view.stand_ins if is_inside(path, readable)]
    hidden = [path for path in [*view.hidden, *replaced] if is_inside(path, readable)]
    settings = {
        "network": {"allowedDomains": [str(host) for host in hosts], "deniedDomains": []},
        "filesystem": {
            "denyRead": _literal([*closed, *hidden]),
            "allowRead": _literal(readable),
            "allowWrite": _literal(writable),
            # Every process under srt could otherwise write to the last two.
            "denyWrite": _literal([*view.protected, *hidden, "/tmp/claude", "/private/tmp/claude"]),
        },
    }
    variables = [f"HOME={home}", f"TMPDIR={view.temporary}"]
    if any(host.is_loopback for host in hosts):
        variables += ["NO_PROXY=", "no_proxy="]
    words = [program, "--settings", stored(json.dumps(settings).encode()), "--", "/usr/bin/env", *variables]
    if sys.platform == "linux":  # There srt puts its proxy's socket in TMPDIR, where the process must see it.
        return ["/usr/bin/env", f"TMPDIR={home}", *words]
    return words


def _home(view: View) -> str:
    real_home = home_folder()
    files = {path: data for path, data in view.stand_ins.items() if is_inside(path, [real_home])}
    home = Path(private_folder(), "home-" + sha256(repr((view.caches, files)).encode()).hexdigest()[:16])
    for name in cache_names():
        cache = Path(view.caches, name.replace("/", "-"))
        if not (home / name).is_symlink():
            cache.mkdir(parents=True, exist_ok=True)
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).symlink_to(cache)
    for path, data in files.items():
        name = os.path.relpath(path, real_home)
        if not is_inside(name, cache_names()):  # The process can write there, and could have left a link.
            replace_file(str(home / name), data)
    return str(home)


def _literal(paths: Sequence[str]) -> list[dict[str, object]]:
    """srt would read a bare path as a glob."""
    return [{"path": path, "literal": True} for path in paths]
