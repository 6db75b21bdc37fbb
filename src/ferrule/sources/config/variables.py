"""`${VAR}` and `${VAR:-default}` in config files."""

import os
import re
from collections.abc import Mapping
from typing import Any

from ferrule.core.data import map_strings, to_text
from ferrule.core.errors import SetupError
from ferrule.core.masking import is_secret_name, secret

_REFERENCE = re.compile(r"\$(\$?)\{(?:env:)?((?:input:[\w.-]+)|[A-Za-z_]\w*|/)(?::-([^{}]*))?\}")


class Variables:
    def __init__(self) -> None:
        self.used: set[str] = set()
        """The environment variables that were looked up."""

    def expand(self, data: Any, given: Mapping[str, str] | None = None) -> Any:
        """Fill in each string of JSON data, in one pass. `given` comes before the environment."""
        given, missing = given or {}, set()

        def value_of(match: re.Match[str]) -> str:
            escape, name, default = match.groups()
            if escape:
                return match[0][1:]
            value = given[name] if name in given else self._from_environment(name)
            if value is None and default is None:
                missing.add(environment_name(name))
            return value or default or ""

        expanded = map_strings(lambda text: _REFERENCE.sub(value_of, text), data)
        if missing:
            raise SetupError(f"It needs {' and '.join(sorted(missing))} to be set in the environment.")
        return expanded

    def note(self, data: Any) -> None:
        """Count as used the variables of data that is filled in elsewhere."""
        self.used.update(match[2] for match in _REFERENCE.finditer(to_text(data)))

    def _from_environment(self, name: str) -> str | None:
        name = environment_name(name)
        self.used.add(name)
        value = os.environ.get(name)
        # Any value may be a secret, but to mask a folder or a short word would only garble messages.
        if value and (is_secret_name(name) or (len(value) >= 8 and not os.path.exists(value))):
            secret(value)
        return value


def environment_name(name: str) -> str:
    """VS Code prompts for `${input:api-key}`. Here it is the variable API_KEY."""
    return re.sub(r"\W", "_", name.removeprefix("input:")).upper() if name.startswith("input:") else name
