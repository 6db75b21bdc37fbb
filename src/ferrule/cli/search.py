"""Find the tools that suit a task, as a model does under `serve --search`."""

from argparse import ArgumentParser, Namespace

from ferrule.cli.options import DONE, add_sources, build_runtime, stdout_reserved
from ferrule.cli.output import print_json, print_table, summary
from ferrule.cli.terminal import terminal_session
from ferrule.core.data import Json
from ferrule.core.errors import ToolError
from ferrule.runtime import loop


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("query", metavar="QUERY")
    add_sources(parser)
    parser.add_argument("--limit", type=int, default=5, metavar="N")
    parser.add_argument("--ranking", choices=["lexical", "semantic"], help="default: semantic if installed")
    parser.add_argument("--json", action="store_true", help='print {"tools": [MCP tool objects]}')


def run(options: Namespace) -> int:
    with stdout_reserved():
        found = loop.run(_search(options))
    if options.json:
        print_json(found)
    else:
        rows = [(tool["name"], summary(tool["description"])) for tool in found["tools"]]
        print_table(["TOOL", "DESCRIPTION"], rows)
    return DONE


async def _search(options: Namespace) -> Json:
    async with terminal_session(build_runtime(options, search=options.ranking or True)) as session:
        result = await session.call("search_tools", {"query": options.query, "limit": options.limit})
    if result.is_error:
        raise ToolError(result.text)
    return dict(result.value)
