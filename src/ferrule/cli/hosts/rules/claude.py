"""This module reads Claude Code's settings, which name a server's tools as `mcp__SERVER__TOOL`."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from msgspec import Struct

from ferrule.cli.hosts.rules.rule import HostRule, Kind, Scope, read_rules
from ferrule.core.data import as_sequence, to_text

# Claude Code ignores an MCP rule that has parentheses.
_RULE = re.compile(r"mcp__([A-Za-z0-9_*-]+)")


class _Permissions(Struct):
    deny: list[str] | str | None = None
    ask: list[str] | str | None = None


class _Settings(Struct, rename="camel"):
    permissions: _Permissions | None = None
    hooks: Any = None
    disabled_mcpjson_servers: list[str] | str | None = None


def rules(scope: Scope) -> Iterator[HostRule]:
    for path, settings in _settings(scope.projects).items():
        permissions = settings.permissions or _Permissions()
        for text in as_sequence(permissions.deny or []):
            yield from _rules_for("deny", text, path, scope.servers)
        for text in as_sequence(permissions.ask or []):
            yield from _rules_for("ask", text, path, scope.servers)


def rejected_servers(projects: list[Path]) -> set[str]:
    """Return the servers of a project's .mcp.json that the user has told Claude Code not to start."""
    names: set[str] = set()
    for settings in _settings(projects).values():
        names.update(as_sequence(settings.disabled_mcpjson_servers or []))
    return names


def hooked_servers(scope: Scope) -> Iterator[tuple[str, Path]]:
    """Yield each server of which a hook names a tool, with the hook's file."""
    for path, settings in _settings(scope.projects).items():
        hooks = to_text(settings.hooks)
        for server in scope.servers:
            if f"mcp__{_as_claude_spells(server)}__" in hooks:
                yield server, path


def _settings(projects: list[Path]) -> dict[Path, _Settings]:
    user_folder = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
    paths = [user_folder / "settings.json"]
    for folder in projects:
        paths += [folder / ".claude/settings.json", folder / ".claude/settings.local.json"]
    return {path: read_rules(path, _Settings) for path in paths}


def _rules_for(kind: Kind, text: str, path: Path, servers: list[str]) -> Iterator[HostRule]:
    """Yield a rule for each server that `mcp__SERVER` or `mcp__SERVER__TOOL` covers. Either may be a glob."""
    match = _RULE.fullmatch(text.strip())
    if not match:
        return
    name = match[1]
    server_glob, _, tool_glob = name.partition("__")
    for server in servers:
        spelling = _as_claude_spells(server)
        if name == spelling or name.startswith(f"{spelling}__"):  # The server's own name may contain `__`.
            yield HostRule(kind, server, name.removeprefix(spelling).removeprefix("__") or "*", path)
        elif "*" in server_glob and fnmatchcase(spelling, server_glob):
            yield HostRule(kind, server, tool_glob or "*", path)


def _as_claude_spells(server: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", server)
