"""This module reads the limits that Claude Code's settings put on its servers, so that an import keeps them.

Those limits name a server's tools as `mcp__SERVER__TOOL`. Behind Ferrule the tools have other names.
"""

import os
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from ferrule.core.data import Json, as_sequence, as_table, to_text
from ferrule.core.names import legal_name
from ferrule.sources.documents import read_document

# Claude Code ignores an MCP rule that has parentheses.
_RULE = re.compile(r"mcp__([A-Za-z0-9_*-]+)")


class ClaudeSettings:
    """ClaudeSettings holds the settings files that apply to the servers of one Claude Code config.

    Args:
        document: The config's content.
        project: The project that the config belongs to. The user's own config serves every project.
    """

    def __init__(self, document: Json, project: Path | None) -> None:
        projects = [project] if project else [Path.cwd(), *map(Path, as_table(document.get("projects")))]
        user_folder = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
        paths = [user_folder / "settings.json"]
        for folder in projects:
            paths += [folder / ".claude/settings.json", folder / ".claude/settings.local.json"]
        self._files = {path: as_table(read_document(path)) for path in paths if os.path.isfile(path)}

    def rejected_servers(self) -> set[str]:
        """Return the servers of a project's .mcp.json that the user has told Claude Code not to start."""
        names: set[str] = set()
        for settings in self._files.values():
            names.update(map(to_text, as_sequence(settings.get("disabledMcpjsonServers"))))
        return names

    def rules(self, table_names: Mapping[str, str]) -> Iterator[tuple[str, str, Path]]:
        """Yield the kind, Ferrule's spelling and the file of each deny or ask rule on these servers.

        Args:
            table_names: The name of each server's table in ferrule.toml, keyed by its name in the host.
        """
        for path, settings in self._files.items():
            for kind in ("deny", "ask"):
                for text in as_sequence(as_table(settings.get("permissions")).get(kind)):
                    if rule := _RULE.fullmatch(to_text(text).strip()):
                        for translated in _translated(rule[1], table_names):
                            yield kind, translated, path

    def files_with_hooks_on(self, server: str) -> list[Path]:
        """Return the files that have a hook which names one of a server's tools."""
        name = f"mcp__{_as_claude_spells(server)}__"
        return [path for path, settings in self._files.items() if name in to_text(settings.get("hooks"))]


def _translated(rule: str, table_names: Mapping[str, str]) -> Iterator[str]:
    """Yield Ferrule's rule for each server that `SERVER` or `SERVER__TOOL` covers. Either may be a glob."""
    server_glob, _, tool_glob = rule.partition("__")
    for server, table_name in table_names.items():
        spelling = _as_claude_spells(server)
        if rule == spelling or rule.startswith(f"{spelling}__"):  # The server's own name may contain `__`.
            tool = rule.removeprefix(spelling).removeprefix("__")
        elif "*" in server_glob and fnmatchcase(spelling, server_glob):
            tool = tool_glob
        else:
            continue
        if tool and "*" not in tool:
            yield legal_name(f"{table_name}__{tool}")
        else:
            yield legal_name(f"{table_name}__") + (tool or "*")


def _as_claude_spells(server: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", server)
