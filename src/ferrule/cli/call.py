"""Call one tool, through every check, and print its whole result."""

import sys
from argparse import ArgumentParser, Namespace

from ferrule.cli.options import (
    DONE,
    FAILED,
    NOT_PERMITTED,
    add_arguments,
    add_service,
    add_sources,
    build_runtime,
    read_arguments,
    stdout_reserved,
)
from ferrule.cli.output import print_json, print_part
from ferrule.cli.terminal import terminal_session
from ferrule.core.objects import result_object
from ferrule.core.result import Result
from ferrule.runtime import loop
from ferrule.runtime.bounds import fenced


def configure(parser: ArgumentParser) -> None:
    add_sources(parser, one=True)
    parser.add_argument("tool", metavar="TOOL")
    add_arguments(parser)
    add_service(parser)
    parser.add_argument("--json", action="store_true", help="print the MCP result")
    parser.add_argument(
        "--fence", action="store_true", help="fence untrusted text, for a model that reads it"
    )


def run(options: Namespace) -> int:
    with stdout_reserved():
        result = loop.run(_call(options)).whole
    result = fenced(result) if options.fence and result.untrusted else result
    if options.json:
        print_json(result_object(result))
    elif result.is_error:
        print(result.text, file=sys.stderr)
    else:
        for part in result.content:
            print_part(part, options.tool)
    return NOT_PERMITTED if result.refused else FAILED if result.is_error else DONE


async def _call(options: Namespace) -> Result:
    async with terminal_session(build_runtime(options)) as session:
        entry = session.runtime.catalog.tools.get(options.tool)
        return await session.call(options.tool, read_arguments(options, entry.item.schema if entry else {}))
