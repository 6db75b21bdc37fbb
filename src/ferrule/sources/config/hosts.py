"""This module translates the server entries of a host's config into ferrule.toml tables."""

import os
import re
import sys
from glob import escape
from pathlib import Path
from typing import Any

from ferrule.core.data import Json, as_sequence, as_table, map_strings
from ferrule.core.errors import SetupError
from ferrule.core.names import suggest
from ferrule.sources.config.dialects import (
    Field,
    dialect_of,
    host_variables,
    oauth_settings,
    with_standard_variables,
)
from ferrule.sources.config.launch import as_texts, launch_settings, runs_ferrule
from ferrule.sources.config.settings import FLAG, TABLE, TEXT, TEXTS, validate_table
from ferrule.sources.config.variables import (
    Variables,
    as_literal,
    read_env_file,
    substitute,
    workspace_variables,
)
from ferrule.sources.source import path_from

GOOSE_BUILT_INS = {
    "developer": ("files", "shell"),
    "memory": ("memory",),
    "autovisualiser": ("visualiser",),
    "computercontroller": ("desktop",),
    "tutorial": ("tutorial",),
}
SERVING = "FERRULE_SERVING"
"""This variable lists the configs that parent processes serve, so that two cannot start each other."""

_SPELLINGS = {
    "command": ("cmd",),
    "env": ("envs",),
    "url": ("uri", "serverUrl", "httpUrl", "baseUrl"),
    "headers": ("http_headers",),
    "type": ("transport", "transportType"),
    "include": ("available_tools", "includeTools", "enabledTools", "enabled_tools"),
    "exclude": ("excludeTools", "disabledTools", "disabled_tools"),
}
_STANDARD_KEYS = {spelling: key for key, spellings in _SPELLINGS.items() for spelling in spellings}
_KEYS: Json = {
    **dict.fromkeys(("type", "name", "url", "cwd", "module", "envFile", "bearer_token_env_var"), TEXT),
    **dict.fromkeys(("include", "exclude", "env_keys"), TEXTS),
    "env_vars": {"type": "array", "items": {"anyOf": [TEXT, {**TABLE, "required": ["name"]}]}},
    **dict.fromkeys(("enabled", "disabled"), FLAG),
    **dict.fromkeys(("env", "headers", "env_http_headers", "sandbox"), TABLE),
    "command": {},
    "args": {},
    **{key: {"type": "number", "minimum": 0} for key in ("timeout", "tool_timeout_sec")},
    **{key: {} for key in ("oauth", "auth", "scopes", "oauth_resource")},
}
# These keys matter only to a host. They are listed so that they are not reported as misspelt keys.
_HOST_ONLY_KEYS = {
    *("dev", "tools", "title", "comment", "_comment", "display_name", "bundled", "sandboxEnabled"),
    *("startup_timeout_sec", "startup_timeout_ms", "headersHelper", "description", "tags"),
    *("initTimeout", "requestTimeout", "scope", "source", "resource", "author", "authType"),
}
_TRANSPORTS = {"sse": "sse", "http": "http", "streamablehttp": "http"}
_MAX_TIMEOUT_SECONDS = 3600
"""A larger timeout is taken to be in milliseconds."""
_USER_FOLDERS = (".config", ".codeium", ".copilot", "Library/Application Support", "AppData/Local/Packages")


def servers_in(document: Any, path: Path) -> Json | None:
    """Return the entries that a host would start, by name, or None if the document is no host's config."""
    if not isinstance(document, dict) or "policy" in document:
        return None
    if "name" in document and document.keys() & {"module", "cmd"}:
        return {str(document["name"]): document}
    sections = server_sections(document, path)
    if not sections:
        return None
    servers: Json = {}
    for section in sections.values():
        servers |= _by_name(section or {}, path)
    # Gemini CLI's settings say under `mcp` which servers to start.
    mcp = as_table(document.get("mcp"))
    allowed = as_sequence(mcp.get("allowed") or ())
    project = as_table(as_table(document.get("projects")).get(_claude_project(document)))
    excluded = [*as_sequence(mcp.get("excluded")), *as_sequence(project.get("disabledMcpServers"))]
    if allowed:
        servers = {name: entry for name, entry in servers.items() if name in allowed}
    return {name: entry for name, entry in servers.items() if name not in excluded}


