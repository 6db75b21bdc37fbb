"""What a config file needs of the loader that is reading it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from ferrule.core.data import Json
from ferrule.core.skill import Skill
from ferrule.policy.policy import Policy
from ferrule.sources.config.variables import Variables
from ferrule.sources.source import Source


class Entry(Struct, frozen=True):
    """What a config says about a source. The command line gives only `headers` and `base_url`."""

    name: str | None = None
    table: Json = {}
    config: Path | None = None


class SourceLoader(Protocol):
    """A SourceLoader builds the skills that a config's entries name, and collects its policy."""

    root: str | Path
    policy: Policy | None
    build_auth: Callable[[], list[Any]] | None
    variables: Variables
    files: set[Path]

    def build(self, source: Source, entry: Entry) -> list[Skill]: ...

    def server(self, entry: Entry, url: str | None = None) -> list[Skill]: ...
