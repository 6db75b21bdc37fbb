"""This module loads a saved `{"tools": [...]}` list.

Its tools can be listed, searched, checked and exported, but not called.
"""

from typing import Any, NoReturn

from ferrule.core.context import Context
from ferrule.core.data import Json
from ferrule.core.errors import ToolError
from ferrule.core.skill import Skill
from ferrule.core.tool import Tool
from ferrule.core.verdict import allow
from ferrule.sources.servers.objects import import_items, replace_items, tool_from


def saved_list(name: str, definitions: list[Any]) -> Skill:
    skill = Skill(name)
    tools = import_items(definitions, "tools", "", _tool, skill.problems)
    replace_items(skill, list(tools), skill.problems)
    return skill


def _tool(definition: Json, name: str) -> Tool:
    # Nothing runs, so there is nothing for a person to approve.
    return tool_from(definition, name, _cannot_call, permission=lambda args, ctx: allow())


async def _cannot_call(arguments: Json, ctx: Context) -> NoReturn:
    raise ToolError("This tool comes from a saved list, so it cannot be called. Load its server instead.")
