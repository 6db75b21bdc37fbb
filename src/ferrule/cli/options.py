"""This module holds what the subcommands share: sources, policy flags, arguments and exit statuses."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import msgspec

from ferrule.assembly import Runtime
from ferrule.core.data import Json
from ferrule.core.errors import SetupError
from ferrule.policy.policy import MODES, Policy, with_rules
from ferrule.policy.rules import RuleKind, flag_for
from ferrule.runtime.catalog import Catalog
from ferrule.sources.load import Loaded, load_all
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


def add_sources(parser: ArgumentParser, *, one: bool = False) -> None:
    """Add the SOURCE argument, and the options that `build_runtime` reads."""
    parser.add_argument("sources", nargs=1 if one else "*", default=[], metavar="SOURCE", help=_SOURCE_HELP)
    parser.add_argument("--root", default=".", metavar="DIR", help="the workspace (default: this folder)")
    parser.add_argument(
        "--header", action="append", default=[], metavar="'NAME: VALUE'", help="for a URL source"
    )
    parser.add_argument("--base-url", metavar="URL", help="where an OpenAPI source's requests go")
    parser.add_argument("--mode", help=", ".join(MODES))
    for kind, text in _RULE_HELP.items():
        parser.add_argument(flag_for(kind), action="append", default=[], metavar="RULE", help=text)


def add_service(parser: ArgumentParser) -> None:
    """Add the `--state` and `--audit` options, which `build_runtime` reads, to a command that runs calls."""
    parser.add_argument("--state", metavar="URL|FILE", help="a PostgreSQL database or SQLite file to share")
    parser.add_argument("--audit", metavar="FILE", help="append a line of JSON for each call")


def load_sources(options: Namespace, skill_cache: SkillCache | None = None) -> Loaded:
    if not all(":" in header for header in options.header):
        raise SetupError("A header is written 'Name: value'.")
    headers = {
        name.strip(): value.strip() for name, _, value in (each.partition(":") for each in options.header)
    }
    root = options.root or "."
    return load_all(options.sources, headers, base_url=options.base_url, root=root, skill_cache=skill_cache)


def build_policy(options: Namespace, loaded: Loaded) -> Policy:
    """Return a config file's policy, with what the flags add to it."""
    base = loaded.policy or Policy()
    return with_rules(base, options.mode or base.mode, vars(options))


def build_runtime(options: Namespace, loaded: Loaded | None = None, **settings: Any) -> Runtime:
    """Return the runtime that the sources and flags describe."""
    loaded = loaded or load_sources(options)
    policy = build_policy(options, loaded)
    settings |= {name: getattr(options, name, None) for name in ("state", "audit")}
    return Runtime(loaded.skills, policy=policy, root=options.root, **settings)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("pairs", nargs="*", default=[], metavar="key=value", help="repeat a key for a list")
    parser.add_argument("--args", metavar="JSON", help="the arguments as an object; - reads it from stdin")


def add_call(parser: ArgumentParser) -> None:
    """Add the `SOURCE TOOL [key=value...]` arguments, which `read_call` reads."""
    add_sources(parser, one=True)
    parser.add_argument("tool", metavar="TOOL")
    add_arguments(parser)


def read_call(options: Namespace, catalog: Catalog) -> tuple[str, Json]:
    """Return the tool's name and its arguments. The user may omit an imported tool's `skill__` prefix."""
    tools = catalog.tools
    fitting = [name for name in tools if name.endswith(f"__{options.tool}")]
    name = fitting[0] if len(fitting) == 1 and options.tool not in tools else options.tool
    return name, read_arguments(options, tools[name].item.schema if name in tools else {})


def read_arguments(options: Namespace, schema: Json) -> Json:
    """Return the arguments from `--args` and the `key=value` pairs.

    The values of pairs stay text here. The runtime turns "7" into 7 where the schema wants a number.
    """
    try:
        text = sys.stdin.read() if options.args == "-" else options.args or "{}"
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
        is_item = _takes_only_lists(schema.get("properties", {}).get(key)) and not _is_list(values[0])
        arguments[key] = values if is_item or values[1:] else values[0]
    return arguments


def _is_list(text: str) -> bool:
    try:
        return isinstance(msgspec.json.decode(text), list)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return False


def _takes_only_lists(schema: Any) -> bool:
    branches = schema.get("anyOf", [schema]) if isinstance(schema, dict) else []
    kinds = [each.get("type") for each in branches if isinstance(each, dict) and each.get("type") != "null"]
    return kinds in (["array"], [["array", "null"]])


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
