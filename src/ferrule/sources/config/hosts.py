"""Hosts' entries for servers, translated into the tables of a ferrule.toml."""

import os
import re
import sys
from glob import escape
from pathlib import Path
from typing import Any

from ferrule.core.data import Json, as_sequence, as_table, to_text
from ferrule.core.errors import SetupError
from ferrule.core.names import suggest
from ferrule.sources.config.settings import FLAG, TABLE, TEXT, TEXTS, Mistake, checked
from ferrule.sources.config.variables import Variables, environment_name
from ferrule.sources.source import beside, split_command

GOOSE_BUILT_INS = {
    "developer": ("files", "shell"),
    "memory": ("memory",),
    "autovisualiser": ("visualiser",),
    "computercontroller": ("desktop",),
    "tutorial": ("tutorial",),
}
SERVING = "FERRULE_SERVING"
"""The configs that the processes above this one serve, so that two cannot start each other for ever."""

_SPELLINGS = {
    "command": ("cmd",),
    "env": ("envs",),
    "url": ("uri", "serverUrl", "httpUrl", "baseUrl"),
    "headers": ("http_headers",),
    "type": ("transport", "transportType"),
    "include": ("available_tools", "includeTools", "enabledTools", "enabled_tools"),
    "exclude": ("excludeTools", "disabledTools", "disabled_tools"),
}
_OURS = {theirs: ours for ours, spellings in _SPELLINGS.items() for theirs in spellings}
_KEYS: Json = {
    **dict.fromkeys(("type", "name", "url", "cwd", "module", "envFile", "bearer_token_env_var"), TEXT),
    **dict.fromkeys(("include", "exclude", "env_keys", "env_vars"), TEXTS),
    **dict.fromkeys(("enabled", "disabled"), FLAG),
    **dict.fromkeys(("env", "headers", "env_http_headers"), TABLE),
    "command": {},
    "args": {},
    **{key: {"type": "number", "minimum": 0} for key in ("timeout", "tool_timeout_sec")},
    "oauth": {},
}
# These mean something only to a host, and lie near enough to a key above to pass for a misspelling.
_HOSTS_OWN = {
    *("dev", "tools", "title", "comment", "_comment", "display_name", "bundled", "sandboxEnabled", "auth"),
    *("startup_timeout_sec", "startup_timeout_ms", "headersHelper", "description", "tags"),
    *("initTimeout", "requestTimeout"),
}
_TRANSPORTS = {"sse": "sse", "http": "http", "streamablehttp": "http"}
_MOST_SECONDS = 3600


def servers_in(document: Any, path: Path) -> Json | None:
    """A host config's entries by name, or None for any other document."""
    if not isinstance(document, dict) or "policy" in document:
        return None
    if "name" in document and document.keys() & {"module", "cmd"}:
        return {str(document["name"]): document}
    # VS Code's settings hold the servers under `mcp`. Gemini CLI's say there which of them to start.
    mcp, project = as_table(document.get("mcp")), _claude_project(document)
    known = ("mcp_servers",) if path.suffix.lower() == ".toml" else ("mcpServers", "servers")
    sections = [scope[key] for scope in (mcp, document, project) for key in known if key in scope]
    if not sections and "extensions" in document and path.suffix.lower() != ".toml":
        sections = [document["extensions"]]
    if not sections:
        return None
    servers = {name: entry for each in sections for name, entry in _by_name(each or {}, path).items()}
    allowed = as_sequence(mcp.get("allowed") or [*servers])
    excluded = [*as_sequence(mcp.get("excluded")), *as_sequence(project.get("disabledMcpServers"))]
    return {name: entry for name, entry in servers.items() if name in allowed and name not in excluded}


def _by_name(servers: Any, path: Path) -> Json:
    if isinstance(servers, list) and all(isinstance(each, dict) and "name" in each for each in servers):
        return {str(each["name"]): each for each in servers}
    if not isinstance(servers, dict):
        raise SetupError(f"The servers of {path} must be a mapping from each name to its entry.")
    return servers


def _claude_project(document: Json) -> Json:
    """What Claude Code's own file says of the current folder, or else of the repository that it is in."""
    projects, here = as_table(document.get("projects")), Path.cwd()
    if not any("mcpServers" in as_table(each) for each in projects.values()):
        return {}
    repository = next((each for each in here.parents if (each / ".git").exists()), here)
    folder = here if here.as_posix() in projects or (here / ".git").exists() else repository
    return {"mcpServers": {}} | as_table(projects.get(folder.as_posix()))


