"""Merge the servers of hosts' configs into one ferrule.toml. --replace puts Ferrule in their place."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ferrule.cli.hosts.edits import HostEdits
from ferrule.cli.hosts.entries import (
    add_entry,
    advice_on_variables,
    local_entry,
    starts_ferrule,
    variables_of,
)
from ferrule.cli.hosts.known import HOSTS
from ferrule.cli.hosts.merged import MergedConfig
from ferrule.cli.hosts.rules.flags import CarriedRules
from ferrule.cli.hosts.servers import HostServers
from ferrule.cli.options import DONE
from ferrule.cli.output import print_text
from ferrule.cli.terminal import confirm, is_attended
from ferrule.core.data import as_table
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
    rules = {config: CarriedRules(config, servers, merged.tables) for config in replaced}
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
        return DONE
    # Every edit is worked out before any is saved, so that a file which cannot be edited stops them all.
    edited = [
        _edits_to_replace(config, rules[config], merged.path, variables, options.name) for config in replaced
    ]
    for edits in edited:
        edits.save()
        host = edits.host.name
        _say(f"{edits.file.path} now starts Ferrule. Restart {host}. To undo: ferrule uninstall {host}")
        _say(*edits.notes)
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
    for server in config.servers:
        name = server.keys[-1]
        server.table_name = merged.add(name, server.table, config.host.name)
        if server.table_name == name:
            _say(f"{config.path}: {name}")
        else:
            _say(f"{config.path}: {name}, as {server.table_name}, since another server has its name")
    for line in config.left_out:
        _say(f"{config.path}: left out {line}")


def _edits_to_replace(
    config: HostServers, rules: CarriedRules, output: Path, variables: list[str], name: str | None
) -> HostEdits:
    host = config.host
    edits = HostEdits(host, config.path)
    name = name or _free_name(edits, config, output)
    words = [str(output)]
    if not host.starts_in_project:
        words += ["--root", str(Path.cwd())]
    entry = local_entry(host, words, variables)
    if config.inputs:
        entry[host.env_key] = config.inputs
    old = as_table(edits.file.get([*config.section, name]))
    if starts_ferrule(old) and str(output) in old.get("args", ()):
        entry["args"] = old["args"]  # The old arguments are kept, since they may hold the user's rules.
    new_flags = [flag for flag in rules.flags if flag not in entry["args"]]
    entry["args"] = [*entry["args"], *new_flags]
    edits.notes += [rules.flags[flag] for flag in new_flags] + rules.warnings
    add_entry(edits, config.section, name, entry)
    edits.switch_off([server.keys for server in config.servers], name)
    edits.notes += advice_on_variables(host, [name for name in variables if name not in config.inputs])
    return edits


def _free_name(edits: HostEdits, config: HostServers, output: Path) -> str:
    """Return a name for Ferrule's entry that does not replace an entry which serves other sources."""
    entry = as_table(edits.file.get([*config.section, "ferrule"]))
    return "ferrule" if not entry or str(output) in entry.get("args", ()) else "ferrule-gateway"


def _say(*lines: str) -> None:
    for line in lines:
        print(mask("".join(filter(str.isprintable, line))), file=sys.stderr)
