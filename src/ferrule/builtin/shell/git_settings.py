"""What a command gets of the user's own git config. The rest may hold tokens, and stays out."""

import os
import re
import subprocess
from pathlib import Path

from ferrule.builtin.shell.toolchains import trusted_program
from ferrule.workspace.sensitive import looks_secret

# Without these, git would take unchanged files for changed, and commit them in another form.
_CARRIED = re.compile(r"user\.(name|email)|core\.(autocrlf|eol|safecrlf)|filter\.lfs\.\w+")
_FILES = {"core.excludesfile": "ignore", "core.attributesfile": "attributes"}


class GitSettings:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._entries = _entries(root)

    def environment(self) -> dict[str, str]:
        carried = {key: value for _, key, value in self._entries if _CARRIED.fullmatch(key)}
        variables = {"GIT_CONFIG_COUNT": str(len(carried))} if carried else {}
        for number, (key, value) in enumerate(carried.items()):
            variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
        return variables

    def stand_ins(self) -> dict[str, str]:
        """The user's files of ignored names and of attributes, by where git looks in an empty home."""
        home = Path(os.path.abspath(os.path.expanduser("~")))
        usual = Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "git")
        # A repository's own config must not choose which file from outside is shown.
        named = {key: os.path.expanduser(value) for scope, key, value in self._entries if scope == "global"}
        files = {
            home / ".config/git" / name: named.get(key, str(usual / name)) for key, name in _FILES.items()
        }
        return {
            str(place): file
            for place, file in files.items()
            if _may_show(file) and self._root not in place.parents
        }


def _may_show(file: str) -> bool:
    return os.path.isabs(file) and os.path.isfile(file) and not looks_secret(os.path.realpath(file))


def _entries(root: Path) -> list[tuple[str, str, str]]:
    """The scope, key and value of each setting, with the one that holds last."""
    if not (git := trusted_program("git")):
        return []
    words = [git, "config", "--list", "--show-scope", "-z"]
    listed = subprocess.run(words, cwd=root, stdin=subprocess.DEVNULL, capture_output=True, timeout=10).stdout
    return re.findall(r"(\w+)\0([^\n\0]+)(?:\n([^\0]*))?\0", os.fsdecode(listed))
