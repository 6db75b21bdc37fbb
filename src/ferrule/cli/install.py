"""Register `ferrule serve SOURCE...` with a host. The rest of the host's config file stays as it is."""

import json
import os
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from ferrule.cli.hosts import HOSTS, Host
from ferrule.cli.options import DONE, add_sources, build_runtime, stdout_reserved
from ferrule.cli.output import print_text
from ferrule.cli.splice import set_in_json, set_in_toml, set_in_yaml
from ferrule.cli.terminal import report_problems
from ferrule.core.data import Json, as_sequence, as_table
from ferrule.core.errors import SetupError
from ferrule.core.masking import mask
from ferrule.core.names import is_well_formed, suggest
from ferrule.policy.rules import RuleKind, flag_for
from ferrule.sources.config.launch import runs_ferrule
from ferrule.sources.config.loader import Entry
from ferrule.sources.documents import parse_document, write_document
from ferrule.sources.load import Loading
from ferrule.sources.source import Source

_SETTERS = {".toml": set_in_toml, ".yaml": set_in_yaml, ".yml": set_in_yaml}
_SPELLINGS = {"vs-code": "vscode", "gemini-cli": "gemini"}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("host", metavar="HOST", help=", ".join(HOSTS))
    add_sources(parser)
    parser.add_argument("--search", action="store_true", help="serve with --search")
    parser.add_argument("--code", action="store_true", help="serve with --code")
    parser.add_argument("--audit", dest="audit_file", type=Path, metavar="FILE", help="serve with --audit")
    parser.add_argument("--name", default="ferrule", help="the entry's name (default: ferrule)")
    parser.add_argument("--file", type=Path, help="a config file other than the user's, such as .mcp.json")
    parser.add_argument("--dry-run", action="store_true", help="print the entry, and write nothing")
    parser.set_defaults(root="")


def run(options: Namespace) -> int:
    host = HOSTS.get(_SPELLINGS.get(options.host, options.host))
    if host is None:
        raise SetupError(f"The hosts are {', '.join(HOSTS)}.{suggest(options.host, HOSTS)}")
    if not is_well_formed(options.name):
        raise SetupError("A --name is letters, digits, _ and -, and starts with a letter or _.")
    with stdout_reserved():
        report_problems(build_runtime(options))  # A host would bury the error in its log.
    path, name = options.file or host.file(), options.name
    try:
        before = path.read_bytes() if path.exists() else b""
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}.") from None
    sources = [Source.parse(each, Path.cwd()) for each in options.sources]
    variables = _variables(sources, [*options.header, options.base_url])
    entry = _entry(host, sources, variables, options)
    after = _with_entry(before, path, host, name, entry)
    if options.dry_run:
        print_text(mask(_with_entry(b"", path, host, name, entry).decode()))
    if after == before:
        print(f"{path} already has this {name!r} entry.", file=sys.stderr)
    elif options.dry_run:
        print(f"This would go into {path}.", file=sys.stderr)
    else:
        write_document(path, after)
        print(f"Wrote {name!r} to {path}. Restart {options.host} to use it.", file=sys.stderr)
    if (replaced := _arguments_in(before, path, host, name)) not in ([], entry["args"]):
        line = mask(shlex.join(map(str, replaced)).partition("ferrule ")[2])
        print(f"That replaces `{line}`. To have both, install each with its own --name.", file=sys.stderr)
    if variables and not host.forward(variables):
        place = f"{options.host}'s environment, or under {host.env_key!r} in the entry"
        print(f"Your sources read {', '.join(variables)}. Set each in {place}.", file=sys.stderr)
    return DONE


