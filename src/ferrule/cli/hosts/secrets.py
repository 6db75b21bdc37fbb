"""This module moves whatever may be secret out of a server's table, so that the table can be shared.

A password can be any word, so no pattern finds them all. A value therefore stays in the table only if it
is known to be public: a flag, a path, the package that a launcher runs, or the host of a URL.
"""

import os
import re
from itertools import count
from pathlib import Path, PureWindowsPath

from ferrule.core.data import Json
from ferrule.core.errors import SetupError
from ferrule.core.masking import is_secret_name, may_hold_credential
from ferrule.sources.config.variables import REFERENCE, read_env_file
from ferrule.sources.documents import read_text, write_document
from ferrule.sources.source import path_from

_LAUNCHERS = re.compile(r"npx|npm|pnpm|yarn|bunx?|deno|node|uvx?|pipx|python[\d.]*|docker|podman|cmd")
_LAUNCHER_COMMANDS = {"run", "exec", "dlx", "tool", "x", "/c"}
_LAUNCHER_OPTIONS_WITH_VALUE = {
    *("--from", "--with", "--python", "--directory", "--project", "--package", "-p"),
    *("-e", "--env", "--env-file", "-v", "--volume", "--name", "--network", "--pull", "--platform"),
}
_PACKAGE = re.compile(r"[@\w./~][\w./~\[\]-]*(?:(?:[@:]|==)[\w./^~-]+)?")
# A longer word after one dash may have a value attached, as in `-psecret`.
_FLAG = re.compile(r"--[A-Za-z][\w.-]*|-[A-Za-z]{1,3}")
_ASSIGNMENT = re.compile(r"(--[A-Za-z][\w.-]*|[A-Z][A-Z\d_]*)=([^=].*)", re.DOTALL)
_AUTH_SCHEME_OR_PUNCTUATION = re.compile(r"(?:Bearer|Basic|Token) |[\s:/]*", re.IGNORECASE)
_TRIVIAL = re.compile(r".{0,3}|true|false", re.IGNORECASE)
_RELATIVE_PATH = re.compile(r"(?:~|\.\.?|\$\{workspaceFolder\})[/\\]\S*")
_URL = re.compile(r"([\w+]+://[\w.-]*(?::\d*)?(?:/|$))([^@]*)")
_ENV_FILE_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r"})
_SHORT_SEGMENTS = re.compile(r"(?:\w{0,3}/)*\w{0,3}")


