"""This module defines the interface between a config file and the loader that is reading it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from ferrule.core.data import Json
from ferrule.core.skill import Skill
from ferrule.core.verdict import Caller
from ferrule.policy.policy import Policy
from ferrule.sources.config.variables import Variables
from ferrule.sources.source import Source


class Entry(Struct, frozen=True):
    """An Entry holds a config's settings for one source.

    For a source on the command line, the table can hold only `headers`, `base_url` and `args`.
    """

    name: str | None = None
    table: Json = {}
    config: Path | None = None


class SourceLoader(Protocol):
    """A SourceLoader builds the skills that a config's entries name, and collects its policy."""

    root: str | Path
    policy: Policy | None
    build_auth: Callable[[], list[Any]] | None
    find_caller: Callable[[str], Caller | None] | None
    token_lists: list[str]
    variables: Variables
    files: set[Path]

    def build(self, source: Source, entry: Entry) -> list[Skill]: ...

    def build_server(self, entry: Entry, url: str | None = None) -> list[Skill]: ...