def _entry(host: Host, sources: list[Source], variables: list[str], options: Namespace) -> Json:
    """The fields that start the server, from whatever folder."""
    # Without -P, a module in the project that the host has open could stand in for one of Ferrule's.
    words = ["-P", "-m", "ferrule", "serve", *map(str, sources)]
    if options.root or not host.starts_in_project:
        words += ["--root", str(Path(options.root).expanduser().resolve())]
    words += ["--mode", options.mode] if options.mode else []
    for kind in get_args(RuleKind):
        words += [word for each in getattr(options, kind) for word in (flag_for(kind), each)]
    words += [word for each in options.header for word in ("--header", each)]
    words += ["--base-url", options.base_url] if options.base_url else []
    words += ["--search"] if options.search else []
    if options.code:
        words.append("--code")
    words += ["--audit", str(options.audit_file.expanduser().resolve())] if options.audit_file else []
    entry: Json = {host.program_key: sys.executable, "args": words}
    if variables:
        entry |= host.forward(variables)
    if any(each.kind == "module" for each in sources):
        entry.setdefault(host.env_key, {})["PYTHONPATH"] = os.getcwd()
    return entry


def _variables(sources: list[Source], flags: list[str | None]) -> list[str]:
    """The environment variables that the configs, the flags and OpenAPI credentials come from."""
    loading = Loading()
    loading.variables.note(flags)
    for source in sources:
        if source.kind == "document":
            with stdout_reserved():
                loading.build(source, Entry())
    return sorted(loading.variables.used | {name for name in os.environ if name.startswith("FERRULE_AUTH_")})


def _with_entry(data: bytes, path: Path, host: Host, name: str, entry: Json) -> bytes:
    """A config file with the entry added. Of one that is there, the fields that the user added are kept."""
    document = parse_document(data, str(path)) or {}
    servers = (document.get(host.section) or {}) if isinstance(document, dict) else None
    if not isinstance(servers, dict):
        raise SetupError(f"{path} is not a config with a mapping of servers under {host.section!r}.")
    old = servers.get(name) or {}
    if old and not (isinstance(old, dict) and runs_ferrule([old.get(host.program_key), old.get("args")])):
        raise SetupError(f"{path} has another server called {name!r}. Choose a different --name.")
    new = _merged(old or host.fields(name), entry)

    encoding = json.detect_encoding(data)
    text = data.decode(encoding)
    newline = "\r\n" if text.count("\r\n") * 2 > text.count("\n") else "\n"
    text = text.replace(newline, "\n")
    set_value = _SETTERS.get(path.suffix.lower(), set_in_json)
    for keys, value in _changes([host.section, name], old, new):
        text = set_value(text, keys, value)
    edited = data if old == new else text.replace("\n", newline).encode(encoding)
    if not _reads_as(edited, path, document | {host.section: servers | {name: new}}):
        raise SetupError(f"{path} cannot be edited safely. Add by hand: {json.dumps({name: new})}")
    return edited


def _arguments_in(data: bytes, path: Path, host: Host, name: str) -> list[Any]:
    servers = as_table(as_table(parse_document(data, str(path))).get(host.section))
    return [*as_sequence(as_table(servers.get(name)).get("args") or [])]


def _merged(old: Json, entry: Json) -> Json:
    new = old | entry
    for key in old.keys() & entry.keys() - {"args"}:
        if isinstance(old[key], dict):
            new[key] = _merged_environment(old[key], entry[key])
        elif isinstance(old[key], list):
            new[key] = old[key] + [each for each in entry[key] if each not in old[key]]
    return new


def _merged_environment(old: Json, ours: Json) -> Json:
    """The user's values stay, but the folder that the module is in now is searched first."""
    new = ours | old
    if "PYTHONPATH" in ours:
        folders = [ours["PYTHONPATH"], *str(new["PYTHONPATH"]).split(os.pathsep)]
        new["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, folders)))
    return new


def _changes(keys: list[str], old: Any, new: Any) -> Iterator[tuple[list[str], Any]]:
    """The smallest values to set, so that the comments between them stay."""
    if old and isinstance(old, dict):
        for key in new:
            yield from _changes([*keys, key], old.get(key), new[key])
    elif old != new:
        yield keys, new


def _reads_as(data: bytes, path: Path, expected: Json) -> bool:
    try:
        return bool(parse_document(data, str(path)) == expected)
    except SetupError:
        return False
