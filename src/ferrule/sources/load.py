"""This module loads skills from sources, such as Python files, URLs, configs and skill folders."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct, field

from ferrule.core.data import Json, as_table, map_strings
from ferrule.core.errors import SetupError
from ferrule.core.skill import Skill
from ferrule.core.verdict import Caller
from ferrule.policy.policy import Policy
from ferrule.sources.config.loader import Entry
from ferrule.sources.config.settings import ConfigError, server_identity, split_table
from ferrule.sources.config.transforms import configured
from ferrule.sources.config.variables import Variables, as_literal
from ferrule.sources.reuse import SkillCache
from ferrule.sources.source import DEFAULT_FOLDERS, Source

if TYPE_CHECKING:
    from ferrule.sources.config.pins import PinsFile

DEFAULT_SOURCES = ("files", "shell", "memory", "web")
_KNOWN_KEYS = "`openapi`, `swagger`, `mcpServers`, `servers`, `extensions`, `tools`, `skills` and `policy`"


class Loaded(Struct):
    """Loaded holds the skills of some sources, with the settings of any config among them."""

    skills: list[Skill]
    policy: Policy | None = None
    """The policy that the config files define, if any."""
    build_auth: Callable[[], list[Any]] | None = None
    """A function that builds the value for `auth=` from a config file's `[auth]` table."""
    files: set[Path] = field(default_factory=set)
    """The files that were named as sources, with their `env_file` and their pins."""
    find_caller: Callable[[str], Caller | None] | None = None
    """A function that returns the caller to whom the `[auth]` table gives a token, by their name."""
    token_lists: list[str] = field(default_factory=list)
    """The value of FERRULE_TOKEN in each `env_file` that sets it. Its variables are not yet expanded."""
    configs: list[str] = field(default_factory=list)
    """The paths of the sources that are a ferrule.toml or a host's config."""


def load(*sources: str | Path) -> list[Skill]:
    """Load the skills from the given sources, which are written as on the command line."""
    loaded = load_all(sources)
    if loaded.policy:
        raise SetupError(
            "The config has a [policy], which a list of skills would lose. "
            "Write `config = ferrule.load_all([...])` and `Runtime(config.skills, policy=config.policy)`."
        )
    if loaded.build_auth:
        raise SetupError(
            "The config has an [auth], which a list of skills would lose. "
            "Write `config = ferrule.load_all([...])` and `auth=config.build_auth()`."
        )
    return loaded.skills


def load_all(
    sources: Iterable[str | Path],
    headers: Mapping[str, str] | None = None,
    *,
    base_url: str | None = None,
    args: Sequence[str] = (),
    root: str | Path = ".",
    skill_cache: SkillCache | None = None,
) -> Loaded:
    """Load the skills from the given sources, with the policy and auth of any config among them.

    Args:
        headers: HTTP headers for the one source that is a URL or an OpenAPI file.
        base_url: The URL to which the one OpenAPI source sends its requests.
        args: Command-line arguments for the one source that is a Python file or module.
        root: The project whose skill folders the source `skills` finds.
        skill_cache: A cache from which unchanged servers and built-in skills of an earlier load are reused.
    """
    if isinstance(sources, str | Path):
        sources = [sources]
    texts = list(sources) or DEFAULT_SOURCES
    parsed = list(dict.fromkeys(Source.parse(str(text), Path()) for text in texts))
    loader = Loader(root, skill_cache)
    tables: dict[Source, Json] = {source: {} for source in parsed}
    if headers:
        target = loader.source_for_flag(parsed, ("server", "openapi"), "--header", "URL or OpenAPI file")
        tables[target]["headers"] = dict(headers)
    if base_url:
        target = loader.source_for_flag(parsed, ("openapi",), "--base-url", "OpenAPI file")
        tables[target]["base_url"] = base_url
    if args:
        target = loader.source_for_flag(parsed, ("python", "module"), "`--`", "Python source")
        tables[target]["args"] = [as_literal(word) for word in args]
    for source, table in tables.items():
        loader.skills += loader.build(source, Entry(table=loader.variables.expand(table)))
    return loader.finish()


def _read(path: str) -> Any:
    from ferrule.sources.documents import read_document

    return read_document(Path(path))


def _is_api(document: Any) -> bool:
    return isinstance(document, dict) and ("openapi" in document or "swagger" in document)


