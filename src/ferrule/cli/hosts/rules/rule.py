"""This module defines what the readers of all the hosts' rules take and yield."""

import os
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from ferrule.core.data import Json
from ferrule.core.errors import SetupError
from ferrule.sources.documents import read_document

Kind = Literal["deny", "ask"]
_Shape = TypeVar("_Shape")


class HostRule(Struct, frozen=True):
    """A HostRule is a host's deny or ask rule on one server's tools."""

    kind: Kind
    server: str | None
    """The server's name in the host's config, or None if the rule is on a tool of any server."""
    tool: str
    """The server's own name for the tool, or a glob."""
    file: Path
    condition: str = ""
    """What limits the rule to some calls in the host. Ferrule cannot check it, so its rule covers all."""


class Scope(Struct, frozen=True):
    """A Scope says whose rules to read: those that apply to these servers under one host's config."""

    path: Path
    document: Json
    user_file: Path
    """The user's own config for this host, which `path` may be."""
    projects: list[Path]
    servers: list[str]


def read_rules(path: Path, shape: type[_Shape]) -> _Shape:
    """Return the fields of a file that hold rules. A file that is missing or empty has the defaults."""
    document = read_document(path) if os.path.isfile(path) else None
    try:
        return msgspec.convert({} if document is None else document, shape)
    except msgspec.ValidationError as error:
        raise SetupError(f"The rules in {path} cannot be read: {error}.") from None
