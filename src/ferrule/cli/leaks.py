"""This module finds the tools that together would let injected text send private data out."""

from collections.abc import Iterable, Iterator

from ferrule.cli.findings import Finding, shortlist
from ferrule.cli.visibility import is_denied_to_all
from ferrule.core.skill import Skill, tool_of
from ferrule.core.tool import Tool
from ferrule.policy.policy import Policy


def leak_findings(skills: Iterable[Skill], policy: Policy) -> Iterator[Finding]:
    """Yield a finding if the usable tools, resources and prompts together allow a leak."""
    usable = {skill: _usable_tools(skill, policy) for skill in skills}
    tools = [tool for skill_tools in usable.values() for tool in skill_tools]
    senders = [tool for tool in tools if tool.open_world]
    receivers = []
    for skill, skill_tools in usable.items():
        receivers += [tool for tool in skill_tools if _takes_untrusted_input(skill, tool)]
    readers = [tool for tool in tools if tool.private]
    groups = {"read private data": readers, "take untrusted input": receivers, "can send": senders}
    if not all(groups.values()):
        return
    what = "Together, these tools let injected text send private data out."
    for role, members in groups.items():
        names = shortlist([tool.name for tool in members])
        what += f"\n{role}: {', '.join(names)}"
    fix = "Deny one of the three groups, or serve it to another agent."
    gate_fixes = list(_fixes_for_policy(senders, policy))
    for skill, skill_tools in usable.items():
        gate_fixes += _fixes_for_skill(skill, skill_tools, policy)
    if gate_fixes:
        fix += f" Or, for the gate to ask before such a send, {', and '.join(dict.fromkeys(gate_fixes))}."
        yield Finding("unguarded-leak-path", "all tools", what, fix)
    else:
        fix += " Or keep all their calls behind Ferrule, whose taint gate asks before such a send."
        yield Finding("leak-path", "all tools", what, fix)


def _usable_tools(skill: Skill, policy: Policy) -> list[Tool]:
    usable = []
    for tool in map(tool_of, skill.items):
        if tool.is_enabled and not is_denied_to_all(tool, policy):
            usable.append(tool)
    return usable


def _takes_untrusted_input(skill: Skill, tool: Tool) -> bool:
    """Return whether a tool can return untrusted input.

    A tool that reaches the network as the user, such as the shell, labels each result as untrusted or not.
    """
    return bool(tool.untrusted or (skill.needs_token and tool.open_world))


def _fixes_for_policy(senders: list[Tool], policy: Policy) -> Iterator[str]:
    """Yield a fix for each setting that keeps the taint gate from asking, whatever was read."""
    if policy.mode == "bypass":
        yield "remove bypass mode"
        return
    for tool in senders:
        for rule in policy.rules_on(tool.name):
            if rule.kind == "allow_tainted":
                yield f"remove the allow_tainted rule {rule.text}"


def _fixes_for_skill(skill: Skill, tools: list[Tool], policy: Policy) -> Iterator[str]:
    """Yield a fix for each allow rule that lets one skill leak data without the taint gate asking.

    An allow rule lets a skill go on after its own results, and one skill may read private data, take
    untrusted input and send.

    Every local server counts as private, so one whose tools all face outward is no finding by itself.
    """
    readers = [tool for tool in tools if tool.private and not (tool.imported and tool.untrusted)]
    if not readers or not any(_takes_untrusted_input(skill, tool) for tool in tools):
        return
    for tool in tools:
        if not tool.open_world:
            continue
        for rule in policy.rules_on(tool.name):
            if rule.kind == "allow" and not rule.subject:
                yield f"narrow the allow rule {rule.text}"
