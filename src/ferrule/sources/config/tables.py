"""This module loads skills from `ferrule.toml` and from the lists of servers that hosts keep."""

import re
from functools import partial
from pathlib import Path
from typing import Any, get_args

from ferrule.core.data import Json, as_sequence, as_table, map_strings
from ferrule.core.errors import DefinitionError, SetupError
from ferrule.core.masking import secret
from ferrule.core.names import suggest
from ferrule.core.skill import Skill
from ferrule.policy.globs import escape
from ferrule.policy.policy import Policy, with_rules
from ferrule.policy.rules import Rule, RuleKind
from ferrule.sources.auth_table import AUTH_TABLE, auth_from_table, caller_from_table
from ferrule.sources.config.hosts import HostConfig
from ferrule.sources.config.launch import launch_settings
from ferrule.sources.config.loader import Entry, SourceLoader
from ferrule.sources.config.settings import SKILL_KEYS, TABLE, TEXT, TEXTS, ConfigError, validate_table
from ferrule.sources.config.transforms import FOR_EVERY_TOOL, configured
from ferrule.sources.config.variables import (
    as_literal,
    may_be_secret,
    read_env_file,
    substitute,
    workspace_variables,
)
from ferrule.sources.source import BUILT_IN, DEFAULT_FOLDERS, Source, path_from

_POLICY_KEYS = {"mode": TEXT, **dict.fromkeys(get_args(RuleKind), TEXTS)}
_FILE_KEYS = {
    "env_file": TEXT,
    "auth": AUTH_TABLE,
    "skills": {**TABLE, "additionalProperties": TABLE},
    "policy": {**TABLE, "properties": _POLICY_KEYS, "additionalProperties": False},
}
_ORIGINS = {
    "source": {"anyOf": [TEXT, {**TEXTS, "minItems": 1}]},
    "openapi": TEXT,
    "url": TEXT,
    "command": {},
}


def config_skills(loader: SourceLoader, document: Any, path: Path) -> list[Skill]:
    """Return the skills of a ferrule.toml.

    A mistake in the file raises `SetupError`. A source that cannot be loaded becomes a failed skill.
    """
    try:
        document = validate_table(document, _FILE_KEYS)
        variables = _file_variables(loader, document, path)
        if "auth" in document:
            if loader.build_auth:
                raise SetupError("Another config has an [auth] too.")
            loader.build_auth = partial(auth_from_table, document["auth"], path, variables)
            loader.find_caller = partial(caller_from_table, document["auth"], variables)
        if "FERRULE_TOKEN" in variables:
            loader.token_lists.append(variables["FERRULE_TOKEN"])
        if "policy" in document:
            table = loader.variables.expand(substitute(document["policy"], variables))
            if path.parent.resolve() != Path(loader.root).expanduser().resolve():
                table |= {
                    kind: _with_rules_from_folder(path, table.get(kind, [])) for kind in ("deny", "ask")
                }
            loader.policy = _combined_policy(loader.policy, table)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None
    skills = []
    for name, table in document.get("skills", {}).items():
        try:
            if validate_table({"enabled": table.get("enabled", True)}, SKILL_KEYS)["enabled"]:
                skills += _table_skills(loader, name, table, path, variables)
        except (ConfigError, DefinitionError) as error:
            raise SetupError(f"{path}: [skills.{name}] {error}") from None
        except SetupError as error:
            skills.append(failed_skill(name, error))
    return skills


def host_skills(loader: SourceLoader, servers: Json, document: Json, path: Path) -> list[Skill]:
    """Return the skills of a host's config. A bad entry becomes a failed skill, and the rest still load."""
    config = HostConfig(document, path)
    skills = []
    for name, entry in servers.items():
        try:
            for own_name, table in config.tables(name, entry).items():
                if source := table.pop("source", None):
                    # Goose's `developer` becomes `files` and `shell`, and a server may have either name.
                    label = f"{name}-{source}" if source != name and source in servers else source
                    skills += loader.build(Source("built-in", source), Entry(label, table, path))
                elif resolved := config.resolved(table, loader.variables):
                    skills += loader.build_server(Entry(own_name, resolved, path))
        except SetupError as error:
            skills.append(failed_skill(name, error))
    loader.variables.used |= config.optional_variables
    return skills


