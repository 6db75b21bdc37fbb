"""This module reads the approval modes in Codex's server tables. A project's table adds to the user's."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from ferrule.cli.hosts.rules.rule import HostRule, Scope, read_rules

_Mode = Literal["auto", "approve", "prompt", "writes"]


class _Tool(Struct):
    approval_mode: _Mode = "auto"


class _Server(Struct):
    default_tools_approval_mode: _Mode = "auto"
    tools: dict[str, _Tool] = {}
    disabled_tools: list[str] = []


class _Config(Struct):
    mcp_servers: dict[str, _Server] = {}


def rules(scope: Scope) -> Iterator[HostRule]:
    project_files = [folder / ".codex/config.toml" for folder in scope.projects]
    for path in [scope.path, scope.user_file, *project_files]:
        for name, server in read_rules(path, _Config).mcp_servers.items():
            for tool in server.disabled_tools:
                yield HostRule("deny", name, tool, path)
            modes = {tool: settings.approval_mode for tool, settings in server.tools.items()}
            modes["*"] = server.default_tools_approval_mode
            for tool, mode in modes.items():
                if mode == "prompt":
                    yield HostRule("ask", name, tool, path)
                elif mode == "writes":
                    yield HostRule("ask", name, tool, path, 'the mode "writes"')
