"""Turning SOURCEs into skills."""

from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from msgspec import Struct

from ferrule.core.data import Json
from ferrule.core.errors import SetupError
from ferrule.core.skill import Skill
from ferrule.runtime.policy import Policy
from ferrule.sources.settings import Mistake, split_table
from ferrule.sources.source import BUILT_IN, HOMES, Source
from ferrule.sources.tailored import Tailored
from ferrule.sources.variables import Variables

DEFAULT = BUILT_IN[:4]
_KINDS = "`openapi`, `swagger`, `mcpServers`, `servers`, `extensions`, `tools`, `skills` and `policy`"


class Loaded(Struct):
    skills: list[Skill]
    policy: Policy | None = None
    """A config file's."""


class Entry(Struct, frozen=True):
    """What a config says about a source. On the command line there is only `headers`."""

    name: str | None = None
    table: Json = {}
    config: Path | None = None


def load(*sources: str | Path) -> list[Skill]:
    """The skills that sources name, as the command line reads them."""
    loaded = load_all(sources)
    if loaded.policy:
        raise SetupError(
            "The config has a [policy], which a list of skills would lose. "
            "Write `config = ferrule.load_all([...])` and `Runtime(config.skills, policy=config.policy)`."
        )
    return loaded.skills


def load_all(sources: Iterable[str | Path], headers: Mapping[str, str] | None = None) -> Loaded:
    """The skills that sources name, and the policy of the configs among them."""
    texts = [sources] if isinstance(sources, str | Path) else [*sources] or DEFAULT
    parsed = [*dict.fromkeys(Source.parse(str(text), Path()) for text in texts)]
    loading = Loading()
    target = _header_target(parsed) if headers else None
    for source in parsed:
        table = {"headers": loading.variables.expand(dict(headers or {}))} if source is target else {}
        loading.skills += loading.build(source, Entry(table=table))
    return loading.finish()


def _header_target(sources: list[Source]) -> Source:
    """A header is mostly a token, which only one server should see."""
    urls = [each for each in sources if each.kind in ("server", "openapi")]
    found = urls or [each for each in sources if each.kind == "document"]
    if len(found) != 1:
        raise SetupError("--header is for exactly one URL or OpenAPI file. For several, use a ferrule.toml.")
    return found[0]


class Loading:
    """What the sources of one command have given so far."""

    def __init__(self) -> None:
        self.skills: list[Skill] = []
        self.policy: Policy | None = None
        self.variables = Variables()
        self._folders: list[tuple[Source, Entry]] = []

    def finish(self) -> Loaded:
        return Loaded(self.skills + (self._folder_skill() if self._folders else []), self.policy)

    def build(self, source: Source, entry: Entry) -> list[Skill]:
        if source.kind == "built-in":
            return self._call(import_module(f"ferrule.builtin.{source.location}").skill, entry)
        if source.kind == "folder":
            split_table(entry.table, None, Path())  # Checked now, while an error can name its table.
            self._folders.append((source, entry))
            return []
        if source.kind == "openapi":
            return self._openapi(source.location, None, entry)
        if source.kind == "server":
            return self.server(entry, source.location)
        if source.kind == "document":
            return self._document(Path(source.location), entry)
        from ferrule.sources.python import python_skills

        where = Path(source.location) if source.kind == "python" else source.location
        return self._call(lambda: python_skills(where, source.member), entry)

    def server(self, entry: Entry, url: str | None = None) -> list[Skill]:
        from ferrule.sources.mcp_server import mcp_server

        fixed = {"url": url} if url and entry.name else {}
        return self._call(mcp_server, entry, entry.name or url, origin=url or "", **fixed)

    def _openapi(self, spec: str, document: Any, entry: Entry) -> list[Skill]:
        from ferrule.sources.openapi import openapi

        return self._call(openapi, entry, spec, origin=spec, name=entry.name, document=document)

    def _document(self, path: Path, entry: Entry) -> list[Skill]:
        from ferrule.sources import config, documents, host_configs, saved

        document = documents.read_document(path)
        if not document:
            raise SetupError(f"{path} is empty.")
        keys = document.keys() if isinstance(document, dict) else set()
        if keys & {"openapi", "swagger"}:
            return self._openapi(str(path), document, entry)
        if "headers" in entry.table and not entry.config:
            raise SetupError(f"--header is for a URL or an OpenAPI file, and {path} is neither.")
        if (servers := host_configs.servers_in(document, path)) is not None:
            return self._call(lambda: config.host_skills(self, servers, document, path), entry)
        if "tools" in keys and isinstance(document["tools"], list):
            name = entry.name or path.stem
            return self._call(lambda: saved.saved_list(name, document["tools"]), entry, origin=str(path))
        if path.suffix.lower() != ".toml" and not keys & {"skills", "policy"}:
            raise SetupError(f"{path} is not a source: it has none of the keys {_KINDS}.")
        if entry.config:
            raise Mistake("One ferrule.toml cannot load another. Name both on the command line.")
        return config.config_skills(self, document, path)

    def _folder_skill(self) -> list[Skill]:
        """All the folders make one skill, since a model has one tool to load them with."""
        from ferrule.sources.skill_folders import skill_folders, usual_homes

        entries = [entry for _, entry in self._folders]
        if any(entry.table != entries[0].table for entry in entries):
            raise SetupError("Skill folders share their tools, so give them the same settings, in one table.")
        named = [source.location for source, _ in self._folders if source.location != HOMES]
        homes = usual_homes() if named and len(named) < len(entries) else []
        return self._call(lambda: skill_folders(*named, *homes), entries[0])

    def _call(
        self,
        builder: Callable[..., Any],
        entry: Entry,
        /,
        *given: Any,
        origin: str | None = None,
        **fixed: Any,
    ) -> list[Skill]:
        """Build skills with the keys of a table that the builder takes, and tailor them with the rest.

        Args:
            origin: Where imported definitions come from, for their pins.
        """
        folder = entry.config.parent if entry.config else Path()
        tailoring, arguments = split_table(entry.table, builder, folder, fixed)
        built = builder(*given, **arguments, **fixed)
        skills: list[Skill] = built if isinstance(built, list) else [built]
        if origin is not None:
            from ferrule.sources.pins import Pinned

            skills = [Pinned(skill, str(entry.config or origin)) for skill in skills]
        if entry.name and len(skills) == 1 and (tailoring or entry.name != skills[0].name):
            return [Tailored(skills[0], entry.name, tailoring, is_alone=True)]
        return (
            [Tailored(each, each.name, tailoring, is_alone=False) for each in skills] if tailoring else skills
        )
