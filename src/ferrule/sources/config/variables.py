"""This module expands `${VAR}` and `${VAR:-default}` in config files, and reads `.env` files."""

import os
import re
from collections.abc import Mapping
from io import StringIO
from pathlib import Path
from typing import Any

from ferrule.core.data import map_strings, to_text
from ferrule.core.errors import SetupError
from ferrule.core.masking import is_secret_name, secret
from ferrule.sources.documents import read_text

REFERENCE = re.compile(r"\$(\$?)\{(?:env:)?((?:input:[\w.-]+)|[A-Za-z_]\w*|/)(?::-([^{}]*))?\}")
"""This matches `${NAME:-default}`. Its groups are an escaping second `$`, the name and the default."""


class Variables:
    """Variables fills in references, and remembers which of them came from the environment."""

    def __init__(self) -> None:
        self.used: set[str] = set()
        """The environment variables that were looked up."""

    def expand(self, data: Any, given: Mapping[str, str] | None = None) -> Any:
        """Expand the references in all strings of JSON data, in one pass. `given` beats the environment."""
        missing = set()

        def value_of(match: re.Match[str]) -> str:
            escape, name, default = match.groups()
            if escape:
                return match[0][1:]
            value = given[name] if given and name in given else self._from_environment(name)
            if value is None and default is None:
                missing.add(environment_name(name))
            return value or default or ""

        expanded = map_strings(lambda text: REFERENCE.sub(value_of, text), data)
        if missing:
            raise SetupError(f"It needs {' and '.join(sorted(missing))} to be set in the environment.")
        return expanded

    def note(self, data: Any) -> None:
        """Record the variables in `data` as used, for data that is expanded elsewhere."""
        self.used.update(match[2] for match in REFERENCE.finditer(to_text(data)))

    def _from_environment(self, name: str) -> str | None:
        name = environment_name(name)
        self.used.add(name)
        value = os.environ.get(name)
        if value and may_be_secret(name, value):
            secret(value)
        return value


def substitute(data: Any, given: Mapping[str, str]) -> Any:
    """Replace only the `given` references. Their values, like the result, are still to be expanded."""

    def value_of(match: re.Match[str]) -> str:
        escape, name, default = match.groups()
        if escape or name not in given:
            return match[0]
        return given[name] or default or ""

    return map_strings(lambda text: REFERENCE.sub(value_of, text), data)


def as_literal(text: str) -> str:
    """Return text that expands to exactly `text`."""
    return REFERENCE.sub(lambda match: "$" + match[0], text)


def may_be_secret(name: str, value: str) -> bool:
    """Return whether to mask a variable's value.

    Any value may be a secret, but masking a path or a short word would only garble messages.
    """
    return is_secret_name(name) or (len(value) >= 8 and not os.path.exists(os.path.expanduser(value)))


def workspace_variables(folder: Path) -> dict[str, str]:
    return {"workspaceFolder": str(folder), "workspaceFolderBasename": folder.name}


def environment_name(name: str) -> str:
    """Return the environment variable for a reference. VS Code's `${input:api-key}` becomes API_KEY."""
    if name.startswith("input:"):
        return re.sub(r"\W", "_", name.removeprefix("input:")).upper()
    return name


def read_env_file(path: Path) -> dict[str, str]:
    """Return the variables of a `.env` file. The error for a malformed line does not quote that line."""
    from dotenv.parser import parse_stream

    values = {}
    for binding in parse_stream(StringIO(read_text(path), newline=None)):
        if binding.error or (binding.key and re.search("[:;]", binding.key)):
            written = binding.original.string
            line = binding.original.line + written.count("\n", 0, len(written) - len(written.lstrip()))
            raise SetupError(f"{path} cannot be read: line {line} is not NAME=value.")
        if binding.key and binding.value is not None:
            values[binding.key] = binding.value
    return values
