"""Whether a call may run: pure functions of the rules, the mode and what is known of the call."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args

from msgspec import Struct

from ferrule.core.errors import DefinitionError
from ferrule.core.names import suggest
from ferrule.core.subject import Subject
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller, Mode, Verdict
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


class Facts(Struct, gc=False):
    """What the policy needs to know about one call."""

    answer: Verdict
    """The tool's own."""
    read_only: bool
    subjects: Sequence[Subject] = ()
    taint: str = ""
    """Why the taint gate would ask, if it would."""
    own_marks: bool = False
    """Every mark came from the called tool's own skill."""
    imported: bool = False


def decide(mode: Mode, rules: Sequence[Rule], facts: Facts) -> Verdict:
    """The verdict on a call, given the rules that apply to its tool and caller."""
    if facts.answer.effect == "deny":
        return facts.answer
    if rules and (rule := _reaching("deny", rules, facts.subjects)):
        return Verdict("deny", f"the deny rule {rule} matches", "rule", rule)
    if mode == "plan" and not facts.read_only:
        return Verdict("deny", "plan mode permits only read-only calls", "mode")
    if rules and (rule := _reaching("ask", rules, facts.subjects)):
        return Verdict("ask", f"the ask rule {rule} matches", "rule", rule)
    if facts.answer.step == "rule" and facts.answer.effect == "ask":
        return facts.answer  # An ask rule on another tool that does the same job.
    if rules and (rule := _in_doubt(rules, facts.subjects)):
        return Verdict("ask", f"the rule {rule} might match a part that cannot be read", "rule", rule)
    if mode == "bypass":
        return Verdict("allow", "bypass mode", "mode")
    allowed_by = _covering(("allow", "allow_tainted"), rules, facts.subjects) if rules else ""
    if facts.taint:
        lifted = facts.own_marks and (allowed_by or (facts.imported and facts.read_only))
        if not lifted and not _covering(("allow_tainted",), rules, facts.subjects):
            return Verdict("ask", facts.taint, "taint")
    if allowed_by:
        return Verdict("allow", f"the allow rule {allowed_by} matches", "rule", allowed_by)
    return facts.answer


def _reaching(kind: RuleKind, rules: Sequence[Rule], subjects: Sequence[Subject]) -> str:
    """A rule that matches any of the subjects."""
    hits = (
        rule
        for rule in rules
        if rule.kind == kind and (not rule.subject or any(map(rule.matches, subjects or [Subject("")])))
    )
    return min((rule.text for rule in hits), default="")


def _in_doubt(rules: Sequence[Rule], subjects: Sequence[Subject]) -> str:
    """A restricting rule that an opaque subject could be hiding from."""
    if not any(subject.opaque for subject in subjects):
        return ""
    return min((rule.text for rule in rules if rule.restricts), default="")


def _covering(kinds: tuple[RuleKind, ...], rules: Sequence[Rule], subjects: Sequence[Subject]) -> str:
    """The rules that between them match every subject."""
    permits = [rule for rule in rules if rule.kind in kinds]
    if whole_tool := [rule.text for rule in permits if not rule.subject]:
        return min(whole_tool)
    subjects = [each for each in subjects if not each.incidental]
    used = {min((rule.text for rule in permits if rule.matches(each)), default="") for each in subjects}
    return "" if "" in used else ", ".join(sorted(used))
