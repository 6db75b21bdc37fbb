"""This module reads JSON, YAML and TOML files, as people save them, into plain JSON data."""

import json
import os
import re
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from ferrule.core.data import MAX_NESTING, nests_too_deep
from ferrule.core.errors import SetupError
from ferrule.system.disk import replace_file

# Each pattern skips strings first. An unclosed string or comment ends the search, which keeps it linear.
_STRING = r'("(?:[^"\\]++|\\.)*+"?)'
_COMMENT = re.compile(_STRING + r"|//[^\r\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*+[]}])", re.DOTALL)
_NOT_A_NUMBER = re.compile(_STRING + r"|NaN|Infinity", re.DOTALL)
_LOOK_ALIKE = re.compile("[\u00a0\u2002-\u200b\u201c\u201d\u202f\u3000\ufeff]")


def read_document(path: Path) -> Any:
    return parse_document(read_bytes(path), str(path))


def read_text(path: Path) -> str:
    return _decode(read_bytes(path), str(path))


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from None


def _decode(data: bytes, name: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{name} cannot be read: line {line} is not UTF-8. Save it as UTF-8.") from None


def parse_document(data: bytes, name: str) -> Any:
    """Parse a file's bytes into JSON data. The name's suffix selects the syntax.

    With an unknown suffix, text that starts with `{` is read as JSON, and any other text as YAML.
    """
    suffix = Path(name).suffix.lower()
    text = _decode(data, name)
    try:
        if suffix == ".toml":
            document = _parse_toml(text)
        elif suffix in (".json", ".jsonc") or (suffix not in (".yaml", ".yml") and re.match(r"\s*\{", text)):
            document = _parse_json(text)
        else:
            return parse_yaml(text)
        if nests_too_deep(document):
            raise RecursionError
    except RecursionError:
        raise SetupError(f"{name} cannot be read: it nests more than {MAX_NESTING} deep.") from None
    except ValueError as error:
        raise SetupError(f"{name} cannot be read: {error}{_hint_for(text, str(error))}") from None
    return document


def _hint_for(text: str, error: str) -> str:
    """Return a hint about a pasting artifact that may explain a syntax error, such as a no-break space."""
    import unicodedata

    if text.lstrip().startswith("```"):
        return ". It starts with Markdown's ```: remove that line, and the one that closes it."
    found = re.search(r"\bline (\d+)", error)
    if not found:
        return ""
    lines = text.split("\n")
    last = min(int(found[1]), len(lines))
    for number in range(last, max(last - 2, 0), -1):
        line = lines[number - 1]
        if look_alike := _LOOK_ALIKE.search(line):
            return f". Line {number} has a {unicodedata.name(look_alike[0])}: type it again."
        if error.startswith("line ") and re.match(r" *\t", line):  # Only YAML's errors start with "line".
            return f". Line {number} is indented with a tab, and YAML takes only spaces."
    return ""


def parse_yaml(text: str) -> Any:
    """Parse YAML 1.2 into JSON data. Raises `ValueError`."""
    from ferrule.sources.yaml_data import yaml_data

    return yaml_data(text)


def without_comments(text: str) -> str:
    """Return JSON text with its comments replaced by spaces, so that all positions stay the same."""
    return _COMMENT.sub(lambda match: match[1] or re.sub(r"[^\r\n]", " ", match[0]), text)


def without_trailing_commas(text: str) -> str:
    return _TRAILING_COMMA.sub(lambda match: match[1] or " ", text)


def write_document(path: Path, data: bytes) -> None:
    """Replace a file's contents, and keep any symlink to it. Only its owner can read a new file."""
    try:
        replace_file(os.path.realpath(path), data, new_mode=0o600, durable=True)
    except OSError as error:
        raise SetupError(f"{path} cannot be written: {error.strerror}.") from None


def _parse_json(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        # A JSON5 parser is not used, because it would quietly drop the backslash of "C:\Users".
        text = without_trailing_commas(without_comments(text))
    if not text.strip():
        return None
    # The `json` module is used because its errors name the line. It also accepts the lone surrogate that
    # JavaScript leaves when it cuts an emoji in half, which becomes a question mark here.
    document = json.loads(text, parse_constant=lambda word: _refuse_constant(word, text))
    written = json.dumps(document, ensure_ascii=False, allow_nan=False)
    return msgspec.json.decode(written.encode(errors="replace"))


def _refuse_constant(word: str, text: str) -> NoReturn:
    """Raise `ValueError` for NaN or Infinity, which Python writes but JSON does not have."""
    position = next(match.start() for match in _NOT_A_NUMBER.finditer(text) if not match[1])
    raise json.JSONDecodeError(f"{word} is not a JSON number", text, position)


def _parse_toml(text: str) -> Any:
    import tomllib

    return msgspec.to_builtins(tomllib.loads(text))
