"""This module is the back end for macOS. It turns a `Layout` into settings for Anthropic's `srt`.

srt has its own proxy. It cannot mount one file over another, so the process gets a different home folder,
which holds the replacement files and links to its caches.
"""

import json
import os
import sys
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path

from ferrule.system.disk import replace_file
from ferrule.system.sandbox.layout import Layout, home_folder, is_inside
from ferrule.system.sandbox.programs import SYSTEM, program_files
from ferrule.system.sandbox.scratch import file_containing, scratch_folder
from ferrule.system.sandbox.table import Host, SandboxError

# macOS keeps its libraries in many places, so there only the folders with people's files are denied.
_MACOS_DATA = ("/Users", "/Volumes", "/private/tmp", "/private/var/folders", "/private/var/root")
_SHARED_BY_SRT = ("/tmp/claude", "/private/tmp/claude")  # By default every process under srt can write here.


def prefix(program: str, layout: Layout, hosts: Sequence[Host]) -> list[str]:
    """Return the arguments that go before a command."""
    if any(host.name == "*" for host in hosts):
        raise SandboxError("srt cannot allow every host, so list them")
    home = _create_home(layout)
    denied = [*_MACOS_DATA, home_folder()] if sys.platform == "darwin" else ["/"]
    writable = [*layout.write, layout.temporary, layout.caches]
    readable = [*SYSTEM, *program_files([program], layout.cwd), home, *layout.read, *writable]
    hidden = [path for path in [*layout.hidden, *layout.replacements] if is_inside(path, readable)]
    settings = {
        "network": {"allowedDomains": [str(host) for host in hosts], "deniedDomains": []},
        "filesystem": {
            "denyRead": _literal_paths([*denied, *hidden]),
            "allowRead": _literal_paths(readable),
            "allowWrite": _literal_paths(writable),
            "denyWrite": _literal_paths([*layout.protected, *hidden, *_SHARED_BY_SRT]),
        },
    }
    variables = [f"HOME={home}", f"TMPDIR={layout.temporary}"]
    if any(host.is_loopback for host in hosts):
        variables += ["NO_PROXY=", "no_proxy="]
    settings_file = file_containing(json.dumps(settings).encode())
    arguments = [program, "--settings", settings_file, "--", "/usr/bin/env", *variables]
    if sys.platform == "linux":  # There srt puts its proxy's socket in TMPDIR, where the process must see it.
        return ["/usr/bin/env", f"TMPDIR={home}", *arguments]
    return arguments


def _create_home(layout: Layout) -> str:
    real_home = home_folder()
    files = {path: data for path, data in layout.replacements.items() if is_inside(path, [real_home])}
    key = sha256(repr((layout.caches, files)).encode()).hexdigest()[:16]
    home = Path(scratch_folder(), f"home-{key}")
    caches = layout.cache_folders()
    for name, cache in caches.items():
        link = home / name
        if not link.is_symlink():
            os.makedirs(cache, exist_ok=True)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(cache)
    for path, data in files.items():
        name = os.path.relpath(path, real_home)
        if not is_inside(name, caches):  # The process can write to a cache, and may have left a link there.
            replace_file(str(home / name), data)
    return str(home)


def _literal_paths(paths: Sequence[str]) -> list[dict[str, object]]:
    """Return paths in the form that srt does not read as globs."""
    return [{"path": path, "literal": True} for path in paths]