class Loader:
    """A Loader collects the skills, policy and auth of one command's sources as they are loaded."""

    def __init__(self, root: str | Path = ".", skill_cache: SkillCache | None = None) -> None:
        self.root = root
        self.build_auth: Callable[[], list[Any]] | None = None
        self.find_caller: Callable[[str], Caller | None] | None = None
        self.token_lists: list[str] = []
        self._reusing = (skill_cache or SkillCache()).reusing
        self.skills: list[Skill] = []
        self.policy: Policy | None = None
        self.variables = Variables()
        self.files: set[Path] = set()
        self._configs: dict[Path, Json] = {}
        """Each config's tables by name, as they are written."""
        self._folders: list[tuple[Source, Entry]] = []
        self._servers: dict[str, tuple[Path, Json]] = {}
        self._pins: dict[str, PinsFile] = {}
        self._read = cache(_read)  # Each file is read once, since it may be large or a pipe.

    def source_for_flag(self, sources: list[Source], kinds: tuple[str, ...], flag: str, what: str) -> Source:
        """Return the one source that a flag applies to. Raises `SetupError` unless there is exactly one.

        A header usually holds a token, which only one server should see.
        """
        found = [source for source in sources if self._kind_of(source) in kinds]
        if len(found) != 1:
            raise SetupError(f"{flag} is for exactly one {what}, not {len(found)}. Use a ferrule.toml.")
        return found[0]

    def _kind_of(self, source: Source) -> str:
        if source.kind == "document" and _is_api(self._read(source.location)):
            return "openapi"
        return source.kind

    def finish(self) -> Loaded:
        skills = list(self.skills)
        if self._folders:
            skills += self._build_folders()
        configs = list(map(str, self._configs))
        return Loaded(
            skills, self.policy, self.build_auth, self.files, self.find_caller, self.token_lists, configs
        )

    def build(self, source: Source, entry: Entry) -> list[Skill]:
        if source.kind == "built-in":
            module = import_module(f"ferrule.builtin.{source.location}")
            return self._run_builder(self._reusing(module.skill), entry)
        if source.kind == "folder":
            # The settings are checked now, while an error can still name their table.
            split_table(entry.table, None, Path())
            self._folders.append((source, entry))
            return []
        if source.kind == "openapi":
            return self._build_openapi(source.location, None, entry)
        if source.kind == "server":
            return self.build_server(entry, source.location)
        if source.kind == "document":
            return self._build_document(Path(source.location), entry)
        from ferrule.sources.python import python_skills

        where = Path(source.location) if source.kind == "python" else source.location
        if isinstance(where, Path):
            self.files.add(where)

        def build_skills(args: list[str] | None = None) -> list[Skill]:
            return python_skills(where, source.member, args or ())

        return self._run_builder(build_skills, entry)

    def build_server(self, entry: Entry, url: str | None = None) -> list[Skill]:
        from ferrule.sources.servers.server import mcp_server, tie_grants_to_folder

        pins = None
        if entry.name and entry.config:
            identity = server_identity(entry.table)
            if url:
                identity["url"] = url
            if entry.name in self._servers:
                return self._repeated_server(entry, identity)
            self._servers[entry.name] = entry.config, identity
            # New pins mean that the server was upgraded, so a reload must not keep its old process.
            pins = self._pins_of(str(entry.config)).hashes(entry.name)
        fixed = {"url": url} if url and entry.name else {}
        skills = self._run_builder(
            self._reusing(mcp_server, pins), entry, entry.name or url, origin=url or "", **fixed
        )
        if "command" in entry.table:
            for skill in skills:
                tie_grants_to_folder(skill.base, self._chosen_folder(entry))
        return skills

    def _chosen_folder(self, entry: Entry) -> str:
        """Return the `cwd` that a server's table gives, in a form that is the same in every project."""
        tables = self._configs.get(entry.config, {}) if entry.config else {}
        written = str(as_table(tables.get(entry.name or "")).get("cwd") or "")
        if not written or "${workspaceFolder" in written:
            return written
        return str(entry.table["cwd"])

    def _pins_of(self, origin: str) -> "PinsFile":
        """Return the pins of a source file or URL. All the skills of one config share them."""
        from ferrule.sources.config.pins import PinsFile, pins_file

        if origin not in self._pins:
            path = pins_file(origin)
            self.files.add(path)
            self._pins[origin] = PinsFile(path)
        return self._pins[origin]

    def _repeated_server(self, entry: Entry, identity: Json) -> list[Skill]:
        """Handle a server name that an earlier config has already used. The first entry wins.

        People often keep the same server in several hosts' configs, so an identical entry is no error.
        """
        from ferrule.sources.config.tables import failed_skill

        first_config, first_identity = self._servers[str(entry.name)]
        if identity == first_identity:
            return []
        error = SetupError(f"It is left out, because {first_config} has a different server of that name.")
        return [failed_skill(f"{entry.name} in {entry.config}", error)]

    def _build_openapi(self, spec: str, document: Any, entry: Entry) -> list[Skill]:
        from ferrule.sources.openapi import openapi
        from ferrule.sources.servers.placeholders import without_placeholders

        try:
            table = map_strings(without_placeholders, entry.table)
        except SetupError as error:
            raise ConfigError(str(error)) from None
        return self._run_builder(
            openapi,
            Entry(entry.name, table, entry.config),
            spec,
            origin=spec,
            name=entry.name,
            document=document,
            root=self.root,
            lifespan=False,
        )

    def _build_document(self, path: Path, entry: Entry) -> list[Skill]:
        from ferrule.sources.config import hosts, tables
        from ferrule.sources.servers import saved

        self.files.add(path)
        document = self._read(str(path))
        if not document:
            raise SetupError(f"{path} is empty.")
        keys = document.keys() if isinstance(document, dict) else set()
        if _is_api(document):
            return self._build_openapi(str(path), document, entry)
        servers = hosts.servers_in(document, path)
        if servers is not None:
            self._configs[path] = servers
            return self._run_builder(lambda: tables.host_skills(self, servers, document, path), entry)
        if "tools" in keys and isinstance(document["tools"], list):
            name = entry.name or path.stem
            return self._run_builder(
                lambda: saved.saved_list(name, document["tools"]), entry, origin=str(path)
            )
        if path.suffix.lower() != ".toml" and not keys & {"skills", "policy", "auth"}:
            raise SetupError(f"{path} is not a source: it has none of the keys {_KNOWN_KEYS}.")
        if entry.config:
            raise ConfigError("One ferrule.toml cannot load another. Name both on the command line.")
        self._configs[path] = as_table(as_table(document).get("skills"))
        return tables.config_skills(self, document, path)

    def _build_folders(self) -> list[Skill]:
        """Build one skill from all the skill folders, since a model loads them all with one tool."""
        from ferrule.sources.skills.library import FolderSkills, default_folders

        entries = [entry for _, entry in self._folders]
        if any(entry.table != entries[0].table for entry in entries):
            raise SetupError("Skill folders share their tools, so give them the same settings, in one table.")
        named = [source.location for source, _ in self._folders if source.location != DEFAULT_FOLDERS]
        wants_defaults = any(source.location == DEFAULT_FOLDERS for source, _ in self._folders)
        defaults = default_folders(self.root) if wants_defaults else []
        # One bad source in a config must not stop the rest, and the default folders may be empty.
        is_required = any(
            source.location != DEFAULT_FOLDERS and not entry.config for source, entry in self._folders
        )
        return self._run_builder(lambda: FolderSkills(named, defaults, is_required), entries[0])

    def _run_builder(
        self,
        builder: Callable[..., Any],
        entry: Entry,
        /,
        *given: Any,
        origin: str | None = None,
        **fixed: Any,
    ) -> list[Skill]:
        """Build skills with the settings that the builder accepts, and apply the rest to the result.

        Args:
            given: The builder's positional arguments.
            origin: Where imported definitions come from, for their pins.
            fixed: The builder's keyword arguments that a config cannot set.
        """
        folder = entry.config.parent if entry.config else Path()
        settings, arguments = split_table(entry.table, builder, folder, fixed)
        built = builder(*given, **arguments, **fixed)
        skills: list[Skill] = built if isinstance(built, list) else [built]
        if origin is not None:
            from ferrule.sources.config.pins import PinnedSkill

            pins = self._pins_of(str(entry.config or origin))
            skills = [PinnedSkill(skill, pins) for skill in skills]
        if entry.name and len(skills) == 1 and (settings or entry.name != skills[0].name):
            return [configured(skills[0], entry.name, settings, is_alone=True)]
        if settings:
            return [configured(skill, skill.name, settings, is_alone=False) for skill in skills]
        return skills
