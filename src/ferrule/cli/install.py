"""Register `ferrule serve SOURCE...`, or a server's URL, with a host. The rest of its config is kept."""

import os
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import get_args

from ferrule.cli.hosts.edits import HostEdits
from ferrule.cli.hosts.entries import (
    add_entry,
    advice_on_variables,
    arguments_of,
    entries_serving,
    local_entry,
    variables_of,
)
from ferrule.cli.hosts.file import ConfigFile
from ferrule.cli.hosts.known import HOSTS, Host, host_named
from ferrule.cli.hosts.limits import CARRIED_FLAGS
from ferrule.cli.options import DONE, add_sources, build_runtime, parse_headers, stdout_reserved
from ferrule.cli.output import print_text
from ferrule.cli.terminal import report_problems
from ferrule.core.data import Json
from ferrule.core.masking import is_secret_name, mask, secret_header
from ferrule.policy.rules import RuleKind, flag_for
from ferrule.sources.source import Source


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("host", metavar="HOST", help=", ".join(HOSTS))
    add_sources(parser)
    parser.add_argument("--search", action="store_true", help="serve with --search")
    parser.add_argument("--code", action="store_true", help="serve with --code")
    parser.add_argument("--audit", dest="audit_file", type=Path, metavar="FILE", help="serve with --audit")
    parser.add_argument("--local", action="store_true", help="reach a URL through a Ferrule on this machine")
    parser.add_argument("--name", default="ferrule", help="the entry's name (default: ferrule)")
    parser.add_argument(
        "--file", type=Path, metavar="FILE", help="a config file other than the user's, such as .mcp.json"
    )
    parser.add_argument("--dry-run", action="store_true", help="print the entry, and write nothing")
    parser.set_defaults(root="")


def run(options: Namespace) -> int:
    host, name = host_named(options.host), options.name
    sources = [Source.parse(text, Path.cwd()) for text in options.sources]
    path = options.file or host.file()
    edits = HostEdits(host, path)
    if host.remote and _needs_no_ferrule(sources, options):
        entry = host.remote(sources[0].location, _headers(options))
        advice = [f"{host.name} connects to the URL itself. With --local, a Ferrule here would guard it."]
    else:
        with stdout_reserved():
            # Problems are reported now, because a host would bury them in its log.
            report_problems(build_runtime(options))
        variables = variables_of(sources, [*options.header, options.base_url])
        entry = _local_entry(host, sources, variables, options)
        advice = advice_on_variables(host, variables)
        if carried := _carried_flags(edits, sources):
            entry["args"] += carried
            advice.append(f"It keeps {' '.join(carried)}. To remove such a flag, edit the entry.")

    add_entry(edits, [host.section], name, entry)
    if options.dry_run:
        preview = ConfigFile(path)
        preview.load(b"")
        preview.set([host.section, name], host.defaults(name) | entry)
        print_text(mask(preview.data.decode()))
    if not edits.is_changed:
        outcome = f"{path} already has this {name!r} entry."
    elif options.dry_run:
        outcome = f"This would go into {path}."
    else:
        edits.save()
        outcome = f"Wrote {name!r} to {path}. Restart {host.name} to use it."
    print(outcome, *edits.notes, *advice, sep="\n", file=sys.stderr)
    return DONE


def _carried_flags(edits: HostEdits, sources: list[Source]) -> list[str]:
    """Return the rules that an import has put in this host's entries for the same sources."""
    section = edits.file.get([edits.host.section])
    flags = []
    for source in sources:
        for entry in entries_serving(section, str(source)).values():
            flags += [word for word in arguments_of(entry) if word.startswith(CARRIED_FLAGS)]
    return list(dict.fromkeys(flags))


def _needs_no_ferrule(sources: list[Source], options: Namespace) -> bool:
    """Return whether the source is one server's URL, with no flag that only a local Ferrule could obey."""
    is_one_url = [source.kind for source in sources] == ["server"]
    return is_one_url and not (options.local or options.root or _serve_flags(options))


def _headers(options: Namespace) -> dict[str, str]:
    headers = parse_headers(options.header)
    for name, value in headers.items():
        if is_secret_name(name) and "${" not in value:
            secret_header(value)
    return headers


def _local_entry(host: Host, sources: list[Source], variables: list[str], options: Namespace) -> Json:
    words = list(map(str, sources))
    if options.root or not host.starts_in_project:
        words += ["--root", str(Path(options.root).expanduser().resolve())]
    words += _serve_flags(options)
    for header in options.header:
        words += ["--header", header]
    entry = local_entry(host, words, variables)
    if any(source.kind == "module" for source in sources):
        entry.setdefault(host.env_key, {})["PYTHONPATH"] = os.getcwd()
    return entry


def _serve_flags(options: Namespace) -> list[str]:
    words = []
    if options.mode:
        words += ["--mode", options.mode]
    for kind in get_args(RuleKind):
        for rule in getattr(options, kind):
            words += [flag_for(kind), rule]
    if options.base_url:
        words += ["--base-url", options.base_url]
    if options.search:
        words.append("--search")
    if options.code:
        words.append("--code")
    if options.audit_file:
        words += ["--audit", str(options.audit_file.expanduser().resolve())]
    return words
