"""What a confined process gets of the user's own git config. The rest may hold tokens, and stays out."""

import json
import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

from ferrule.system.sandbox.programs import trusted_program
from ferrule.system.sandbox.view import home_folder
from ferrule.workspace.sensitive import looks_secret

# Without these, git would take unchanged files for changed, and commit them in another form.
_CARRIED = re.compile(
    r"user\.(name|email)|core\.(autocrlf|eol|safecrlf)|filter\.lfs\.\w+|init\.defaultbranch"
)
_FILES = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}


def git_files(repository: str, hidden: Iterable[str]) -> dict[str, bytes]:
    """Return the user's config, ignored names and attributes, by where git looks for them in the home.

    The `hidden` paths are ignored too, since `git add -A` stops at a file that it cannot open.
    """
    # A repository's own config must not choose which file from outside is shown.
    settings = {key: value for scope, key, value in _entries(repository) if scope == "global"}
    folder = Path(home_folder(), ".config/git")
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or folder.parent, "git")
    files = {}
    for key, name in _FILES.items():
        files[str(folder / name)] = _read(os.path.expanduser(settings.get(key, usual / name)))
    files[str(folder / "ignore")] += b"".join(_ignore_line(Path(path)) for path in hidden)
    lines = [_config_lines(key, value) for key, value in settings.items() if _CARRIED.fullmatch(key)]
    files[os.path.join(home_folder(), ".gitconfig")] = os.fsencode("".join(lines))
    return {path: data for path, data in files.items() if data}


def _config_lines(key: str, value: str) -> str:
    *section, name = key.split(".")
    header = " ".join([section[0], *map(json.dumps, section[1:])])
    text = value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'[{header}]\n\t{name} = "{text}"\n'


def _read(file: str) -> bytes:
    if os.path.isabs(file) and os.path.isfile(file) and not looks_secret(os.path.realpath(file)):
        return Path(file).read_bytes()
    return b""


def _ignore_line(path: Path) -> bytes:
    for top in path.parents:
        if os.path.lexists(top / ".git"):
            pattern = re.sub(r"[][*?\\ ]", r"\\\g<0>", str(path.relative_to(top))).replace("\n", "?")
            return os.fsencode(f"\n/{pattern}")
    return b""


def _entries(root: str) -> list[tuple[str, str, str]]:
    """Return the scope, key and value of each setting, with the one that holds last."""
    if not (git := trusted_program("git")):
        return []
    words = [git, "config", "--list", "--show-scope", "-z"]
    listed = subprocess.run(words, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).stdout
    return re.findall(r"(\w+)\0([^\n\0]+)(?:\n([^\0]*))?\0", os.fsdecode(listed))
