"""Undo what `ferrule install` or `ferrule import --replace` did to a host's config files."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ferrule.cli.hosts.edits import HostEdits, recorded_files
from ferrule.cli.hosts.entries import starts_ferrule
from ferrule.cli.hosts.known import HOSTS, host_named
from ferrule.cli.options import DONE


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("host", metavar="HOST", help=", ".join(HOSTS))
    parser.add_argument("--name", help="only the entry of this name")
    parser.add_argument("--file", type=Path, help="only this config file")
    parser.add_argument("--dry-run", action="store_true", help="name the files, and write nothing")


def run(options: Namespace) -> int:
    host = host_named(options.host)
    paths = [options.file] if options.file else [*recorded_files(host), host.file()]
    lines = []
    for path in dict.fromkeys(path.resolve() for path in paths):
        edits = HostEdits(host, path)
        name = options.name or "ferrule"
        keys = [host.section, name]
        is_recorded = name in edits.entry_names
        edits.undo(options.name)
        # An entry may have been written by hand, or on another machine.
        if not is_recorded and starts_ferrule(edits.file.get(keys)) and not edits.is_changed:
            edits.file.set(keys, None)
        if not options.dry_run:
            edits.save()
        if edits.is_changed:
            lines += [f"Would restore {path}." if options.dry_run else f"Restored {path}.", *edits.notes]
    print("\n".join(lines) or f"{host.name} has no entry of Ferrule's.", file=sys.stderr)
    return DONE
