"""This module reads a host's servers as tables for a ferrule.toml in another folder."""

import os
from pathlib import Path
from typing import Any

from msgspec import Struct

from ferrule.cli.hosts.entries import starts_ferrule
from ferrule.cli.hosts.known import host_of
from ferrule.cli.hosts.rules.claude import rejected_servers
from ferrule.core.data import Json, as_table, map_strings, to_text
from ferrule.core.errors import SetupError
from ferrule.sources.config.hosts import HostConfig, server_sections, servers_in
from ferrule.sources.config.launch import command_words
from ferrule.sources.config.loader import Entry
from ferrule.sources.config.variables import (
    REFERENCE,
    Variables,
    as_literal,
    environment_name,
    substitute,
    workspace_variables,
)
from ferrule.sources.documents import read_document
from ferrule.sources.load import Loader


class Server(Struct):
    keys: list[str]
    """The key path of the server's entry in the host's config. The last key is its name."""
    table: Json
    table_name: str = ""
    """The name of its table in ferrule.toml, once it has been merged into that."""


class HostServers:
    """HostServers reads the servers that a host starts from one config."""

    def __init__(self, path: Path) -> None:
        self.path = path
        document = read_document(path) or {}
        if not isinstance(document, dict):
            raise SetupError(f"{path} is not a host's config.")
        self.document: Json = document
        self.host = host_of(path, document)
        self.servers: list[Server] = []
        self.left_out: list[str] = []
        """The reason why each server that is not imported was left out."""
        self.inputs: dict[str, str] = {}
        """VS Code's `${input:...}` references, keyed by the environment variable that replaces each."""
        self._config = HostConfig(document, path)
        self.projects = [Path.cwd(), *map(Path, as_table(document.get("projects")))]
        """The projects whose settings apply. The user's own config serves this one, and any that it lists."""
        if self._config.project:
            self.projects = [self._config.project]
        rejected: set[str] = set()
        if self.host.name == "claude-code" and path.name == self.host.project_file:
            rejected = rejected_servers(self.projects)
        started = servers_in(document, path) or {}
        sections = server_sections(document, path) if started else {}
        self.section = next((keys for keys in sections if keys[0] != "projects"), (self.host.section,))
        self.entries = as_table(sections.get(self.section, document.get(self.host.section)))
        """All the entries in the section that holds Ferrule's, by name."""
        for keys, entries in sections.items():
            if not isinstance(entries or {}, dict):
                raise SetupError(f"The servers of {path} must be a mapping from each name to its entry.")
            for name, entry in as_table(entries).items():
                if name in rejected:
                    self.left_out.append(f"{name}: Claude Code's disabledMcpjsonServers lists it.")
                elif name in started:
                    self._add([*keys, name], entry)
                elif "projects" in document:
                    self.left_out.append(f"{name}: it is switched off for this project only.")
        for folder, project in as_table(document.get("projects")).items():
            if ("projects", folder, "mcpServers") not in sections:
                for name in as_table(as_table(project).get("mcpServers")):
                    self.left_out.append(f"{name}: it belongs to {folder}. Import it from there.")

    def _add(self, keys: list[str], entry: Any) -> None:
        if as_table(entry).get("type") in ("builtin", "platform"):
            return
        if starts_ferrule(entry):
            self.left_out.append(f"{keys[-1]}: it starts Ferrule already.")
            return
        project = Path(keys[1]) if keys[0] == "projects" else self._config.project
        self._config.optional_variables.clear()
        try:
            for table in self._config.tables(keys[-1], entry).values():
                self._check(keys[-1], entry, table)
                self.servers.append(Server(keys, self._portable(table, project)))
        except SetupError as error:
            self.left_out.append(f"{keys[-1]}: {error}")

    def _check(self, name: str, entry: Json, table: Json) -> None:
        """Raise `SetupError` for a server that works in its host but would not work in Ferrule."""
        if "headersHelper" in entry or entry.get("authProviderType") not in (None, "dynamic_discovery"):
            raise SetupError(f"It gets its credentials in a way that only {self.host.name} has.")
        try:
            resolved = self._config.resolved(table, Variables())
        except SetupError:
            return  # The host may have variables that this shell lacks.
        Loader().build_server(Entry(name, resolved or {}))

    def _portable(self, table: Json, project: Path | None) -> Json:
        """Return a table that starts the same server from a ferrule.toml in any folder."""
        table = dict(table)
        if "command" in table:
            words = command_words(table.pop("command"), table.pop("args", []), self._config.folder)
            cwd = table.get("cwd", "")
            if not (os.path.isabs(cwd) or cwd.startswith(("~", "$"))):
                cwd = f"${{workspaceFolder}}/{cwd}".rstrip("/")
            for name in sorted(self._config.optional_variables):
                if table["env"].get(name) in (None, f"${{{name}}}"):
                    table["env"][name] = f"${{{name}:-}}"
            table = {"command": words} | table | {"cwd": cwd}
        else:
            table = {"url": table["url"]} | table
        if project:
            table = substitute(table, map_strings(as_literal, workspace_variables(project)))
        names = {reference[2] for reference in REFERENCE.finditer(to_text(table))}
        inputs = {name: environment_name(name) for name in names if name.startswith("input:")}
        self.inputs |= {variable: f"${{{name}}}" for name, variable in inputs.items()}
        table = substitute(table, {name: f"${{{variable}}}" for name, variable in inputs.items()})
        return {key: value for key, value in table.items() if value != {}}
