"""This module reads the tools for which VS Code's settings always ask, named as `SERVER/TOOL` or `TOOL`."""

import re
from collections.abc import Iterator

from msgspec import Struct, field

from ferrule.cli.hosts.rules.rule import HostRule, Scope, read_rules


class _Settings(Struct):
    eligible: dict[str, bool] | None = field(default=None, name="chat.tools.eligibleForAutoApproval")


def rules(scope: Scope) -> Iterator[HostRule]:
    paths = [config.with_name("settings.json") for config in (scope.path, scope.user_file)]
    for path in paths + [project / ".vscode/settings.json" for project in scope.projects]:
        for name, is_eligible in (read_rules(path, _Settings).eligible or {}).items():
            if is_eligible:
                continue
            prefix, _, tool = name.rpartition("/")
            servers = [server for server in scope.servers if _as_vscode_spells(server) == prefix.lower()]
            for server in servers:
                yield HostRule("ask", server, tool, path)
            # VS Code has aliases for some servers, so a prefix that is not known may still mean one of ours.
            if not servers and "*" not in tool:
                yield HostRule("ask", None, tool, path)


def _as_vscode_spells(server: str) -> str:
    return re.sub(r"\s+", "-", server.lower())
