"""Where each host keeps its servers, and how it spells one."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct
from platformdirs import user_config_path

from ferrule.core.data import Json


class Host(Struct, frozen=True):
    file: Callable[[], Path]
    section: str = "mcpServers"
    program_key: str = "command"
    env_key: str = "env"
    fields: Callable[[str], Json] = lambda name: {}
    """What else a new entry of this name needs."""
    forward: Callable[[list[str]], Json] = lambda variables: {}
    """The fields that pass these variables on, for a host that withholds its environment."""
    starts_in_project: bool = True
    """Otherwise a server may start in `/` or the home folder, which must not become the workspace."""


def _folder(variable: str, default: str = "") -> Path:
    return Path(os.environ.get(variable) or Path.home() / default)


def _application(name: str) -> Path:
    return user_config_path(name, appauthor=False, roaming=True)


def _goose_file() -> Path:
    if sys.platform == "win32":
        return _application("Block") / "goose/config/config.yaml"
    return _folder("XDG_CONFIG_HOME", ".config") / "goose/config.yaml"


def _goose_fields(name: str) -> Json:
    return {"enabled": True, "type": "stdio", "name": name, "description": "Ferrule's tools", "timeout": 300}


HOSTS = {
    "goose": Host(_goose_file, "extensions", "cmd", "envs", _goose_fields),
    "claude-code": Host(
        lambda: _folder("CLAUDE_CONFIG_DIR") / ".claude.json", fields=lambda name: {"type": "stdio"}
    ),
    "claude-desktop": Host(
        lambda: _application("Claude") / "claude_desktop_config.json", starts_in_project=False
    ),
    "cursor": Host(lambda: Path.home() / ".cursor/mcp.json", starts_in_project=False),
    "vscode": Host(
        lambda: _application("Code") / "User/mcp.json",
        "servers",
        fields=lambda name: {"type": "stdio"},
        starts_in_project=False,
    ),
    "codex": Host(
        lambda: _folder("CODEX_HOME", ".codex") / "config.toml",
        "mcp_servers",
        forward=lambda variables: {"env_vars": variables},
    ),
    "gemini": Host(
        lambda: _folder("GEMINI_CLI_HOME") / ".gemini/settings.json",
        forward=lambda variables: {"env": {name: f"${name}" for name in variables if name in os.environ}},
    ),
}
