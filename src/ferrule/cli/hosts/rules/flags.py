"""This module turns a host's rules into flags for Ferrule's entry in that host.

They are flags and not part of the ferrule.toml, because other hosts may share that.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import product

from ferrule.cli.hosts.known import HOSTS
from ferrule.cli.hosts.rules import claude, codex, cursor, gemini, goose, vscode
from ferrule.cli.hosts.rules.rule import HostRule, Scope
from ferrule.cli.hosts.servers import HostServers, Server
from ferrule.core.data import Json, as_table
from ferrule.core.names import legal_name

_READERS: dict[str, Callable[[Scope], Iterable[HostRule]]] = {
    "claude-code": claude.rules,
    "codex": codex.rules,
    "cursor": cursor.rules,
    "gemini": gemini.rules,
    "goose": goose.rules,
    "vscode": vscode.rules,
}
_SAME_SERVER_KEYS = ("command", "env", "url", "headers")
"""Entries that agree in these keys are one server, whatever their hosts call it."""
_UNREAD = {
    "claude-code": "managed settings",
    "claude-desktop": "tool permissions",
    "codex": "hooks or managed settings",
    "cursor": "hooks, other projects' rules or the tools that are switched off in its editor",
    "gemini": "hooks, other projects' settings, or admins' and extensions' policies",
    "vscode": "hooks, other projects' settings or the tools that are switched off in its tool picker",
}


class CarriedRules:
    """CarriedRules holds the flags that take the place of the rules on one config's servers.

    Ferrule's entry serves every table, so a rule on a server holds for each server of that name or with
    the same settings, whichever config it came from.

    Args:
        imported: The servers of all the configs that are being imported.
        tables: All the tables of the ferrule.toml, by name.
    """

    def __init__(self, config: HostServers, imported: list[Server], tables: Json) -> None:
        self.flags: dict[str, str] = {}
        """Each flag, with the note that explains it."""
        self.warnings: list[str] = []
        """A note on each guard that no flag replaces."""
        self._tables = tables
        self._table_names = _table_names(config, imported, tables)
        host = config.host
        scope = Scope(config.path, config.document, host.file(), config.projects, list(self._table_names))
        for server in config.servers:
            self._carry_filters(server, scope)
        if host.name in _READERS:
            for rule in _READERS[host.name](scope):
                self._carry(rule)
        if host.name == "claude-code":
            for name, path in claude.hooked_servers(scope):
                endings = " or ".join(f"{table_name}__TOOL" for table_name in self._table_names[name])
                self.warnings.append(
                    f"A hook in {path} names a tool of {name}, and will stop matching. "
                    f"Those tools' names now end in {endings}."
                )
        if host.name in _UNREAD:
            self.warnings.append(
                f"Ferrule does not read {host.name}'s {_UNREAD[host.name]}. "
                "If those limit a tool of these servers, set the limit again for the tool's new name."
            )

    def _carry(self, rule: HostRule) -> None:
        for text in self._spellings(rule):
            flag = f"--{rule.kind}={text}"
            note = f"Its entry has {flag}, in place of a rule in {rule.file}."
            if rule.condition:
                note += f" That rule was limited by {rule.condition}, but the flag covers every call."
            self.flags.setdefault(flag, note)

    def _carry_filters(self, server: Server, scope: Scope) -> None:
        """Keep an entry's lists of tools, which another host's table for the same server may lack."""
        name = server.keys[-1]
        for tool in server.table.get("exclude", ()):
            self._carry(HostRule("deny", name, tool, scope.path))
        if "include" not in server.table:
            return
        for table_name in self._table_names[name]:
            included = as_table(self._tables[table_name]).get("include", ["*"])
            if any(tool not in server.table["include"] for tool in included):
                self.warnings.append(
                    f"{scope.path} allows only some tools of {name}, but the table {table_name} offers more. "
                    "Give that table the same `include`."
                )

    def _spellings(self, rule: HostRule) -> Iterator[str]:
        """Yield a rule in Ferrule's spelling, once for each table that it is needed for."""
        glob = re.sub(r"[^A-Za-z0-9_*?-]", "_", rule.tool)
        if rule.server is None:
            yield f"*__{glob}"
            return
        for table_name in self._table_names.get(rule.server, ()):
            if rule.tool in as_table(self._tables[table_name]).get("exclude", ()):
                continue
            if "*" in glob or "?" in glob:
                yield legal_name(f"{table_name}__") + glob
            else:
                yield legal_name(f"{table_name}__{rule.tool}")


def _table_names(config: HostServers, imported: list[Server], tables: Json) -> dict[str, list[str]]:
    """Return the names of the tables, keyed by each name that a host may have for their servers."""
    pairs = [(server.keys[-1], server.table_name) for server in imported]
    own_tables = {server.table_name for server in config.servers}
    for server, other in product(config.servers, imported):
        is_same = all(server.table.get(key) == other.table.get(key) for key in _SAME_SERVER_KEYS)
        if is_same and other.table_name not in own_tables:  # A host's own entries keep their own rules.
            pairs.append((server.keys[-1], other.table_name))
    for table_name in tables:
        pairs.append((table_name, table_name))
        name, _, suffix = table_name.rpartition("_")
        if suffix in HOSTS or suffix.isdigit():  # An earlier import may have renamed it.
            pairs.append((name, table_name))
    table_names: dict[str, list[str]] = {}
    for name, table_name in dict.fromkeys(pairs):
        table_names.setdefault(name, []).append(table_name)
    return table_names
