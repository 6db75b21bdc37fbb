"""Find the tools that suit a task, as a model does under `serve --search`."""

from argparse import ArgumentParser, Namespace

from ferrule.cli.options import DONE, add_sources
from ferrule.cli.output import print_json, print_table, summary
from ferrule.cli.terminal import in_session
from ferrule.core.errors import ToolError


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("query", metavar="QUERY", help="the task, in a few words")
    add_sources(parser)
    parser.add_argument(
        "--limit", type=int, default=5, metavar="N", help="how many tools to show (default: 5)"
    )
    parser.add_argument(
        "--ranking",
        choices=["lexical", "semantic"],
        help="match by words or by meaning (default: semantic if installed)",
    )
    parser.add_argument("--json", action="store_true", help='print {"tools": [MCP tool objects]}')


def run(options: Namespace) -> int:
    query = {"query": options.query, "limit": options.limit}
    result = in_session(
        options, lambda session: session.call("search_tools", query), search=options.ranking or True
    )
    if result.is_error:
        raise ToolError(result.text)
    found = result.value
    if options.json:
        print_json(found)
    else:
        rows = [(tool["name"], summary(tool["description"])) for tool in found["tools"]]
        print_table(["TOOL", "DESCRIPTION"], rows)
    return DONE
