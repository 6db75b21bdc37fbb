"""Read a resource. Its bytes go to stdout as they are."""

import sys
from argparse import ArgumentParser, Namespace

from ferrule.cli.options import DONE, add_sources
from ferrule.cli.output import print_bytes, print_json, print_part
from ferrule.cli.terminal import in_session
from ferrule.core.content import Embedded


def configure(parser: ArgumentParser) -> None:
    add_sources(parser, one=True)
    parser.add_argument("uri", metavar="URI", help="the resource's URI, as `ferrule list` shows it")
    parser.add_argument("--json", action="store_true", help="print the MCP result")


def run(options: Namespace) -> int:
    documents = in_session(options, lambda session: session.read(options.uri))
    if options.json:
        print_json({"contents": documents})
        return DONE
    for document in documents:
        if document.blob is None or sys.stdout.isatty():
            print_part(Embedded(document), "resource")
        else:
            print_bytes(document.blob)
    return DONE