class HostConfig:
    def __init__(self, document: Json, path: Path, variables: Variables) -> None:
        self.path, self.variables = path.resolve(), variables
        self.serving = [each for each in os.environ.get(SERVING, "").split(os.pathsep) if each]
        if str(self.path) in self.serving:
            raise SetupError(f"{path} is already served by the Ferrule that started this one.")
        self.folder = _workspace(path)
        self.is_goose = not document.keys() & {"mcpServers", "servers", "mcp", "mcp_servers", "projects"}
        self.given = {
            "workspaceFolder": str(self.folder),
            "workspaceFolderBasename": self.folder.name,
            "userHome": str(Path.home()),
            "pathSeparator": os.sep,
            "/": os.sep,
        }
        inputs = document.get("inputs")
        for each in inputs if isinstance(inputs, list) else ():
            name = f"input:{each.get('id')}" if isinstance(each, dict) and "default" in each else None
            if name and environment_name(name) not in os.environ:
                self.given[name] = to_text(each["default"])

    def tables(self, name: str, raw: Any) -> dict[str, Json]:
        """What one entry stands for, by skill name. Raises `SetupError` if it cannot be used."""
        entry = _normalised(raw)
        if entry.get("disabled") or not entry.get("enabled", True):
            return {}
        table: Json = {key: [*map(escape, entry[key])] for key in ("include", "exclude") if key in entry}
        kind = re.sub("[-_]", "", entry.get("type", "").lower())
        if kind in ("builtin", "platform"):
            spelling = entry.get("name", name).lower().replace(" ", "")
            own = GOOSE_BUILT_INS.get(spelling) or GOOSE_BUILT_INS.get(name)
            if own is None:
                raise SetupError(f"It is part of Goose. Ferrule has only {', '.join(GOOSE_BUILT_INS)}.")
            return {each: {"source": each, **table} for each in own}
        if kind not in ("", "stdio", "local", *_TRANSPORTS):
            raise SetupError(f"Its type is {entry['type']!r}. Ferrule runs stdio, http and sse servers.")
        if seconds := self._seconds(entry):
            table["timeout"] = seconds
        env = self._environment(entry)
        if entry.keys() & {"command", "module"}:
            launch = self._launch(entry, env)
            return {name: table | launch} if launch else {}
        if "url" not in entry:
            raise SetupError("It has neither a command nor a url.")
        return {name: table | self._remote(entry, env, _TRANSPORTS.get(kind))}

    def _seconds(self, entry: Json) -> float:
        timeout: float = entry.get("timeout", 300 if self.is_goose else 0)
        if timeout > _MOST_SECONDS and not self.is_goose:
            timeout /= 1000  # Some hosts count in seconds, and others in milliseconds.
        return float(entry.get("tool_timeout_sec", timeout))

    def _environment(self, entry: Json) -> Json:
        env: Json = {}
        if "envFile" in entry:
            env = _env_file(beside(self.folder, self.variables.expand(entry["envFile"], self.given)))
        written = {key: f"${{{key}}}" for key in entry.get("env_keys", ())}
        self.variables.used.update(entry.get("env_vars", ()))
        written |= {key: f"${{{key}}}" for key in entry.get("env_vars", ()) if key in os.environ}
        written |= _texts(entry.get("env", {}), "env")
        written = {key: _braced(value, os.environ) for key, value in written.items()}
        expanded: Json = self.variables.expand(written, env | self.given)
        return env | expanded

    def _launch(self, entry: Json, env: Json) -> Json | None:
        fields = {key: entry[key] for key in ("command", "args", "cwd") if key in entry}
        fields = self.variables.expand(fields, env | self.given)
        if "command" not in entry:
            fields["command"] = [sys.executable, "-m", entry["module"]]
            env = {"PYTHONPATH": str(self.path.parent)} | env
        launch = launch_settings(fields | {"env": env}, self.folder)
        if runs_ferrule(launch["command"]):
            named = (os.path.realpath(beside(Path(launch["cwd"]), word)) for word in launch["command"])
            if str(self.path) in named:
                return None  # The entry that `ferrule install` wrote, for this very file.
            launch["env"][SERVING] = os.pathsep.join([*self.serving, str(self.path)])
        return launch

    def _remote(self, entry: Json, env: Json, transport: str | None) -> Json:
        headers = {key: f"${{{name}}}" for key, name in entry.get("env_http_headers", {}).items()}
        if "bearer_token_env_var" in entry:
            headers["Authorization"] = f"Bearer ${{{entry['bearer_token_env_var']}}}"
        for key, value in _texts(entry.get("headers", {}), "headers").items():
            headers[key] = _braced(value, {*env, *os.environ})
        fields = {"url": entry["url"], "headers": headers}
        if isinstance(entry.get("oauth"), dict):
            given = {re.sub("[A-Z]", r"_\g<0>", key).lower(): each for key, each in entry["oauth"].items()}
            known = ("client_id", "client_secret", "scopes", "redirect_uri")
            fields["oauth"] = {key: given[key] for key in known if key in given}
        expanded: Json = self.variables.expand(fields, env | self.given)
        return expanded | ({"transport": transport} if transport else {})


