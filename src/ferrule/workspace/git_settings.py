"""This module copies a few of the user's git settings for a confined process. The rest may hold tokens."""

import json
import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from ferrule.system.sandbox.layout import home_folder
from ferrule.system.sandbox.programs import trusted_program
from ferrule.workspace.sensitive import looks_secret

# Without the line-end and LFS settings, git would see unchanged files as changed, and commit them altered.
_COPIED_KEYS = re.compile(
    r"user\.(name|email)|core\.(autocrlf|eol|safecrlf)|filter\.lfs\.\w+|init\.defaultbranch"
)
_FILES = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}


def git_files(repository: str, hidden: Iterable[str]) -> dict[str, bytes]:
    """Return the user's config, ignore and attributes files, keyed by the paths at which git looks.

    The `hidden` paths are ignored too, since `git add -A` stops at a file that it cannot open.
    """
    # A repository's own config must not choose which outside file is copied.
    settings = {key: value for scope, key, value in _list_settings(repository) if scope == "global"}
    folder = Path(home_folder(), ".config/git")
    users_folder = Path(os.environ.get("XDG_CONFIG_HOME") or folder.parent, "git")
    files = {}
    for key, name in _FILES.items():
        source = os.path.expanduser(settings.get(key, users_folder / name))
        files[str(folder / name)] = _read_unless_secret(source)
    files[str(folder / "ignore")] += b"".join(_ignore_line(Path(path)) for path in hidden)
    lines = [_config_lines(key, value) for key, value in settings.items() if _COPIED_KEYS.fullmatch(key)]
    files[os.path.join(home_folder(), ".gitconfig")] = os.fsencode("".join(lines))
    return {path: data for path, data in files.items() if data}


def _config_lines(key: str, value: str) -> str:
    *section, name = key.split(".")
    header = " ".join([section[0], *map(json.dumps, section[1:])])
    text = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'[{header}]\n\t{name} = "{text}"\n'


def _read_unless_secret(file: str) -> bytes:
    if os.path.isabs(file) and os.path.isfile(file) and not looks_secret(os.path.realpath(file)):
        return Path(file).read_bytes()
    return b""


def _ignore_line(path: Path) -> bytes:
    """Return the line of an ignore file that matches exactly one path of a repository."""
    for work_tree in path.parents:
        if os.path.lexists(work_tree / ".git"):
            pattern = re.sub(r"[][*?\\ ]", r"\\\g<0>", str(path.relative_to(work_tree))).replace("\n", "?")
            return os.fsencode(f"\n/{pattern}")
    return b""


def _list_settings(root: str) -> list[tuple[str, str, str]]:
    """Return the scope, key and value of each setting. Later ones override earlier ones."""
    git = trusted_program("git")
    if not git:
        return []
    command = [git, "config", "--list", "--show-scope", "-z"]
    done = subprocess.run(command, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
    return re.findall(r"(\w+)\0([^\n\0]+)(?:\n([^\0]*))?\0", os.fsdecode(done.stdout))
