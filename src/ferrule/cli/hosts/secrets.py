"""This module moves the secrets out of a server's table, so that the table can be shared."""

import json
import os
import re
from itertools import count, pairwise
from pathlib import Path

from ferrule.core.data import Json
from ferrule.core.masking import is_secret_name, mask
from ferrule.sources.config.variables import REFERENCE, read_env_file
from ferrule.sources.documents import read_text, write_document

# A token is a long run of mixed letters and digits, a UUID, or text with a vendor's prefix.
_TOKEN = re.compile(
    r"(?<![a-z0-9])(?=[a-z]*+[0-9])(?=[0-9]*+[a-z])[a-z0-9]{16}"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
    r"|(?<![\w/@-])(?:sk|pk|gh[opsu]|github_pat|glpat|xox[a-z])[-_][\w-]{8}",
    re.IGNORECASE,
)
_NO_SECRET = re.compile(r"(?:(?:Bearer|Basic|Token) )?\W*", re.IGNORECASE)
_PLACE = re.compile(r"~|\.{0,2}[/\\]|[A-Za-z]:[/\\]|https?://[^?]*$")
_ASSIGNMENT = re.compile(r"((?:--?[\w-]+=)?([\w.-]+)(?:=|: ?(?!//)))(.+)", re.DOTALL)


class Secrets:
    """Secrets moves values into an env file. It errs towards secrecy, which costs only a variable."""

    def __init__(self, file: Path, reserved: set[str]) -> None:
        self.file = file
        self._saved = read_env_file(file) if file.exists() else {}
        self.values = dict(self._saved)
        self._reserved = reserved
        """The variables that the configs read from the environment, which the file must not shadow."""

    @property
    def new_names(self) -> list[str]:
        return [name for name in self.values if name not in self._saved]

    def take_from(self, server: str, table: Json) -> Json:
        """Return the table with a variable in place of each value that may be secret."""
        table = dict(table)
        for key in table.keys() & {"env", "headers"}:
            table[key] = {name: self._setting(server, key, name, value) for name, value in table[key].items()}
        if "command" in table:
            words = pairwise(["", *table["command"]])
            table["command"] = [self._argument(server, before, word) for before, word in words]
        if "url" in table and _holds_credential(table["url"]):
            table["url"] = self._variable(f"{server}_url", table["url"])
        if client_secret := table.get("oauth", {}).get("client_secret"):
            variable = self._setting(server, "oauth", "client_secret", str(client_secret))
            table["oauth"] = table["oauth"] | {"client_secret": variable}
        return table

    def save(self) -> None:
        text = read_text(self.file) if self._saved else ""
        for name in self.new_names:
            text += f"\n{name}={json.dumps(self.values[name], ensure_ascii=False)}\n"
        if self.new_names:
            write_document(self.file, text.encode())

    def _setting(self, server: str, place: str, name: str, value: str) -> str:
        text = _literal_text(value)
        is_plain = len(text) < 8 or bool(_PLACE.match(text))
        if _NO_SECRET.fullmatch(text) or (
            is_plain and not is_secret_name(name) and not _holds_credential(value)
        ):
            return value
        return self._variable(name if place == "env" else f"{server}_{name}", value)

    def _argument(self, server: str, before: str, word: str) -> str:
        if _NO_SECRET.fullmatch(_literal_text(word)):
            return word
        is_flags_value = before.startswith("-") and "=" not in before and not word.startswith("--")
        if is_flags_value and is_secret_name(before):
            return self._variable(f"{server}_{before}", word)
        if (assignment := _ASSIGNMENT.fullmatch(word)) and is_secret_name(assignment[2]):
            return assignment[1] + self._setting(server, "command", assignment[2], assignment[3])
        # A word may be a whole command line, such as the one after `sh -c`.
        names = re.findall(r"(?<![\w-])(?:--[\w-]++(?=\s)|[\w-]++(?=\"?[=:]))", _literal_text(word))
        if _holds_credential(word) or any(map(is_secret_name, names)):
            return self._variable(f"{server}_argument", word)
        return word

    def _variable(self, wanted: str, value: str) -> str:
        """Return a reference to a variable that has this value, and that nothing else uses."""
        stem = re.sub(r"[^A-Z0-9]+", "_", wanted.upper()).strip("_")
        if not stem[:1].isalpha():
            stem = f"SECRET_{stem}"
        name, numbers = stem, count(2)
        while name in self._reserved or self.values.setdefault(name, value) != value:
            name = f"{stem}_{next(numbers)}"
        return f"${{{name}}}"


def _literal_text(value: str) -> str:
    """Return the literal text of a value, without its variable references."""

    def own_text(reference: re.Match[str]) -> str:
        escape, name, default = reference.groups()
        if escape:
            return reference[0]
        return "" if default in (None, f"${name}") else str(default)

    return REFERENCE.sub(own_text, value)


def _holds_credential(value: str) -> bool:
    text = _literal_text(value)
    if _PLACE.match(text) and os.path.exists(os.path.expanduser(text)):
        return False
    return mask(text) != text or bool(_TOKEN.search(text))
