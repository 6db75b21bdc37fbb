"""JSON, YAML and TOML files, as people save them."""

from pathlib import Path
from typing import Any

from ferrule.core.errors import SetupError


def read_document(path: Path) -> Any:
    try:
        return parse_document(path.read_bytes(), str(path))
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from None


def parse_document(data: bytes, name: str) -> Any:
    """JSON data from a file's bytes. The ending of its name gives the syntax; an unknown one is YAML."""
    parse = {".json": _json, ".jsonc": _json, ".toml": _toml}.get(Path(name).suffix.lower(), parse_yaml)
    try:
        return parse(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{name} cannot be read: {error}") from None


def _json(text: str) -> Any:
    import pyjson5  # Editors' configs have comments and trailing commas.

    try:
        return pyjson5.decode(text, 128)
    except pyjson5.Json5Exception as error:
        raise ValueError(error.message) from None


def _toml(text: str) -> Any:
    import tomllib

    return tomllib.loads(text)


def parse_yaml(text: str) -> Any:
    """Raises `ValueError`."""
    import yaml

    try:
        return yaml.load(text, yaml.CSafeLoader)
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from None
