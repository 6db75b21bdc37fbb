"""The decision on one call: a pure function of the mode, the rules and the facts."""

from collections.abc import Sequence

from msgspec import Struct

from ferrule.core.subject import Subject
from ferrule.core.verdict import Mode, Verdict
from ferrule.policy.rules import Rule, RuleKind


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
    if facts.answer.every_time:
        return facts.answer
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
