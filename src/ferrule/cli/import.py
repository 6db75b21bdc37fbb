"""Merge the servers of hosts' configs into one ferrule.toml. --replace puts Ferrule in their place."""

import os
import shutil
import sys
from argparse import ArgumentParser, Namespace
from itertools import chain, count
from pathlib import Path

from ferrule.cli.hosts.edits import HostEdits, recorded_files
from ferrule.cli.hosts.entries import (
    add_entry,
    advice_on_variables,
    arguments_of,
    entries_serving,
    local_entry,
    variables_of,
)
from ferrule.cli.hosts.known import HOSTS, Host
from ferrule.cli.hosts.limits import CARRIED_FLAGS, extended_flags
from ferrule.cli.hosts.merged import MergedConfig
from ferrule.cli.hosts.rules.flags import CarriedRules
from ferrule.cli.hosts.servers import HostServers
from ferrule.cli.options import DONE
from ferrule.cli.output import print_text
from ferrule.cli.terminal import confirm, is_attended
from ferrule.core.data import Json
from ferrule.core.errors import SetupError
from ferrule.core.masking import mask
from ferrule.sources.source import Source


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="*", type=Path, metavar="FILE", help="a host's config (default: those that are found)"
    )
    parser.add_argument(
        "--output",
        type=Path,
        default="ferrule.toml",
        metavar="FILE",
        help="the config to write or add to (default: ferrule.toml)",
    )
    parser.add_argument(
        "--replace", action="store_true", help="point each host at Ferrule, and switch off its old entries"
    )
    parser.add_argument("--name", help="the name of Ferrule's entry in each host (default: ferrule)")
    parser.add_argument("--dry-run", action="store_true", help="print the config, and write nothing")


def run(options: Namespace) -> int:
    named = dict.fromkeys(path.expanduser().absolute() for path in options.files)
    configs = list(map(HostServers, named)) or _offered_configs()
    servers = [server for config in configs for server in config.servers]
    merged = MergedConfig(options.output.expanduser().absolute(), [server.table for server in servers])
    for config in configs:
        _merge(config, merged)
    if not servers:
        raise SetupError("There is no server to import. Name the config files that have some.")
    # The rules are read first, so that a malformed file of them stops the import before anything is written.
    replaced = [config for config in configs if options.replace and config.servers]
    affected = _configs_serving(merged.path, configs) if options.replace or merged.relatives else []
    rules = {config: CarriedRules(config, servers, merged.tables) for config in [*replaced, *affected]}
    _say(*merged.notes())
    if options.dry_run:
        print_text(merged.text())
        return DONE
    merged.save()
    _say(f"Wrote {merged.path}.")
    if names := merged.secrets.new_names:
        _say(f"The values of {', '.join(names)} are in {merged.secrets.file}, which only you can read.")
    variables = variables_of([Source("document", str(merged.path))])
    if not options.replace:
        _say("The hosts still start these servers themselves. --replace puts Ferrule in their place.")
    # Every edit is worked out before any is saved, so that a file which cannot be edited stops them all.
    edited = {}
    for config in rules:
        name = (options.name or _entry_name(config, merged.path)) if config in replaced else None
        edited[config] = _edits_for(config, rules[config], merged, variables, name)
    for config, edits in edited.items():
        host = edits.host.name
        if config in replaced:
            edits.save()
            _say(f"{config.path} now starts Ferrule. Restart {host}. To undo: ferrule uninstall {host}")
            _say(*edits.notes)
        elif edits.is_changed or merged.relatives:
            edits.save()
            _say(f"{config.path} serves {merged.path} too. Restart {host}.", *edits.notes)
    return DONE


def _offered_configs() -> list[HostServers]:
    """Return the configs to import when none is named.

    A project's config may be somebody else's work, so it is imported only if a person agrees.
    """
    user_files = [host.file() for host in HOSTS.values()]
    project_files = [Path.cwd() / host.project_file for host in HOSTS.values() if host.project_file]
    configs = []
    for path in filter(Path.is_file, dict.fromkeys(user_files + project_files)):
        try:
            config = HostServers(path)
        except SetupError as error:
            _say(f"Left out: {error}")
            continue
        names = ", ".join(server.keys[-1] for server in config.servers)
        if not names:
            configs.append(config)
        elif is_attended():
            if confirm(f"Import {names} from {path}?", default=path in user_files):
                configs.append(config)
        elif path in user_files:
            configs.append(config)
        else:
            _say(f"Left out: {path} is this project's. Name it to import {names}.")
    return configs


