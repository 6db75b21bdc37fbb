"""Render a prompt."""

from argparse import ArgumentParser, Namespace
from functools import partial

from ferrule.cli.options import DONE, add_arguments, add_sources, read_arguments
from ferrule.cli.output import print_json, print_part, print_text
from ferrule.cli.terminal import in_session
from ferrule.core.content import Message, to_part
from ferrule.runtime.session import Session


def configure(parser: ArgumentParser) -> None:
    add_sources(parser, one=True)
    parser.add_argument("name", metavar="PROMPT", help="the prompt's name, as `ferrule list` shows it")
    add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the MCP result")


def run(options: Namespace) -> int:
    messages = in_session(options, partial(_render, options))
    if options.json:
        print_json({"messages": messages})
        return DONE
    for message in messages:
        if len(messages) > 1:
            print_text(f"[{message.role}]")
        print_part(to_part(message.content), options.name)
    return DONE


async def _render(options: Namespace, session: Session) -> list[Message]:
    schema = session.runtime.catalog.prompt(options.name, session.caller).item.tool.schema
    return await session.prompt(options.name, read_arguments(options, schema))
