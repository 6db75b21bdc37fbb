"""Show the tools, resources and prompts of some sources."""

from argparse import ArgumentParser, Namespace

from ferrule.cli.options import DONE, add_sources
from ferrule.cli.output import print_json, print_table, print_text, summary
from ferrule.cli.terminal import in_session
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
        others = {
            "resources": [resource_object(each) for each in resources if not each.template],
            "resourceTemplates": [resource_object(each) for each in resources if each.template],
            "prompts": [prompt_object(each) for each in prompts],
        }
        print_json(
            {"tools": [*map(tool_object, tools)]} | {key: each for key, each in others.items() if each}
        )
        return DONE
    rows = [(each.name, _parameters(each), _traits(each), summary(each.description)) for each in tools]
    print_table(["TOOL", "PARAMETERS", "TRAITS", "DESCRIPTION"], rows)
    if resources:
        print_text("")
        print_table(
            ["RESOURCE", "DESCRIPTION"], [(each.uri, summary(each.tool.description)) for each in resources]
        )
    if prompts:
        print_text("")
        briefs = [(each.name, _parameters(each.tool), summary(each.tool.description)) for each in prompts]
        print_table(["PROMPT", "PARAMETERS", "DESCRIPTION"], briefs)
    return DONE


async def _offered(session: Session) -> tuple[list[Tool], list[Resource], list[Prompt]]:
    catalog, caller = session.runtime.catalog, session.caller
    return catalog.list_tools(caller), catalog.list_resources(caller), catalog.list_prompts(caller)


def _parameters(tool: Tool) -> str:
    required = tool.schema.get("required", ())
    return summary(
        " ".join(name if name in required else f"[{name}]" for name in tool.schema.get("properties", ()))
    )


def _traits(tool: Tool) -> str:
    access = "reads" if tool.read_only is True else "may-write" if tool.read_only else "writes"
    flags = ("destructive", "untrusted", "private", "open_world")
    return " ".join([access, *(flag.replace("_", "-") for flag in flags if getattr(tool, flag))])
