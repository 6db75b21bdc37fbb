"""Decide whether one call may run. The decision is a pure function of the mode, rules and facts."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from ferrule.core.subject import Subject
from ferrule.core.verdict import Mode, Verdict
from ferrule.policy.rules import Rule, RuleKind, covers


class Facts(Struct, gc=False):
    """Facts holds what the policy needs to know about one call."""

    answer: Verdict
    """This is the tool's own verdict on the call."""
    read_only: bool
    subjects: Sequence[Subject] = ()
    taint_reason: str = ""
    """This is the taint gate's reason for asking. It is empty if the gate would not ask."""
    own_taint: bool = False
    """This is true if every taint label came from the called tool's own skill."""
    imported: bool = False
    """This is true if the tool is another MCP server's and no taint label satisfies `is_inner_data`."""
    arguments: Mapping[str, Sequence[Subject]] | None = None
    """This maps each parameter that a rule names to the subjects in its argument."""


def decide(mode: Mode, rules: Sequence[Rule], facts: Facts) -> Verdict:
    """Return the verdict on a call, given the rules that apply to its tool and caller."""
    if facts.answer.effect == "deny":
        return facts.answer
    if rule := _matching_rule("deny", rules, facts):
        return denial(rule)
    if mode == "plan" and not facts.read_only:
        return Verdict("deny", "plan mode permits only read-only calls", "mode")
    if facts.answer.every_time:
        return facts.answer
    if rule := _matching_rule("ask", rules, facts):
        return Verdict("ask", f"the ask rule {rule.text} matches", "rule", rule.text)
    if facts.answer.step == "rule" and facts.answer.effect == "ask":
        return facts.answer  # This comes from an ask rule on another tool that does the same job.
    if facts.subjects and (verdict := _ask_if_rule_might_match(rules, facts)):
        return verdict
    if mode == "bypass":
        return Verdict("allow", "bypass mode", "mode")
    allowed_by = _covering(("allow", "allow_tainted"), rules, facts)
    if facts.taint_reason and not _passes_taint_gate(rules, facts, bool(allowed_by)):
        return Verdict("ask", facts.taint_reason, "taint")
    if allowed_by:
        return Verdict("allow", f"the allow rule {allowed_by} matches", "rule", allowed_by)
    if facts.subjects and facts.answer.effect == "ask":
        return replace(facts.answer, uncovered=_uncovered(rules, facts))
    return facts.answer


def outright_denial(rules: Sequence[Rule]) -> Verdict | None:
    """Return the verdict of a rule that denies a tool whatever its arguments, or None if there is none."""
    for rule in rules:
        if rule.denies_outright:
            return denial(rule)
    return None


def denial(rule: Rule) -> Verdict:
    """Return the verdict on a call that a deny rule matches."""
    if rule.is_unmet_requirement:
        return Verdict("deny", f"the require rule {rule.text} does not name this caller", "rule", rule.text)
    return Verdict("deny", f"the deny rule {rule.text} matches", "rule", rule.text)


def _passes_taint_gate(rules: Sequence[Rule], facts: Facts, has_allow_rule: bool) -> bool:
    """Return whether a call for which the taint gate would ask is exempt from it."""
    if facts.own_taint and (has_allow_rule or (facts.imported and facts.read_only)):
        return True  # A skill is not gated by what it returned itself, if the call is otherwise allowed.
    return bool(_covering(("allow_tainted",), rules, facts))


def _matching_rule(kind: RuleKind, rules: Sequence[Rule], facts: Facts) -> Rule | None:
    """Return a rule of this kind that matches any subject, or any value of an argument that it names."""
    if not rules:
        return None
    hits = []
    for rule in rules:
        if rule.kind != kind:
            continue
        subjects = list(facts.subjects or [Subject("")])
        if _names_arguments(rule, facts):
            # A path may be given in another argument too, but an equal number there is a coincidence.
            subjects = [subject for subject in subjects if not subject.is_number]
        for name, _ in rule.arguments:
            subjects += (facts.arguments or {}).get(name, ())
        if any(map(rule.matches, subjects)):
            hits.append(rule)
    return min(hits, key=lambda rule: rule.text, default=None)


def _ask_if_rule_might_match(rules: Sequence[Rule], facts: Facts) -> Verdict | None:
    """Return an `ask` verdict if a deny or ask rule might match a subject, or else None."""
    for rule in sorted((rule for rule in rules if rule.restricts), key=lambda rule: rule.text):
        for subject in facts.subjects:
            if rule.might_match(subject, facts.read_only):
                part = "a part that cannot be read" if subject.opaque else repr(subject.text[:100])
                return Verdict("ask", f"the rule {rule.text} might match {part}", "rule", rule.text)
    return None


def _covering(kinds: tuple[RuleKind, ...], rules: Sequence[Rule], facts: Facts) -> str:
    """Return the text of the rules that cover the call, or an empty string if they do not cover it.

    Either one rule covers the call by itself, or several rules between them match every subject.
    """
    if not rules:
        return ""
    allow_rules = [rule for rule in rules if rule.kind in kinds]
    sufficient = [rule.text for rule in allow_rules if not rule.subject or _covers_arguments(rule, facts)]
    if sufficient:
        return min(sufficient)
    used = {_first_match(allow_rules, subject, facts) for subject in facts.subjects if not subject.incidental}
    if "" in used:  # No rule matches one of the subjects.
        return ""
    return ", ".join(sorted(used))


def _names_arguments(rule: Rule, facts: Facts) -> bool:
    """Return whether a rule is in the form `name=glob` and every name is a parameter of the tool.

    `bash(CC=gcc make)` is not such a rule, since `CC` is not a parameter.
    """
    return bool(rule.arguments) and all(name in (facts.arguments or ()) for name, _ in rule.arguments)


def _covers_arguments(rule: Rule, facts: Facts) -> bool:
    if not (facts.arguments and _names_arguments(rule, facts)):
        return False
    for name, glob in rule.arguments:
        subjects = [subject for subject in facts.arguments[name] if not subject.incidental]
        if not subjects or not all(covers(glob, subject) for subject in subjects):
            return False
    return True


def _first_match(allow_rules: Sequence[Rule], subject: Subject, facts: Facts) -> str:
    texts = [rule.text for rule in allow_rules if not _names_arguments(rule, facts) and rule.matches(subject)]
    return min(texts, default="")


def _uncovered(rules: Sequence[Rule], facts: Facts) -> tuple[str, ...]:
    allow_rules = [rule for rule in rules if not rule.restricts and not _names_arguments(rule, facts)]
    if not allow_rules:
        return ()
    subjects = [subject for subject in facts.subjects if not subject.incidental]
    return tuple(subject.text[:200] for subject in subjects if not _first_match(allow_rules, subject, facts))
