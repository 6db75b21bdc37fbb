"""This module is the entry point. It imports only the subcommand that runs, for a quick start."""

import argparse
import os
import sys
from importlib import import_module
from typing import NoReturn

import ferrule
from ferrule.cli.options import FAILED, NOT_PERMITTED, USAGE
from ferrule.core.errors import Refused, SetupError, ToolError
from ferrule.core.masking import mask

COMMANDS = {
    "list": "show the tools, resources and prompts of some sources",
    "call": "call one tool",
    "read": "read a resource",
    "prompt": "render a prompt",
    "serve": "serve sources over MCP",
    "explain": "show whether a call would be allowed, without running it",
    "console": "open a page for approvals, sources and recent calls",
    "approve": "answer the calls that wait for approval",
    "grants": "list and revoke saved grants",
    "search": "find the tools that suit a task",
    "export": "print tools in a provider's format, or write a skill folder",
    "check": "find faults in tool definitions",
    "install": "register the server with a host",
    "uninstall": "undo install or import --replace",
    "import": "merge hosts' configs into a ferrule.toml",
    "skills": "add, list, update and remove skill folders from git",
    "new": "write a small skill with a test",
    "trust": "list and vouch for files written after untrusted input",
    "log": "show and filter an audit file",
    "worker": "run durable tasks, and serve nothing",
}
_PASS_ARGUMENTS_ON = ("serve", "list", "call", "check")
"""These commands give the words after `--` to a Python source."""


def main(words: list[str] | None = None) -> NoReturn:
    words = sys.argv[1:] if words is None else words
    if len(words) == 2 and words[0] == "help":
        words = [words[1], "--help"]
    if not words or words[0] not in COMMANDS:
        _exit_with_overview(words)
    name = words[0]
    command = import_module(f"ferrule.cli.{name}")
    parser = argparse.ArgumentParser(f"ferrule {name}", description=command.__doc__, allow_abbrev=False)
    command.configure(parser)
    try:
        status = command.run(_parse(parser, name, words[1:]))
        sys.stdout.flush()
    except (SetupError, ToolError) as error:
        print(f"ferrule: {mask(str(error))}", file=sys.stderr)
        status = _status_of(error)
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 0
    sys.exit(status)


def _parse(parser: argparse.ArgumentParser, command: str, words: list[str]) -> argparse.Namespace:
    if command in _PASS_ARGUMENTS_ON:
        parser.epilog = "Words after -- are the command-line arguments of a Python SOURCE."
        if "--" in words:
            end = words.index("--")
            options = parser.parse_intermixed_args(words[:end])
            options.source_args = words[end + 1 :]
            return options
    return parser.parse_intermixed_args(words)


def _status_of(error: SetupError | ToolError) -> int:
    if isinstance(error, SetupError):
        return USAGE
    return NOT_PERMITTED if isinstance(error, Refused) else FAILED


def _exit_with_overview(words: list[str]) -> NoReturn:
    from ferrule.core.names import suggest

    listing = "\n".join(f"  {name:9} {summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "ferrule",
        usage="ferrule COMMAND [--help]",
        description=f"{ferrule.__doc__}\n\ncommands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"ferrule {ferrule.__version__}")
    if not words or words[0] == "help":
        words = ["--help"]
    parser.parse_known_args(words[:1])  # This exits for --help and --version.
    parser.error(f"unknown command {words[0]!r}.{suggest(words[0], COMMANDS)}")