def launch_settings(table: Json, folder: Path) -> Json:
    """A table with `command` and `args` as one list of words, and a folder for relative paths to start in."""
    table = dict(table)
    command, args = table["command"], table.pop("args", [])
    if isinstance(command, str):
        is_line = " " in command and not args and not os.path.isfile(beside(folder, command))
        try:
            command = split_command(command) if is_line else [command]
        except ValueError as error:
            raise Mistake(f"command: {error}.") from None
    if not (isinstance(command, list) and isinstance(args, list) and command and command[0]):
        raise Mistake('Write a command as "program" with a list of args, or as one list.')
    program, *words = _texts(dict(enumerate(command + args)), "args").values()
    table["cwd"] = cwd = beside(folder, str(table.get("cwd", "")))
    program = beside(Path(cwd), program) if os.path.dirname(program) else program
    if isinstance(table.get("env"), dict):
        table["env"] = _texts(table["env"], "env")
    return table | {"command": [program, *words]}


def runs_ferrule(command: Any) -> bool:
    return bool(re.search(r"\bferrule\b.*\bserve\b", to_text(command)))


def _normalised(raw: Any) -> Json:
    """An entry with each key in one spelling. A key that is far from every known one is a host's own."""
    if not isinstance(raw, dict):
        raise SetupError("It is not an object with a command or a url.")
    entry: Json = {_OURS.get(key) or key: value for key, value in raw.items() if value is not None}
    if entry.get("disabled") is True or entry.get("enabled") is False:
        return {"enabled": False}
    if raw.get("available_tools") == []:  # To Goose that means every tool, and to other hosts none.
        del entry["include"]
    if isinstance(raw.get("env"), dict) and isinstance(raw.get("envs"), dict):
        entry["env"] = raw["env"] | raw["envs"]
    for key in entry.keys() - {*_KEYS, *_HOSTS_OWN}:
        if nearest := suggest(key, [*_KEYS, *_OURS]):
            raise SetupError(f"{key}: unknown key.{nearest}")
    return checked({key: entry[key] for key in entry if key in _KEYS}, _KEYS)


def _texts(values: dict[Any, Any], where: str) -> dict[Any, str]:
    """Whole numbers and booleans as they were written. A fraction may have lost a zero, as 3.10 does."""
    for key, value in values.items():
        if isinstance(value, float | list | dict):
            raise Mistake(f"{where}: {key!r} is not text. Put its value in quotes.")
    return {key: to_text(value) for key, value in values.items() if value is not None}


def _braced(value: str, known: Any) -> str:
    """Goose and Gemini also read `$NAME`. Only a whole word that names a variable is taken for one."""
    return re.sub(r"(?<!\S)\$(\w+)(?!\S)", lambda it: f"${{{it[1]}}}" if it[1] in known else it[0], value)


def _env_file(path: str) -> Json:
    from dotenv import dotenv_values

    try:
        with open(path, encoding="utf-8-sig") as file:
            values = dotenv_values(stream=file, interpolate=False)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"Its envFile cannot be read: {error}") from None
    return {key: value for key, value in values.items() if value is not None}


def _workspace(path: Path) -> Path:
    """A project's config belongs to its project, and the user's own to wherever the user is working."""
    from platformdirs import user_config_path

    is_in_hosts_folder = path.parent.name in (".vscode", ".cursor", ".gemini", ".codex")
    folder = path.parent.parent if is_in_hosts_folder else path.parent
    home = Path.home()
    homes = (home / ".config", home / ".codeium", home / ".copilot", user_config_path(roaming=True))
    return Path.cwd() if folder == home or any(map(folder.is_relative_to, homes)) else folder
