"""This module reads Gemini CLI's settings and policies, which name a server's tools as `mcp_SERVER_TOOL`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from ferrule.cli.hosts.rules.rule import HostRule, Kind, Scope, read_rules
from ferrule.core.data import as_sequence
from ferrule.sources.source import path_from


class _Tools(Struct, rename="camel"):
    exclude: list[str] | None = None
    confirmation_required: list[str] | None = None


class _Servers(Struct):
    excluded: list[str] | None = None


class _Switch(Struct):
    enabled: bool = True


class _Settings(Struct, rename="camel"):
    mcp: _Servers | None = None
    tools: _Tools | None = None
    policy_paths: list[str] | None = None


class _PolicyRule(Struct, rename="camel"):
    decision: Literal["allow", "deny", "ask_user"]
    tool_name: str | list[str] = "*"
    mcp_name: str = ""
    args_pattern: Any = None
    tool_annotations: Any = None
    modes: Any = None
    interactive: Any = None
    subagent: Any = None

    def condition(self) -> str:
        """Return the names of the fields that limit the rule to some calls."""
        fields = {
            "argsPattern": self.args_pattern,
            "toolAnnotations": self.tool_annotations,
            "modes": self.modes,
            "interactive": self.interactive,
            "subagent": self.subagent,
        }
        return " and ".join(name for name, value in fields.items() if value is not None)


class _Policy(Struct):
    rule: list[_PolicyRule] = []


def rules(scope: Scope) -> Iterator[HostRule]:
    yield from _disabled_servers(scope)
    # Gemini CLI does not load a project's own policies folder.
    places = [scope.user_file.with_name("policies")]
    project_files = [project / ".gemini/settings.json" for project in scope.projects]
    for path in [scope.path, scope.user_file, *project_files]:
        settings = read_rules(path, _Settings)
        yield from _settings_rules(settings, path, scope.servers)
        places += [Path(path_from(scope.projects[0], place)) for place in settings.policy_paths or ()]
    for place in places:
        for path in [place] if place.suffix == ".toml" else sorted(place.glob("*.toml")):
            yield from _policy_rules(path, scope.servers)


def _disabled_servers(scope: Scope) -> Iterator[HostRule]:
    """Yield a rule for each server that the user has switched off with `/mcp disable`."""
    path = scope.user_file.with_name("mcp-server-enablement.json")
    switches = read_rules(path, dict[str, _Switch])
    for server in scope.servers:
        if not switches.get(server.strip().lower(), _Switch()).enabled:
            yield HostRule("deny", server, "*", path)


def _settings_rules(settings: _Settings, path: Path, servers: list[str]) -> Iterator[HostRule]:
    for server in (settings.mcp or _Servers()).excluded or ():
        yield HostRule("deny", server, "*", path)
    tools = settings.tools or _Tools()
    for name in tools.exclude or ():
        covered = list(_tools_named(name, servers))
        for server, tool in covered:
            yield HostRule("deny", server, tool, path)
        # This list alone also takes a tool's short name, and then hides that tool of every server.
        if not covered and re.fullmatch(r"[\w.:-]+", name):
            yield HostRule("deny", None, name, path)
    for name in tools.confirmation_required or ():
        for server, tool in _tools_named(name, servers):
            yield HostRule("ask", server, tool, path)


def _policy_rules(path: Path, servers: list[str]) -> Iterator[HostRule]:
    for rule in read_rules(path, _Policy).rule:
        if rule.decision == "allow":
            continue
        kind: Kind = "deny" if rule.decision == "deny" else "ask"
        for name in as_sequence(rule.tool_name):
            if rule.mcp_name in servers:
                covered = [(rule.mcp_name, name)]
            elif rule.mcp_name == "*":
                covered = list(_tools_named(f"mcp_*_{name}", servers))
            elif rule.mcp_name:
                continue
            else:
                covered = list(_tools_named(name, servers))
            for server, tool in covered:
                yield HostRule(kind, server, tool, path, rule.condition())


def _tools_named(name: str, servers: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each server and tool that `mcp_SERVER_TOOL` may mean. Either part may be `*`.

    A rule on every tool of every server yields nothing, because it goes on matching in the host.
    """
    if name == "mcp_*_*":
        return
    for server in servers:
        spelling = re.sub(r"[^A-Za-z0-9_.:-]", "_", server)
        # Older releases named a tool `SERVER__TOOL`.
        for prefix in ("mcp_*_", f"mcp_{server}_", f"mcp_{spelling}_", f"{server}__"):
            if name.startswith(prefix):
                # Gemini CLI puts three dots in place of the middle of a long name.
                yield server, re.sub(r"\.\.\..*", "*", name.removeprefix(prefix))
