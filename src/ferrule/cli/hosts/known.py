"""This module describes where each host keeps its servers, and the format of its entries."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from ferrule.core.data import Json
from ferrule.core.errors import SetupError
from ferrule.core.names import suggest
from ferrule.sources.config.variables import REFERENCE

_SPELLINGS = {"vs-code": "vscode", "gemini-cli": "gemini"}


class Host(Struct, frozen=True):
    """A Host is a program that starts MCP servers, such as Codex or Cursor."""

    name: str
    file: Callable[[], Path]
    """Return the path of the user's own config."""
    project_file: str = ""
    section: str = "mcpServers"
    program_key: str = "command"
    env_key: str = "env"
    defaults: Callable[[str], Json] = lambda name: {}
    """Return the other fields that an entry of this name needs. The user may change them."""
    stdio_fields: Json = {}
    remote: Callable[[str, dict[str, str]], Json] | None = None
    """Return the fields for a URL and its headers. It is None if the file cannot hold a remote server."""
    forward: Callable[[list[str]], Json] = lambda variables: {}
    """Return the fields that pass these variables on, if the host withholds its environment."""
    starts_in_project: bool = True
    """This is true if the host starts servers in the project's folder.

    Otherwise a server may start in `/` or the home folder, which must not become the workspace.
    """
    has_enabled_flag: bool = False
    """This is true if `enabled = false` in an entry stops the host from starting that server."""


def host_named(name: str) -> Host:
    host = HOSTS.get(_SPELLINGS.get(name, name))
    if host is None:
        raise SetupError(f"The hosts are {', '.join(HOSTS)}.{suggest(name, HOSTS)}")
    return host


def host_of(path: Path, document: Json) -> Host:
    """Return the host that reads a config, judging by the file's location or else by its content."""
    for host in HOSTS.values():
        if path.resolve() == host.file().resolve():
            return host
    for host in HOSTS.values():
        if path.match(host.project_file or host.file().name) and host.section in document:
            return host
    if "servers" in document or "mcp" in document:
        return HOSTS["gemini" if "mcpServers" in document else "vscode"]
    if "mcp_servers" in document:
        return HOSTS["codex"]
    if "mcpServers" in document or "projects" in document:
        return HOSTS["claude-code"]
    return HOSTS["goose"]


def _folder(variable: str, default: str = "") -> Path:
    return Path(os.environ.get(variable) or Path.home() / default)


def _application_folder(name: str) -> Path:
    """Return where an Electron application keeps its settings. On macOS those ignore XDG_CONFIG_HOME."""
    if sys.platform == "darwin":
        return Path.home() / "Library/Application Support" / name
    if sys.platform == "win32":
        return _folder("APPDATA", "AppData/Roaming") / name
    return _folder("XDG_CONFIG_HOME", ".config") / name


def _claude_desktop_file() -> Path:
    folder = _application_folder("Claude")
    if sys.platform == "win32":  # The MSIX build uses a private folder instead.
        packages = _folder("LOCALAPPDATA", "AppData/Local") / "Packages"
        folder = min(packages.glob("Claude_*/LocalCache/Roaming/Claude"), default=folder)
    return folder / "claude_desktop_config.json"


def _goose_file() -> Path:
    if sys.platform == "win32":
        return _application_folder("Block") / "goose/config/config.yaml"
    return _folder("XDG_CONFIG_HOME", ".config") / "goose/config.yaml"


def _without_empty(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value}


def _typed_remote(url: str, headers: dict[str, str]) -> Json:
    return _without_empty({"type": "http", "url": url, "headers": headers})


def _editor_remote(url: str, headers: dict[str, str]) -> Json:
    def for_editor(text: str) -> str:
        return re.sub(r"\$\{(\w+)\}", r"${env:\1}", text)

    return _typed_remote(for_editor(url), {name: for_editor(value) for name, value in headers.items()})


def _goose_remote(url: str, headers: dict[str, str]) -> Json:
    variables = [match[2] for text in (url, *headers.values()) for match in REFERENCE.finditer(text)]
    return _without_empty({"type": "streamable_http", "uri": url, "headers": headers, "env_keys": variables})


def _codex_remote(url: str, headers: dict[str, str]) -> Json:
    """Return Codex's fields for a remote server.

    Codex expands no variables in text, but it can take a bearer token or a whole header from one.
    """
    fields: Json = {"url": url}
    for name, value in headers.items():
        if name.lower() == "authorization" and (token := re.fullmatch(r"Bearer \$\{(\w+)\}", value)):
            fields["bearer_token_env_var"] = token[1]
        elif whole := re.fullmatch(r"\$\{(\w+)\}", value):
            fields.setdefault("env_http_headers", {})[name] = whole[1]
        else:
            fields.setdefault("http_headers", {})[name] = value
    if any(map(REFERENCE.search, [url, *fields.get("http_headers", {}).values()])):
        raise SetupError("Codex takes a variable only as a whole header or as a Bearer token. Try --local.")
    return fields


_HOSTS = [
    Host(
        "goose",
        _goose_file,
        section="extensions",
        program_key="cmd",
        env_key="envs",
        defaults=lambda name: {
            "enabled": True,
            "name": name,
            "description": "Ferrule's tools",
            "timeout": 300,
        },
        stdio_fields={"type": "stdio"},
        remote=_goose_remote,
        has_enabled_flag=True,
    ),
    Host(
        "claude-code",
        lambda: _folder("CLAUDE_CONFIG_DIR") / ".claude.json",
        ".mcp.json",
        stdio_fields={"type": "stdio"},
        remote=_typed_remote,
    ),
    Host("claude-desktop", _claude_desktop_file, starts_in_project=False),
    Host(
        "cursor",
        lambda: Path.home() / ".cursor/mcp.json",
        ".cursor/mcp.json",
        remote=_editor_remote,
        starts_in_project=False,
    ),
    Host(
        "vscode",
        lambda: _application_folder("Code") / "User/mcp.json",
        ".vscode/mcp.json",
        section="servers",
        stdio_fields={"type": "stdio"},
        remote=_editor_remote,
        starts_in_project=False,
    ),
    Host(
        "codex",
        lambda: _folder("CODEX_HOME", ".codex") / "config.toml",
        ".codex/config.toml",
        section="mcp_servers",
        # Unless a server is required, Codex starts a model turn without its tools after one second.
        defaults=lambda name: {"required": True},
        remote=_codex_remote,
        forward=lambda variables: {"env_vars": variables},
        has_enabled_flag=True,
    ),
    Host(
        "gemini",
        lambda: _folder("GEMINI_CLI_HOME") / ".gemini/settings.json",
        ".gemini/settings.json",
        remote=lambda url, headers: _without_empty({"httpUrl": url, "headers": headers}),
        forward=lambda variables: {"env": {name: f"${name}" for name in variables if name in os.environ}},
    ),
]
HOSTS = {host.name: host for host in _HOSTS}