def _merge(config: HostServers, merged: MergedConfig) -> None:
    for server in list(config.servers):
        name = server.keys[-1]
        server.table_name = merged.add(name, server.table, config.host.name)
        if not merged.is_enabled(server.table_name):
            config.servers.remove(server)
            config.left_out.append(f"{name}: the table {server.table_name} has `enabled = false`.")
        elif server.table_name == name:
            _say(f"{config.path}: {name}")
        else:
            _say(f"{config.path}: {name}, as {server.table_name}, since another server has its name")
    for line in config.left_out:
        _say(f"{config.path}: left out {line}")


def _configs_serving(output: Path, known: list[HostServers]) -> list[HostServers]:
    """Return every host's config with an entry that serves the output, and so will offer its new tables."""
    paths = [path for host in HOSTS.values() for path in (host.file(), *recorded_files(host))]
    configs = {config.path.resolve(): config for config in known}
    for path in filter(Path.is_file, paths):
        if path.resolve() not in configs:
            try:
                configs[path.resolve()] = HostServers(path)
            except SetupError:
                if (
                    os.fsencode(output.name) in path.read_bytes()
                ):  # It would miss its rules on the new tables.
                    raise
    return [config for config in configs.values() if entries_serving(config.entries, str(output))]


def _edits_for(
    config: HostServers, rules: CarriedRules, merged: MergedConfig, variables: list[str], name: str | None
) -> HostEdits:
    """Return the edits that update the entries which serve the output.

    Args:
        name: The entry that takes the place of the config's servers, if any does.
    """
    host, output = config.host, str(merged.path)
    edits = HostEdits(host, config.path)
    entries = {}
    for old_name, old in entries_serving(config.entries, output).items():
        entries[old_name] = _kept_entry(host, old, variables)
    carried = [word for entry in entries.values() for word in entry["args"] if word.startswith(CARRIED_FLAGS)]
    if name and name not in entries:
        root = [] if host.starts_in_project else ["--root", str(Path.cwd())]
        entries[name] = local_entry(host, [output, *root, *dict.fromkeys(carried)], variables)
    for entry_name, entry in entries.items():
        flags = dict(rules.flags)
        for flag in extended_flags(entry["args"], merged.relatives):
            flags.setdefault(flag, f"Its entry has {flag}, to match its rule on an earlier table.")
        new_flags = [flag for flag in flags if flag not in entry["args"]]
        entry["args"] += new_flags
        edits.notes += [flags[flag] for flag in new_flags]
        if name and config.inputs:
            entry[host.env_key] = config.inputs
        add_entry(edits, config.section, entry_name, entry)
    if name:
        edits.notes += [f"Its servers are now behind its entry {name}.", *rules.warnings]
        edits.switch_off([server.keys for server in config.servers], name)
    edits.notes += advice_on_variables(host, [name for name in variables if name not in config.inputs])
    return edits


def _kept_entry(host: Host, old: Json, variables: list[str]) -> Json:
    """Return an entry with its old arguments, which may hold the user's rules, and a program that exists."""
    words = arguments_of(old)
    program = str(old.get(host.program_key, ""))
    if os.path.isabs(program) and not shutil.which(program) and "serve" in words:
        return local_entry(host, words[words.index("serve") + 1 :], variables)
    return {"args": words} | (host.forward(variables) if variables else {})


def _entry_name(config: HostServers, output: Path) -> str:
    """Return the name of the entry that serves the output, or else a name that no entry has."""
    for name in entries_serving(config.entries, str(output)):
        return name
    names = chain(["ferrule", "ferrule-gateway"], (f"ferrule-gateway-{number}" for number in count(2)))
    return next(name for name in names if name not in config.entries)


def _say(*lines: str) -> None:
    for line in lines:
        print(mask("".join(filter(str.isprintable, line))), file=sys.stderr)
