"""This module tells the tools that a policy denies to everybody from those that it keeps for some callers."""

from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller
from ferrule.policy.policy import Policy
from ferrule.runtime.apps import is_visible_to
from ferrule.runtime.catalog import Catalog


def is_denied_to_all(tool: Tool, policy: Policy) -> bool:
    rules = policy.rules_on(tool.name, tool.former_name)
    return any(rule.denies_outright and not rule.caller for rule in rules)


def tools_for_other_callers(catalog: Catalog) -> list[Tool]:
    """Return the tools that the local user is not shown because a rule or a server keeps them for others."""
    policy = catalog.policy
    tools = []
    for entry in catalog.tools.values():
        tool = entry.item
        is_for_models = tool.is_enabled and is_visible_to("model", tool)
        is_hidden = policy.hides(tool, Caller()) or not tool.is_shown_to(Caller())
        if is_for_models and is_hidden and not is_denied_to_all(tool, policy):
            tools.append(tool)
    return tools
