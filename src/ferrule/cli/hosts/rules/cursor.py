"""This module reads the deny rules of Cursor's CLI, which name a server's tools as `Mcp(SERVER:TOOL)`."""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct

from ferrule.cli.hosts.rules.rule import HostRule, Scope, read_rules

_RULE = re.compile(r"Mcp\(([^:]+):?(.*)\)", re.IGNORECASE)


class _Permissions(Struct):
    deny: list[str] | None = None


class _Config(Struct):
    permissions: _Permissions | None = None


def rules(scope: Scope) -> Iterator[HostRule]:
    for path in _files(scope):
        permissions = read_rules(path, _Config).permissions or _Permissions()
        for text in permissions.deny or ():
            if match := _RULE.fullmatch(text.strip()):
                for server in scope.servers:
                    if fnmatchcase(server.lower(), match[1].strip().lower()):
                        yield HostRule("deny", server, match[2].strip() or "*", path)


def _files(scope: Scope) -> list[Path]:
    folders = [scope.user_file.parent]
    if folder := os.environ.get("CURSOR_CONFIG_DIR"):
        folders.append(Path(folder))
    if folder := os.environ.get("XDG_CONFIG_HOME"):
        folders.append(Path(folder, "cursor"))
    user_files = [folder / "cli-config.json" for folder in folders]
    return user_files + [project / ".cursor/cli.json" for project in scope.projects]
