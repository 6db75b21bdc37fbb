"""Print tools in a provider's format, or write a SKILL.md folder that calls them."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ferrule.cli.options import DONE, add_sources, stdout_reserved
from ferrule.cli.output import print_json, print_text
from ferrule.cli.terminal import in_session
from ferrule.core.errors import SetupError
from ferrule.core.tool import Tool
from ferrule.providers import anthropic, gemini, openai
from ferrule.runtime.session import Session

FORMATS = {
    "openai": openai.CHAT,
    "openai-responses": openai.RESPONSES,
    "anthropic": anthropic.MESSAGES,
    "gemini": gemini.GENERATE_CONTENT,
}
_PROVIDER_FLAGS = ("search", "code", "no_strict")
_SKILL_FLAGS = ("output", "name", "force")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("format", metavar="FORMAT", choices=[*FORMATS, "skill"], help="%(choices)s")
    add_sources(parser)
    parser.set_defaults(root="")  # This tells `--root .` from no option.
    provider = parser.add_argument_group("for a provider")
    provider.add_argument("--search", action="store_true", help="export a search tool in place of the tools")
    provider.add_argument("--code", action="store_true", help="export a script runner in place of the tools")
    provider.add_argument(
        "--no-strict", action="store_true", help="leave out strict mode, for a model that lacks it"
    )
    skill = parser.add_argument_group("for a skill")
    skill.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="where its folder goes (default: here)"
    )
    skill.add_argument("--name", help="its name (default: from the sources)")
    skill.add_argument("--force", action="store_true", help="replace a skill of that name")


def run(options: Namespace) -> int:
    other_formats_flags = _PROVIDER_FLAGS if options.format == "skill" else _SKILL_FLAGS
    for flag in other_formats_flags:
        if getattr(options, flag):
            raise SetupError(f"--{flag.replace('_', '-')} does not apply to the format {options.format}.")
    if options.format == "skill":
        from ferrule.cli.skill_writer import write_skill

        with stdout_reserved():
            folder = write_skill(options)
        print_text(str(folder))
        return DONE
    tools, from_sources = in_session(options, _tools, search=options.search, code=options.code)
    provider = FORMATS[options.format]
    strict = not options.no_strict
    print_json(provider.export(tools, strict))
    names = {tool.name for tool in from_sources}
    for name, losses in provider.losses(tools, strict).items():
        if name in names:
            print(f"{name}: {'; '.join(losses)}", file=sys.stderr)
    if any(tool.read_only or tool.destructive or tool.output_schema for tool in from_sources):
        print(
            f"{provider.vendor}'s format leaves out output schemas and hints such as read-only.",
            file=sys.stderr,
        )
    return DONE


async def _tools(session: Session) -> tuple[list[Tool], list[Tool]]:
    """Return the tools to export, and those among them that are not Ferrule's own, such as its search."""
    tools = session.runtime.tools()
    return tools, [tool for tool in tools if tool.name in session.runtime.catalog.tools]