def _file_variables(loader: SourceLoader, document: Json, path: Path) -> dict[str, str]:
    """Return a ferrule.toml's workspace and `env_file` variables, which may refer to the environment."""
    workspace = workspace_variables(Path(loader.root).expanduser().resolve())
    variables: dict[str, str] = map_strings(as_literal, workspace)
    if "env_file" not in document:
        return variables
    file = Path(path_from(path.parent, document["env_file"]))
    loader.files.add(file)
    # A config is shared but its secrets are not, so the environment is used if the file is missing.
    if file.exists():
        for name, value in read_env_file(file).items():
            if may_be_secret(name, value):
                secret(value)
            variables[name] = substitute(value, variables)
    return variables


def _table_skills(
    loader: SourceLoader, name: str, table: Json, path: Path, variables: dict[str, str]
) -> list[Skill]:
    """Return the skills of one `[skills.NAME]` table."""
    folder = path.parent
    table = {key: value for key, value in table.items() if key != "enabled"}
    origins = validate_table({key: table[key] for key in _ORIGINS if key in table}, _ORIGINS)
    has_commands = any("command" in as_table(tool) for tool in as_table(table.get("tools")).values())
    if len(origins) > 1 or (origins and has_commands):
        raise ConfigError("Give one of source, command, url and openapi, or else tools that have a command.")
    if not origins and (has_commands or name not in (*BUILT_IN, DEFAULT_FOLDERS)):
        return [_command_skill(loader, name, table, folder, variables)]
    table = loader.variables.expand(substitute(table, variables))
    if "command" in table:
        return loader.build_server(Entry(name, launch_settings(table, folder), path))
    if "url" in table:
        url = table.pop("url")
        return loader.build_server(Entry(name, table, path), url)
    if "openapi" in table:
        sources = [Source("openapi", Source.parse(table.pop("openapi"), folder).location)]
    else:
        sources = [Source.parse(text, folder) for text in as_sequence(table.pop("source", name))]
    if len(sources) > 1 and any(source.kind != "folder" for source in sources):
        raise ConfigError("source: only skill folders can share a table.")
    skills = []
    for source in sources:
        skills += loader.build(source, Entry(name, table, path))
    return skills


def _command_skill(
    loader: SourceLoader, name: str, table: Json, folder: Path, variables: dict[str, str]
) -> Skill:
    from ferrule.sources.command.definitions import command_tools
    from ferrule.system.sandbox.table import Sandbox

    own_keys = {"sandbox": TABLE, "tools": {**TABLE, "additionalProperties": TABLE}}
    table = validate_table(table, SKILL_KEYS | _ORIGINS | own_keys)
    if not table.get("tools"):
        raise ConfigError(f"Give a source, command, url, openapi or tools.{suggest(name, BUILT_IN)}")
    shared = {key: table.pop(key) for key in (*FOR_EVERY_TOOL, "sandbox") if key in table}
    tables = {tool: shared | fields for tool, fields in table.pop("tools").items()}
    for tool_table in tables.values():
        if "env" in tool_table:
            tool_table["env"] = substitute(tool_table["env"], variables)
            loader.variables.note(tool_table["env"])
    try:
        skill = Skill(name, "", command_tools(tables, folder))
        skill.source = [
            str(folder.resolve()),
            {tool: fields.get("command") for tool, fields in tables.items()},
        ]
        if all("sandbox" in fields for fields in tables.values()):
            sandboxes = (Sandbox.of(fields["sandbox"]).describe() for fields in tables.values())
            skill.confinement = ", or ".join(dict.fromkeys(sandboxes))
        return configured(skill, name, table, is_alone=True)
    except SetupError as error:
        raise ConfigError(str(error)) from None


def _with_rules_from_folder(config: Path, texts: list[str]) -> list[str]:
    """Return the rules, plus a copy of each relative path rule that starts at the config's folder.

    A rule's path starts at the root, but the author of a config elsewhere may have meant its own folder.
    """
    folder = escape(config.parent.resolve().as_posix())
    copies = []
    for text in texts:
        rule = Rule.parse("deny", text)
        if rule.subject and re.match(r"[^/~\s:]+/", rule.subject):
            absolute = f"{folder}/{rule.subject.removeprefix('./')}"
            copies.append(rule.text.replace(f"({rule.subject})", f"({absolute})", 1))
    return texts + copies


def _combined_policy(earlier: Policy | None, table: Json) -> Policy:
    base = earlier or Policy()
    policy = with_rules(base, table.get("mode", base.mode), table)
    if base.mode not in ("default", policy.mode):
        raise SetupError(f"Its mode is {policy.mode}, but another config's is {base.mode}.")
    return policy


def failed_skill(name: str, error: SetupError) -> Skill:
    """Return a skill without tools that reports why its source did not load."""
    skill = Skill(name.strip() or "unnamed")
    skill.failure = str(error)
    return skill
