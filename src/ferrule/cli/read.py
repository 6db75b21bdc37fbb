"""Read a resource. Its bytes go to stdout as they are."""

import sys
from argparse import ArgumentParser, Namespace

from ferrule.cli.options import DONE, add_sources, build_runtime, stdout_reserved
from ferrule.cli.output import print_json, print_part
from ferrule.cli.terminal import terminal_session
from ferrule.core.content import Document, Embedded
from ferrule.runtime import loop


def configure(parser: ArgumentParser) -> None:
    add_sources(parser, one=True)
    parser.add_argument("uri", metavar="URI")
    parser.add_argument("--json", action="store_true", help="print the MCP result")


def run(options: Namespace) -> int:
    with stdout_reserved():
        documents = loop.run(_read(options))
    if options.json:
        print_json({"contents": documents})
    for each in () if options.json else documents:
        if each.blob is None or sys.stdout.isatty():
            print_part(Embedded(each), "resource")
        else:
            sys.stdout.buffer.write(each.blob)
    return DONE


async def _read(options: Namespace) -> list[Document]:
    async with terminal_session(build_runtime(options)) as session:
        return await session.read(options.uri)
