"""Show the verdict on a call and the rule behind it, without running it."""

from argparse import ArgumentParser, Namespace

from ferrule.cli.options import (
    DONE,
    add_arguments,
    add_sources,
    build_runtime,
    read_arguments,
    stdout_reserved,
)
from ferrule.cli.output import print_json, print_text
from ferrule.cli.terminal import terminal_session
from ferrule.core.data import to_data
from ferrule.core.verdict import Verdict
from ferrule.runtime import loop


def configure(parser: ArgumentParser) -> None:
    add_sources(parser, one=True)
    parser.add_argument("tool", metavar="TOOL")
    add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the verdict as an object")


def run(options: Namespace) -> int:
    with stdout_reserved():
        verdict = loop.run(_judge(options))
    if options.json:
        print_json(to_data(verdict))
    else:
        own = f"the tool's own answer{verdict.reason and ': '}" if verdict.step == "tool" else ""
        print_text(f"{verdict.effect}: {own}{verdict.reason}")
    return DONE


async def _judge(options: Namespace) -> Verdict:
    async with terminal_session(build_runtime(options)) as session:
        entry = session.runtime.catalog.tools.get(options.tool)
        return await session.explain(
            options.tool, read_arguments(options, entry.item.schema if entry else {})
        )
