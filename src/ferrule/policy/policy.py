"""A policy: a mode and its rules."""

from collections.abc import Iterable, Mapping
from typing import Any, get_args

from ferrule.core.errors import DefinitionError
from ferrule.core.names import suggest
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller, Mode
from ferrule.policy.rules import Rule, RuleKind

MODES: tuple[Mode, ...] = get_args(Mode)


class Policy:
    """A mode and lists of rules. The order of rules never matters.

    Args:
        allow_tainted: Allow these calls even where the taint gate would ask.
    """

    def __init__(
        self,
        mode: str = "default",
        *,
        allow: Iterable[str] = (),
        ask: Iterable[str] = (),
        deny: Iterable[str] = (),
        allow_tainted: Iterable[str] = (),
    ) -> None:
        spelling = "accept_edits" if mode == "acceptEdits" else mode
        if spelling not in MODES:
            raise DefinitionError(
                f"Mode {mode!r}", [f"use one of {', '.join(MODES)}.{suggest(str(mode), MODES)}"]
            )
        self.mode: Mode = spelling
        lists: dict[RuleKind, Iterable[str]]
        lists = {"deny": deny, "ask": ask, "allow": allow, "allow_tainted": allow_tainted}
        self.rules = tuple(
            Rule.parse(kind, text)
            for kind, texts in lists.items()
            for text in sorted({texts} if isinstance(texts, str) else set(texts))
        )
        self._by_tool: dict[str, list[Rule]] = {}
        for rule in self.rules:
            self._by_tool.setdefault("*" if rule.names_many else rule.tool, []).append(rule)

    def texts(self, kind: RuleKind) -> list[str]:
        return [rule.text for rule in self.rules if rule.kind == kind]

    def rules_for(self, tool: str, caller: Caller, former_name: str = "") -> tuple[Rule, ...]:
        """Return the rules that apply to a caller's calls of a tool."""
        names = dict.fromkeys((tool, former_name, "*"))
        return tuple(
            rule
            for name in names
            for rule in self._by_tool.get(name, ())
            if rule.applies_to(tool, caller)
            or (former_name and rule.restricts and rule.applies_to(former_name, caller))
        )

    def hides(self, tool: Tool, caller: Caller) -> bool:
        """Whether every call of a tool is denied, so that listing it would only mislead the model."""
        rules = self.rules_for(tool.name, caller, tool.former_name)
        return any(rule.kind == "deny" and not rule.subject for rule in rules)


def with_rules(base: Policy, mode: str, more: Mapping[str, Any]) -> Policy:
    """A policy with the rules of another, and those that `more` lists by kind."""
    return Policy(mode, **{kind: base.texts(kind) + more.get(kind, []) for kind in get_args(RuleKind)})