def server_sections(document: Json, path: Path) -> dict[tuple[str, ...], Any]:
    """Return the parts of a config that list servers, by their key paths. Later parts take precedence."""
    is_toml = path.suffix.lower() == ".toml"
    sections: dict[tuple[str, ...], Any] = {}
    for key in ("mcp_servers",) if is_toml else ("mcpServers", "servers"):
        if key in as_table(document.get("mcp")):  # VS Code's settings nest the servers under `mcp`.
            sections["mcp", key] = document["mcp"][key]
        if key in document:
            sections[(key,)] = document[key]
    if is_toml:
        return sections
    if folder := _claude_project(document):
        project = as_table(document["projects"].get(folder))
        sections["projects", folder, "mcpServers"] = project.get("mcpServers")
    if not sections and "extensions" in document:
        sections[("extensions",)] = document["extensions"]
    return sections


def _by_name(servers: Any, path: Path) -> Json:
    if isinstance(servers, list) and all("name" in as_table(entry) for entry in servers):
        return {str(entry["name"]): entry for entry in servers}
    if not isinstance(servers, dict):
        raise SetupError(f"The servers of {path} must be a mapping from each name to its entry.")
    return servers


def _claude_project(document: Json) -> str:
    """Return the key in Claude Code's own file for the current folder, or else for its repository."""
    projects = as_table(document.get("projects"))
    if not any("mcpServers" in as_table(project) for project in projects.values()):
        return ""
    here = Path.cwd()
    if here.as_posix() not in projects:
        for folder in (here, *here.parents):
            if (folder / ".git").exists():
                return folder.as_posix()
    return here.as_posix()


class HostConfig:
    """A HostConfig translates the entries of one host's file."""

    def __init__(self, document: Json, path: Path) -> None:
        self.path = path.resolve()
        self.project = project_of(path)
        self.folder = self.project or Path.cwd()
        """The folder in which this config's servers start."""
        self.optional_variables: set[str] = set()
        """The variables that this config's entries pass on only if they are set."""
        self._dialect = dialect_of(document, path)
        self._host_variables = host_variables(document, path)
        self._serving = [config for config in os.environ.get(SERVING, "").split(os.pathsep) if config]
        if str(self.path) in self._serving:
            raise SetupError(f"{path} is already served by the Ferrule that started this one.")

    def tables(self, name: str, raw: Any) -> dict[str, Json]:
        """Convert an entry to ferrule.toml tables, keyed by skill name. Variables are not yet expanded.

        Raises `SetupError` if it cannot be used.
        """
        entry = _normalised(raw)
        if entry.get("disabled") or not entry.get("enabled", True):
            return {}
        table: Json = {key: list(map(escape, entry[key])) for key in ("include", "exclude") if key in entry}
        kind = re.sub("[-_]", "", entry.get("type", "").lower())
        if kind in ("builtin", "platform"):
            spelling = entry.get("name", name).lower().replace(" ", "")
            built_ins = GOOSE_BUILT_INS.get(spelling) or GOOSE_BUILT_INS.get(name)
            if built_ins is None:
                raise SetupError(f"It is part of Goose. Ferrule has only {', '.join(GOOSE_BUILT_INS)}.")
            return {source: {"source": source, **table} for source in built_ins}
        if kind not in ("", "stdio", "local", *_TRANSPORTS):
            raise SetupError(f"Its type is {entry['type']!r}. Ferrule runs stdio, http and sse servers.")
        if seconds := self._timeout_seconds(entry):
            table["timeout"] = seconds
        env = self._environment(entry)
        if entry.keys() & {"command", "module"}:
            return {name: table | self._local_table(entry, env)}
        if "url" not in entry:
            raise SetupError("It has neither a command nor a url.")
        if kind in _TRANSPORTS:
            table["transport"] = _TRANSPORTS[kind]
        return {name: table | self._remote_table(entry, env)}

    def resolved(self, table: Json, variables: Variables) -> Json | None:
        """Return a server's table with its variables filled in, or None if it would serve this very file."""
        table = dict(variables.expand(table, workspace_variables(self.folder)))
        if "command" not in table:
            return table
        table = launch_settings(table, self.folder)
        if runs_ferrule(table["command"]):
            paths = (os.path.realpath(path_from(Path(table["cwd"]), word)) for word in table["command"])
            if str(self.path) in paths:
                return None
            table["env"][SERVING] = os.pathsep.join([*self._serving, str(self.path)])
        return table

    def _timeout_seconds(self, entry: Json) -> float:
        if "tool_timeout_sec" in entry:
            return float(entry["tool_timeout_sec"])
        if self._dialect == "goose":
            return float(entry.get("timeout", 300))
        timeout = float(entry.get("timeout", 0))
        # Some hosts count in seconds, and others in milliseconds.
        if self._dialect == "gemini" or timeout > _MAX_TIMEOUT_SECONDS:
            return timeout / 1000
        return timeout

    def _translate_variables(self, data: Any, field: Field, env: Json) -> Any:
        """Return part of an entry with its variables written as `${NAME}`.

        References to the entry's own `env` and to the host's variables are substituted.
        """
        known = {*env, *os.environ}

        def translate(text: str) -> Any:
            text = with_standard_variables(text, field, self._dialect, known, self.folder)
            return substitute(text, env | self._host_variables)

        return map_strings(translate, data)

    def _environment(self, entry: Json) -> Json:
        env: Json = {}
        if "envFile" in entry:
            written = self._translate_variables(entry["envFile"], "command", {})
            file = path_from(self.folder, Variables().expand(written, workspace_variables(self.folder)))
            env = map_strings(as_literal, read_env_file(Path(file)))
        own = self._translate_variables(as_texts(entry.get("env", {}), "env"), "env", env)
        for name in entry.get("env_keys", ()):
            env.setdefault(name, f"${{{name}}}")
        for variable in entry.get("env_vars", ()):
            name = variable["name"] if isinstance(variable, dict) else variable
            self.optional_variables.add(name)
            if name in os.environ:
                env.setdefault(name, f"${{{name}}}")
        return dict(env | own)

    def _local_table(self, entry: Json, env: Json) -> Json:
        fields = {key: entry[key] for key in ("command", "args", "cwd", "sandbox") if key in entry}
        table: Json = self._translate_variables(fields, "command", env)
        if "command" not in entry:
            table["command"] = [sys.executable, "-m", entry["module"]]
            env = {"PYTHONPATH": str(self.path.parent)} | env
        return table | {"env": env}

    def _remote_table(self, entry: Json, env: Json) -> Json:
        headers = {header: f"${{{name}}}" for header, name in entry.get("env_http_headers", {}).items()}
        if "bearer_token_env_var" in entry:
            headers["Authorization"] = f"Bearer ${{{entry['bearer_token_env_var']}}}"
        headers |= self._translate_variables(as_texts(entry.get("headers", {}), "headers"), "headers", env)
        table = {"url": self._translate_variables(entry["url"], "url", env), "headers": headers}
        if oauth := oauth_settings(entry, self._dialect):
            table["oauth"] = self._translate_variables(oauth, "oauth", env)
        return table


