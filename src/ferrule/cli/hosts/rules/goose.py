"""This module reads Goose's permission.yaml, which names a server's tools as `SERVER__TOOL`."""

import re
from collections.abc import Iterator

from msgspec import Struct

from ferrule.cli.hosts.rules.rule import HostRule, Kind, Scope, read_rules
from ferrule.core.data import as_table


class _Levels(Struct):
    never_allow: list[str] | None = None
    ask_before: list[str] | None = None


class _Permissions(Struct):
    # The file's other part, `smart_approve`, holds a model's guesses and not the user's choices.
    user: _Levels | None = None


def rules(scope: Scope) -> Iterator[HostRule]:
    prefixes = {server: _prefix(server, scope) for server in scope.servers}
    for config in (scope.path, scope.user_file):
        path = config.with_name("permission.yaml")
        levels = read_rules(path, _Permissions).user or _Levels()
        lists: dict[Kind, list[str] | None] = {"deny": levels.never_allow, "ask": levels.ask_before}
        for kind, names in lists.items():
            for name in names or ():
                for server, prefix in prefixes.items():
                    if name.startswith(prefix):
                        yield HostRule(kind, server, name.removeprefix(prefix), path)


def _prefix(server: str, scope: Scope) -> str:
    """Return the start of a server's tools' names. Goose makes it from the entry's `name`, not its key."""
    entry = as_table(as_table(scope.document.get("extensions")).get(server))
    name = re.sub(r"\s", "", str(entry.get("name") or server))
    return re.sub(r"[^A-Za-z0-9_-]", "_", name).lower() + "__"