class Secrets:
    """Secrets replaces values with variables, and keeps the values in an env file."""

    def __init__(self, file: Path, referenced: set[str]) -> None:
        self.file = file
        self._saved = read_env_file(file) if file.exists() else {}
        self.values = dict(self._saved)
        self._reserved = referenced - self._saved.keys()
        """The variables that the configs read from the environment, which the file must not shadow."""

    @property
    def new_names(self) -> list[str]:
        return [name for name in self.values if name not in self._saved]

    def take_from(self, server: str, table: Json) -> Json:
        """Return the table with a variable in place of each value that may be secret."""
        table = dict(table)
        folder = Path(path_from(Path(), table.get("cwd", "").replace("${workspaceFolder}", ".")))
        for key, prefix in (("env", ""), ("headers", f"{server}_")):
            if key in table:
                table[key] = {
                    name: self._public_value(name, value, prefix + name, folder)
                    for name, value in table[key].items()
                }
        if "command" in table:
            table["command"] = self._public_command(server, table["command"], folder)
        if "url" in table:
            table["url"] = self._public_value("url", table["url"], f"{server}_url", folder)
        if client_secret := table.get("oauth", {}).get("client_secret"):
            value = self._public_value("client_secret", str(client_secret), f"{server}_client_secret", folder)
            table["oauth"] = table["oauth"] | {"client_secret": value}
        return table

    def save(self) -> None:
        if not self.new_names:
            return
        text = ""
        if self.file.exists():
            text = read_text(self.file)
            try:
                self.file.chmod(0o600)  # The file that replaces it takes its mode.
            except OSError as error:
                raise SetupError(f"{self.file} cannot be made private: {error.strerror}.") from None
        for name in self.new_names:
            text += f'\n{name}="{self.values[name].translate(_ENV_FILE_ESCAPES)}"\n'
        write_document(self.file, text.encode())

    def _public_command(self, server: str, words: list[str], folder: Path) -> list[str]:
        launch_length = _launch_length(words)
        public = []
        flag = ""
        for position, word in enumerate(words):
            names_program = position < launch_length and _PACKAGE.fullmatch(word)
            if _FLAG.fullmatch(word) and (word.startswith("--") or not is_secret_name(flag)):
                public.append(word)
                flag = word
                continue
            if names_program and not is_secret_name(flag):
                public.append(word)
            elif not is_secret_name(flag) and (assignment := _ASSIGNMENT.fullmatch(word)):
                name, value = assignment.groups()
                public.append(f"{name}={self._public_value(name, value, f'{server}_{name}', folder)}")
            else:
                label = flag if flag.startswith("--") else "argument"
                public.append(self._public_value(flag, word, f"{server}_{label}", folder))
            flag = ""
        return public

    def _public_value(self, name: str, value: str, variable: str, folder: Path) -> str:
        """Return a value with a variable in place of the part that is not known to be public."""
        text = _literal_text(value)
        if _AUTH_SCHEME_OR_PUNCTUATION.fullmatch(text):
            return value
        if is_secret_name(name):
            return self._reference_to(variable, value)
        if (
            _TRIVIAL.fullmatch(text)
            or _RELATIVE_PATH.fullmatch(value)
            or os.path.exists(path_from(folder, value))
        ):
            return value
        url = _URL.fullmatch(text)
        if url is None or may_hold_credential(url[1]):  # Some services put a key in the host's name.
            return self._reference_to(variable, value)
        origin, rest = url.groups()
        if _SHORT_SEGMENTS.fullmatch(rest):  # These are paths such as /mcp and /api/v1.
            return value
        if value.startswith(origin):
            return origin + self._reference_to(f"{variable}_path", value.removeprefix(origin))
        return self._reference_to(variable, value)

    def _reference_to(self, wanted_name: str, value: str) -> str:
        """Return a reference to a variable that has this value, and that nothing else uses."""
        stem = re.sub(r"[^A-Z0-9]+", "_", wanted_name.upper()).strip("_")
        if not stem[:1].isalpha():
            stem = f"SECRET_{stem}"
        name = stem
        numbers = count(2)
        while name in self._reserved or self.values.get(name, value) != value:
            name = f"{stem}_{next(numbers)}"
        self.values[name] = value
        return f"${{{name}}}"


def _launch_length(words: list[str]) -> int:
    """Return how many words of a command say what to run, as `npx -y notes` does. The rest are arguments."""
    if not _is_launcher(words[0]):
        return 1
    for position in range(1, len(words)):
        previous, word = words[position - 1], words[position]
        is_option = word.startswith("--") or _FLAG.fullmatch(word) or previous in _LAUNCHER_OPTIONS_WITH_VALUE
        is_inner_launcher = previous in _LAUNCHER_COMMANDS and "/" not in word and _is_launcher(word)
        if not (is_option or is_inner_launcher or word in _LAUNCHER_COMMANDS):
            return position + 1
    return len(words)


def _is_launcher(word: str) -> bool:
    program = PureWindowsPath(word).name.lower()  # This class accepts both kinds of slash.
    return bool(_LAUNCHERS.fullmatch(program.removesuffix(".exe").removesuffix(".cmd")))


def _literal_text(value: str) -> str:
    """Return the text that a value spells out, which includes the defaults of its variables."""

    def text_of(reference: re.Match[str]) -> str:
        escape, name, default = reference.groups()
        if escape:
            return reference[0]
        return "" if default in (None, f"${name}") else str(default)

    return REFERENCE.sub(text_of, value)