def _normalised(raw: Any) -> Json:
    """Return a validated entry with each key in its standard spelling.

    An unknown key that resembles a known one is an error. Any other is taken to be the host's, and dropped.
    """
    if not isinstance(raw, dict):
        raise SetupError("It is not an object with a command or a url.")
    entry: Json = {_STANDARD_KEYS.get(key) or key: value for key, value in raw.items() if value is not None}
    if entry.get("disabled") is True or entry.get("enabled") is False:
        return {"enabled": False}
    # An empty list means every tool to Goose, but no tool to other hosts.
    if raw.get("available_tools") == []:
        del entry["include"]
    # Copilot lists the allowed tools under `tools`, where Codex has a table of other settings.
    tools = raw.get("tools")
    if isinstance(tools, list) and "*" not in tools and all(isinstance(name, str) for name in tools):
        entry.setdefault("include", tools)
    if isinstance(raw.get("env"), dict) and isinstance(raw.get("envs"), dict):
        entry["env"] = raw["env"] | raw["envs"]
    for key in entry.keys() - {*_KEYS, *_HOST_ONLY_KEYS}:
        if nearest := suggest(key, [*_KEYS, *_STANDARD_KEYS]):
            raise SetupError(f"{key}: unknown key.{nearest}")
    return validate_table({key: entry[key] for key in entry if key in _KEYS}, _KEYS)


def project_of(path: Path) -> Path | None:
    """Return the project that a config belongs to. The user's own configs belong to none."""
    from platformdirs import user_config_path

    is_in_hosts_folder = path.parent.name in (".vscode", ".cursor", ".gemini", ".codex")
    folder = path.parent.parent if is_in_hosts_folder else path.parent
    home = Path.home()
    if folder in (home, Path(os.environ.get("GEMINI_CLI_HOME") or home)):
        return None
    user_folders = [home / name for name in _USER_FOLDERS] + [user_config_path(roaming=True)]
    for variable in ("CODEX_HOME", "CLAUDE_CONFIG_DIR"):
        if os.environ.get(variable):
            user_folders.append(Path(os.environ[variable]))
    return None if any(map(path.is_relative_to, user_folders)) else folder
