"""Show the verdict on a call and the rule behind it, without running it."""

from argparse import ArgumentParser, Namespace

from ferrule.cli.options import DONE, add_call, read_call
from ferrule.cli.output import print_json, print_text
from ferrule.cli.terminal import in_session


def configure(parser: ArgumentParser) -> None:
    add_call(parser)
    parser.add_argument("--json", action="store_true", help="print the verdict as an object")


def run(options: Namespace) -> int:
    verdict = in_session(
        options, lambda session: session.explain(*read_call(options, session.runtime.catalog))
    )
    if options.json:
        print_json({name: getattr(verdict, name) for name in ("effect", "reason", "step", "rule")})
    else:
        own = f"the tool's own answer{verdict.reason and ': '}" if verdict.step == "tool" else ""
        print_text(f"{verdict.effect}: {own}{verdict.reason}")
    return DONE
