"""This module fills in `${caller.id}` and the caller's claims in the settings of a per-caller server."""

import re
from collections.abc import Iterable, Mapping

from ferrule.core.data import scalar_text
from ferrule.core.errors import SetupError, ToolError
from ferrule.core.verdict import Caller

LISTING_CALLER = "_listing"
"""Every placeholder has this value in the instance that runs only to be listed."""

Values = Mapping[str, str]
"""Values maps each placeholder's name, such as `caller.id`, to one caller's value."""

_PLACEHOLDER = re.compile(r"\$\{(?P<name>\s*caller\.[^{}]*)\}", re.IGNORECASE)
"""This also matches the wrong case and stray spaces, so that such a slip is reported."""
_NAME = re.compile(r"caller\.(?:id|email|claims\.\S(?:.*\S)?)")
_SEPARATORS = ("/", "\\")


def placeholders_in(texts: Iterable[str]) -> list[str]:
    matches = (match for text in texts for match in _PLACEHOLDER.finditer(text))
    return sorted({match["name"] for match in matches})


def unknown_placeholders(names: Iterable[str]) -> list[str]:
    """Return an error message for each name that is not a valid placeholder."""
    problems = []
    for name in names:
        if name.startswith("caller.") and ":-" in name:
            problems.append(f"${{{name}}} cannot have a default, which different callers would share")
        elif not _NAME.fullmatch(name):
            problems.append(
                f"${{{name}}} is none of ${{caller.id}}, ${{caller.email}} and ${{caller.claims.NAME}}"
            )
    return problems


def values_of(caller: Caller, names: Iterable[str]) -> Values:
    """Return a caller's values. Raises `ToolError` if one is missing, which must never be left blank."""
    values = {}
    for name in names:
        value: object
        if name == "caller.id":
            value = caller.id
        elif name in ("caller.email", "caller.claims.email"):
            value = caller.email  # Anyone can type another's address, so only a verified one counts.
        else:
            value = caller.claims.get(name.removeprefix("caller.claims."))
        if value is None or value == "":
            raise ToolError(f"needs ${{{name}}}, which the caller {caller.id!r} does not have.")
        values[name] = scalar_text(value)
    return values


def fill_placeholders(text: str, values: Values, *, is_path: bool = False) -> str:
    """Fill in the placeholders, in one pass. Within a path, a value is always one file name."""

    def value_for(match: re.Match[str]) -> str:
        value = values[match["name"]]
        # The rest of the placeholder's word shows whether it is part of a path.
        word = text[: match.start()].rpartition(" ")[2] + text[match.end() :].partition(" ")[0]
        if is_path or any(separator in _PLACEHOLDER.sub("", word) for separator in _SEPARATORS):
            return _as_file_name(value)
        return value

    return _PLACEHOLDER.sub(value_for, text)


def without_placeholders(text: str) -> str:
    """Return a setting that is the same for all callers. Raises `SetupError` if it has a placeholder."""
    if names := placeholders_in([text]):
        raise SetupError(f"${{{names[0]}}} cannot be filled in: only an MCP server takes a caller's values.")
    return text


def fill_argument(text: str, values: Values) -> str:
    """Fill in a program's argument. Raises `ToolError` if that would make it an option."""
    argument = fill_placeholders(text, values)
    if argument.startswith("-") and not text.startswith("-"):
        raise ToolError(f"would take the caller's value {argument[:100]!r} for an option.")
    return argument


def _as_file_name(value: str) -> str:
    """Percent-encode the characters that could lead out of a folder. Different values stay different."""
    return re.sub(r"[%/\\]|^[.~]", lambda match: f"%{ord(match[0]):02X}", value)
