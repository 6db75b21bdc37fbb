"""A saved `{"tools": [...]}` list, which can be listed, searched, checked and exported, and not called."""

from collections import Counter
from typing import Any, NoReturn

from ferrule.core.context import Context
from ferrule.core.data import Json, preview
from ferrule.core.errors import DefinitionError, ToolError
from ferrule.core.names import distinct_name, legal_name
from ferrule.core.skill import Skill
from ferrule.core.verdict import allow
from ferrule.sources.servers.objects import tool_from, with_names


def saved_list(name: str, definitions: list[Any]) -> Skill:
    skill = Skill(name)
    named = with_names(definitions, "tools", skill.problems)
    takers = Counter(map(legal_name, {each["name"] for each in named}))
    for definition in named:
        own, legal = definition["name"], legal_name(definition["name"])
        legal = distinct_name(legal, own) if legal != own and takers[legal] > 1 else legal
        try:
            # Nothing runs, so there is nothing for a person to approve.
            skill.add(tool_from(definition, legal, _cannot_call, permission=lambda args, ctx: allow()))
        except DefinitionError as error:
            skill.problems.append(f"{preview(own)} is left out. {error}")
    return skill


async def _cannot_call(arguments: Json, ctx: Context) -> NoReturn:
    raise ToolError("This tool comes from a saved list, so it cannot be called. Load its server instead.")
