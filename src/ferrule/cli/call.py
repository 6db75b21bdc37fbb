"""Call one tool, through every check, and print its whole result."""

import sys
from argparse import ArgumentParser, Namespace

from ferrule.cli.options import DONE, FAILED, NOT_PERMITTED, add_call, add_service, read_call
from ferrule.cli.output import print_json, print_part
from ferrule.cli.terminal import in_session
from ferrule.core.result import Result
from ferrule.mcp.protocol.objects import result_object
from ferrule.runtime.bounds import fenced
from ferrule.runtime.session import Session


def configure(parser: ArgumentParser) -> None:
    add_call(parser)
    add_service(parser)
    parser.add_argument("--json", action="store_true", help="print the MCP result")
    parser.add_argument(
        "--fence", action="store_true", help="wrap untrusted text in tags, for a model to read"
    )


def run(options: Namespace) -> int:
    async def call(session: Session) -> Result:
        name, arguments = read_call(options, session.runtime.catalog)
        return await session.call(name, arguments)

    result = in_session(options, call).whole
    if options.fence and result.untrusted:
        result = fenced(result)
    if options.json:
        print_json(result_object(result))
    elif result.is_error:
        print(result.text, file=sys.stderr)
    else:
        for part in result.content:
            print_part(part, options.tool)
    if result.refused:
        return NOT_PERMITTED
    return FAILED if result.is_error else DONE
