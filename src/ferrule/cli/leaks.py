"""This module finds the tools that together would let injected text send private data out."""

from collections.abc import Iterable, Iterator

from ferrule.cli.advice import Finding, shortlist
from ferrule.core.skill import Skill, tool_of
from ferrule.core.tool import Tool
from ferrule.policy.policy import Policy


def leak_findings(skills: Iterable[Skill], policy: Policy) -> Iterator[Finding]:
    """Yield a finding if the usable tools, resources and prompts together allow a leak."""
    usable = {skill: _usable_tools(skill, policy) for skill in skills}
    tools = [tool for own in usable.values() for tool in own]
    senders = [tool for tool in tools if tool.open_world]
    groups = {
        "read private data": [tool for tool in tools if tool.private],
        "take untrusted input": [
            tool for skill, own in usable.items() for tool in own if _takes_untrusted_input(skill, tool)
        ],
        "can send": senders,
    }
    if not all(groups.values()):
        return
    lines = [f"{role}: {', '.join(shortlist([tool.name for tool in own]))}" for role, own in groups.items()]
    what = "\n".join(["Together, these tools let injected text send private data out.", *lines])
    mend = "Deny one of the three groups, or serve it to another agent."
    causes = list(_lifted_for_all(senders, policy))
    for skill, own in usable.items():
        causes += _lifted_within(skill, own, policy)
    if causes:
        mend += f" Or, for the gate to ask before such a send, {', and '.join(dict.fromkeys(causes))}."
        yield Finding("unguarded-leak-path", "all tools", what, mend)
    else:
        mend += " Or keep all their calls behind Ferrule, whose taint gate asks before such a send."
        yield Finding("leak-path", "all tools", what, mend)


def _usable_tools(skill: Skill, policy: Policy) -> list[Tool]:
    usable = []
    for tool in map(tool_of, skill.items):
        rules = policy.rules_on(tool.name, tool.former_name)
        is_denied = any(rule.kind == "deny" and not rule.subject and not rule.caller for rule in rules)
        if tool.is_enabled and not is_denied:
            usable.append(tool)
    return usable


def _takes_untrusted_input(skill: Skill, tool: Tool) -> bool:
    """Return whether a tool can return untrusted input.

    A tool that reaches the network as the user, such as the shell, labels each result as untrusted or not.
    """
    return bool(tool.untrusted or (skill.needs_token and tool.open_world))


def _lifted_for_all(senders: list[Tool], policy: Policy) -> Iterator[str]:
    if policy.mode == "bypass":
        yield "remove bypass mode"
        return
    for tool in senders:
        for rule in policy.rules_on(tool.name):
            if rule.kind == "allow_tainted":
                yield f"remove the allow_tainted rule {rule.text}"


def _lifted_within(skill: Skill, tools: list[Tool], policy: Policy) -> Iterator[str]:
    """Yield a fix for each allow rule that lets one skill leak data without the taint gate asking.

    An allow rule lets a skill go on after its own results, and one skill may read private data, take
    untrusted input and send.

    Every local server counts as private, so one whose tools all face outward is no finding by itself.
    """
    readers = [tool for tool in tools if tool.private and not (tool.imported and tool.untrusted)]
    if not readers or not any(_takes_untrusted_input(skill, tool) for tool in tools):
        return
    for tool in tools:
        rules = policy.rules_on(tool.name) if tool.open_world else []
        for rule in rules:
            if rule.kind == "allow" and not rule.subject:
                yield f"narrow the allow rule {rule.text}"
