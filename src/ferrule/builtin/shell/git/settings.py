"""What a command gets of the user's own git config. The rest may hold tokens, and stays out."""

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


class GitSettings:
    def __init__(self, root: str) -> None:
        self._entries = _entries(root)

    def environment(self) -> dict[str, str]:
        carried = {key: value for _, key, value in self._entries if _CARRIED.fullmatch(key)}
        variables = {"GIT_CONFIG_COUNT": str(len(carried)), "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}
        for number, (key, value) in enumerate(carried.items()):
            variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        return variables

    def stand_ins(self, hidden: Iterable[str]) -> dict[str, bytes]:
        """Return the user's files of ignored names and of attributes, by where git looks in the home.

        The `hidden` paths are ignored too, since `git add -A` stops at a file that it cannot open.
        """
        folder = Path(home_folder(), ".config/git")
        usual = Path(os.environ.get("XDG_CONFIG_HOME") or folder.parent, "git")
        # A repository's own config must not choose which file from outside is shown.
        named = {key: os.path.expanduser(value) for scope, key, value in self._entries if scope == "global"}
        texts = {name: _read(named.get(key, str(usual / name))) for key, name in _FILES.items()}
        for path in hidden:
            texts["ignore"] += _ignore_line(Path(path))
        return {str(folder / name): text for name, text in texts.items() if text}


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
