"""This module holds what the subcommands share: sources, policy flags, arguments and exit statuses."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import msgspec

from ferrule.assembly import Runtime
from ferrule.core.data import Json, as_sequence, as_table
from ferrule.core.errors import SetupError
from ferrule.policy.policy import MODES, Policy, with_rules
from ferrule.policy.rules import RuleKind, flag_for
from ferrule.runtime.catalog import Catalog
from ferrule.sources.load import DEFAULT_SOURCES, Loaded, load_all
from ferrule.sources.reuse import SkillCache

DONE, FAILED, USAGE, NOT_PERMITTED = 0, 1, 2, 3
_SOURCE_HELP = (
    "a built-in skill, file.py[:name], module:name, a skill folder, an OpenAPI or config file, or a URL"
)
_RULE_HELP: dict[RuleKind, str] = {
    "allow": "run matching calls without asking",
    "ask": "always ask before matching calls",
    "deny": "refuse matching calls",
    "allow_tainted": "run matching calls even after untrusted input",
    "require": "hide and deny a tool for all but some callers, as in 'deploy by role:admin'",
}


def add_sources(
    parser: ArgumentParser, *, one: bool = False, default_help: str = " ".join(DEFAULT_SOURCES)
) -> None:
    """Add the SOURCE argument, and the options that `build_runtime` reads."""
    source_help = _SOURCE_HELP if one else f"{_SOURCE_HELP} (default: {default_help})"
    parser.add_argument("sources", nargs=1 if one else "*", default=[], metavar="SOURCE", help=source_help)
    parser.set_defaults(source_args=[])
    sources = parser.add_argument_group("options for the sources")
    sources.add_argument("--root", default=".", metavar="DIR", help="the workspace (default: this folder)")
    sources.add_argument(
        "--header",
        action="append",
        default=[],
        metavar="'NAME: VALUE'",
        help="send a header to a URL or OpenAPI source",
    )
    sources.add_argument("--base-url", metavar="URL", help="where an OpenAPI source's requests go")
    policy = parser.add_argument_group(
        "permissions", "A RULE is TOOL or TOOL(SUBJECT), as in 'write_file(docs/**)'."
    )
    policy.add_argument("--mode", help=f"what runs without asking: {', '.join(MODES)}")
    for kind, text in _RULE_HELP.items():
        policy.add_argument(flag_for(kind), action="append", default=[], metavar="RULE", help=text)


def add_service(parser: ArgumentParser) -> None:
    """Add the `--state` and `--audit` options, which `build_runtime` reads, to a command that runs calls."""
    parser.add_argument("--state", metavar="URL|FILE", help="a PostgreSQL database or SQLite file to share")
    parser.add_argument("--audit", metavar="FILE", help="append a line of JSON for each call")


def parse_headers(texts: list[str]) -> dict[str, str]:
    headers = {}
    for text in texts:
        name, colon, value = text.partition(":")
        if not colon:
            raise SetupError("A header is written 'Name: value'.")
        headers[name.strip()] = value.strip()
    return headers


def load_sources(options: Namespace, skill_cache: SkillCache | None = None) -> Loaded:
    headers = parse_headers(options.header)
    return load_all(
        options.sources,
        headers,
        base_url=options.base_url,
        args=options.source_args,
        root=options.root or ".",
        skill_cache=skill_cache,
    )


def build_policy(options: Namespace, loaded: Loaded) -> Policy:
    """Return a config file's policy, with what the flags add to it."""
    base = loaded.policy or Policy()
    return with_rules(base, options.mode or base.mode, vars(options))


def build_runtime(options: Namespace, loaded: Loaded | None = None, **settings: Any) -> Runtime:
    """Return the runtime that the sources and flags describe."""
    loaded = loaded or load_sources(options)
    policy = build_policy(options, loaded)
    settings |= {name: getattr(options, name, None) for name in ("state", "audit")}
    root = options.root or "."
    return Runtime(loaded.skills, policy=policy, root=root, config_files=loaded.configs, **settings)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "pairs", nargs="*", default=[], metavar="key=value", help="an argument; repeat a key for a list"
    )
    parser.add_argument("--args", metavar="JSON", help="the arguments as an object; - reads it from stdin")


def add_call(parser: ArgumentParser) -> None:
    """Add the `SOURCE TOOL [key=value...]` arguments, which `read_call` reads."""
    add_sources(parser, one=True)
    parser.add_argument("tool", metavar="TOOL", help="the tool's name, as `ferrule list` shows it")
    add_arguments(parser)


def read_call(options: Namespace, catalog: Catalog) -> tuple[str, Json]:
    """Return the tool's name and its arguments. The user may omit an imported tool's `skill__` prefix."""
    tools = catalog.tools
    name = options.tool
    with_prefix = [known for known in tools if known.endswith(f"__{name}")]
    if name not in tools and len(with_prefix) == 1:
        name = with_prefix[0]
    schema = tools[name].item.schema if name in tools else {}
    return name, read_arguments(options, schema)


def read_arguments(options: Namespace, schema: Json) -> Json:
    """Return the arguments from `--args` and the `key=value` pairs.

    Most values stay text here, since the runtime turns "7" into 7 where the schema wants a number.
    """
    try:
        text = options.args or "{}"
        if text == "-":
            text = sys.stdin.read()
        arguments = msgspec.json.decode(text, type=Json)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise SetupError(f"--args is not a JSON object: {error}") from None
    given: dict[str, list[str]] = {}
    for pair in options.pairs:
        key, equals, value = pair.partition("=")
        if not equals:
            raise SetupError(f"Write arguments as key=value, not {pair!r}.")
        given.setdefault(key, []).append(value)
    for key, values in given.items():
        arguments[key] = _argument(values, as_table(schema.get("properties", {}).get(key)))
    return arguments


def _argument(values: list[str], schema: Json) -> Any:
    """Return the argument for the values that were given with one key."""
    if len(values) > 1:
        return values
    [text] = values
    parsed = _as_json(text)
    if _takes_only_lists(schema) and not isinstance(parsed, list):
        return values if text else []
    # A parameter with no annotation takes any value, so only its default shows that `false` is not a word.
    has_no_type = schema.keys() <= {"default", "description"}
    if has_no_type and _is_boolean_or_number(schema.get("default")) and _is_boolean_or_number(parsed):
        return parsed
    return text


def _is_boolean_or_number(value: Any) -> bool:
    return isinstance(value, bool | int | float)


def _as_json(text: str) -> Any:
    """Return the value that some text stands for in JSON, or None if it is not JSON."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def _takes_only_lists(schema: Any) -> bool:
    """Return whether the only type that a schema allows, apart from null, is an array."""
    branches = as_table(schema).get("anyOf", [schema])
    types: set[str] = set()
    for branch in map(as_table, branches):
        types.update(map(str, as_sequence(branch.get("type", "any"))))
    return types - {"null"} == {"array"}


@contextmanager
def stdout_reserved() -> Iterator[None]:
    """Send what tools and their children print to stderr, since stdout is for data."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
