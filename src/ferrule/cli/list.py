"""Show the tools, resources and prompts of some sources."""

import sys
from argparse import ArgumentParser, Namespace

from ferrule.cli.options import DONE, add_sources
from ferrule.cli.output import print_json, print_table, print_text, summary
from ferrule.cli.terminal import in_session
from ferrule.cli.visibility import tools_for_other_callers
from ferrule.core.data import Json
from ferrule.core.resource import Prompt, Resource
from ferrule.core.tool import Tool
from ferrule.mcp.protocol.objects import prompt_object, resource_object, tool_object
from ferrule.runtime.session import Session


def configure(parser: ArgumentParser) -> None:
    add_sources(parser)
    parser.add_argument("--json", action="store_true", help='print {"tools": [MCP tool objects]}')


def run(options: Namespace) -> int:
    tools, resources, prompts = in_session(options, _offered)
    if options.json:
        print_json(_as_json(tools, resources, prompts))
        return DONE
    print_table(
        ["TOOL", "PARAMETERS", "TRAITS", "DESCRIPTION"],
        [(tool.name, _parameters(tool), _traits(tool), summary(tool.description)) for tool in tools],
    )
    if resources:
        print_text("")
        print_table(
            ["RESOURCE", "DESCRIPTION"],
            [(resource.uri, summary(resource.tool.description)) for resource in resources],
        )
    if prompts:
        print_text("")
        print_table(
            ["PROMPT", "PARAMETERS", "DESCRIPTION"],
            [(prompt.name, _parameters(prompt.tool), summary(prompt.tool.description)) for prompt in prompts],
        )
    return DONE


def _as_json(tools: list[Tool], resources: list[Resource], prompts: list[Prompt]) -> Json:
    listing: Json = {"tools": [tool_object(tool) for tool in tools]}
    for resource in resources:
        key = "resourceTemplates" if resource.template else "resources"
        listing.setdefault(key, []).append(resource_object(resource))
    if prompts:
        listing["prompts"] = [prompt_object(prompt) for prompt in prompts]
    return listing


async def _offered(session: Session) -> tuple[list[Tool], list[Resource], list[Prompt]]:
    catalog, caller = session.runtime.catalog, session.caller
    if hidden := tools_for_other_callers(catalog):
        names = summary(", ".join(tool.name for tool in hidden))
        print(f"These tools are kept for other callers, so they are not listed: {names}", file=sys.stderr)
    return catalog.list_tools(caller), catalog.list_resources(caller), catalog.list_prompts(caller)


def _parameters(tool: Tool) -> str:
    required = tool.schema.get("required", ())
    return summary(
        " ".join(name if name in required else f"[{name}]" for name in tool.schema.get("properties", ()))
    )


def _traits(tool: Tool) -> str:
    if tool.read_only is True:
        traits = ["reads"]
    elif tool.read_only:  # A function decides for each call.
        traits = ["may-write"]
    else:
        traits = ["writes"]
    for flag in ("destructive", "untrusted", "private", "open_world"):
        if getattr(tool, flag):
            traits.append(flag.replace("_", "-"))
    return " ".join(traits)
