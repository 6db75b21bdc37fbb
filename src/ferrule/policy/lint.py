"""Find the rules that do not do what they seem to do."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

from ferrule.core.names import suggest
from ferrule.core.tool import Tool
from ferrule.policy.policy import Policy
from ferrule.policy.rules import Rule
from ferrule.policy.subjects import string_parameters

MAX_SUGGESTIONS = 20
"""Suggestions are limited because each one compares a name with every tool's."""
MAX_REWRITES = 3
RESERVED_NAMES = ("console_operator",)
"""A rule on one of these names grants a permission that is not the use of a tool."""


class _NamedTools:
    """This class holds the tools that one glob matches, and caches facts that many rules may need."""

    def __init__(self) -> None:
        self.tools: list[Tool] = []

    @cached_property
    def parameters(self) -> set[str]:
        return {name for tool in self.tools for name in tool.schema.get("properties", ())}

    @cached_property
    def have_own_subjects(self) -> bool:
        return any(callable(tool.subject) for tool in self.tools)

    @cached_property
    def take_nothing(self) -> bool:
        is_closed = all(tool.schema.get("additionalProperties") is False for tool in self.tools)
        return is_closed and not self.parameters and not self.have_own_subjects

    @cached_property
    def never_ask(self) -> bool:
        return not any(tool.permission or tool.imported for tool in self.tools)

    @cached_property
    def with_mixed_strings(self) -> list[tuple[Tool, list[str], list[str]]]:
        """Return the tools that declare no subject and take both locations (such as paths) and other text."""
        found = []
        for tool in self.tools:
            places, others = string_parameters(tool.schema)
            if places and others and not tool.subject:
                found.append((tool, places, others))
        return found[:MAX_REWRITES]


def rule_problems(
    policy: Policy,
    tools: Iterable[Tool],
    other_names: Collection[str],
    failed_prefixes: tuple[str, ...],
    root: str,
) -> Iterator[str]:
    """Yield a line for each rule that can never match, or that covers less than it seems to.

    Args:
        other_names: Names that rules can use though no tool has them.
        failed_prefixes: How the tools' names start in the sources that failed, whose tools are not known.
    """
    named: defaultdict[str, _NamedTools] = defaultdict(_NamedTools)
    other_names = {*other_names, *RESERVED_NAMES}
    names = set(other_names)
    for tool in tools:
        own_names = list(filter(None, [tool.name, tool.former_name]))
        names.update(own_names)
        for glob in {glob for name in own_names for glob in policy.globs_for(name)}:
            named[glob].tools.append(tool)
    other_globs = {glob for name in other_names for glob in policy.globs_for(name)}
    unmatched_count = 0
    for rule in policy.rules:
        start = f"The {rule.kind} rule {rule.text}"
        if rule.tool in named:
            for problem in _problems(rule, named[rule.tool], root):
                yield f"{start} {problem}"
        elif rule.tool in RESERVED_NAMES and rule.kind == "require":
            yield f"{start} gives nobody that permission. Make it an allow rule."
        elif rule.tool not in other_globs and not rule.tool.startswith(failed_prefixes):
            unmatched_count += 1
            hint = suggest(rule.tool, names) if unmatched_count <= MAX_SUGGESTIONS else ""
            yield f"{start} names no tool that is loaded.{hint}"


def _problems(rule: Rule, named: _NamedTools, root: str) -> Iterator[str]:
    if rule.kind == "allow" and rule.caller and not rule.subject and named.never_ask:
        yield (
            "keeps nobody out, since that tool runs unasked for everyone."
            f" To do that, require {rule.tool} by {rule.caller}."
        )
    if not rule.subject:
        return
    if named.take_nothing:
        yield f"can never match, since that tool takes no arguments. Write {rule.tool}."
    elif rule.restricts:
        yield from _unknown_parameter(rule, named)
    elif rewrite := _exact_spelling(rule.subject, named, root):
        yield f"can never match as it is spelt. Write {_with_subject(rule, rule.tool, rewrite)}."
    elif rule.arguments:
        yield from _unknown_parameter(rule, named)
    else:
        for tool, places, others in named.with_mixed_strings:
            rewrite = _with_subject(rule, tool.name, ", ".join(f"{name}={rule.subject}" for name in places))
            yield (
                f"has to cover every string that {tool.name} gets, also in {', '.join(others)}."
                f" If any value will do there, write {rewrite}."
            )


def _unknown_parameter(rule: Rule, named: _NamedTools) -> Iterator[str]:
    unknown = [name for name, _ in rule.arguments if name not in named.parameters]
    if unknown and not named.have_own_subjects:
        yield f"names {unknown[0]}, which is not a parameter.{suggest(unknown[0], named.parameters)}"


def _exact_spelling(glob: str, named: _NamedTools, root: str) -> str:
    """Return the exact spelling of a glob that only deny and ask rules would understand."""
    if glob.endswith(":*") and (" " in glob or named.have_own_subjects):
        return f"{glob[:-2]} *"
    if glob.startswith("domain:"):
        return glob.removeprefix("domain:")
    if named.have_own_subjects and (url := re.fullmatch(r"https?://([^/:\s]+)\S*", glob)):
        return url[1]
    if root != os.sep and glob.startswith(os.path.join(root, "")) and " " not in glob:
        return glob.removeprefix(os.path.join(root, ""))
    return ""


def _with_subject(rule: Rule, tool: str, subject: str) -> str:
    return f"{tool}({subject}) by {rule.caller}" if rule.caller else f"{tool}({subject})"
