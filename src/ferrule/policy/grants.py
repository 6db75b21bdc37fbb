"""What a person's approval covers."""

from ferrule.core.marks import Marks
from ferrule.core.verdict import Verdict


def approval_covers(approved: Verdict, approved_marks: Marks, verdict: Verdict, marks: Marks) -> bool:
    """Return whether the approval of a call still holds when that same call is judged again.

    It does not hold if the call was allowed with nobody asked, or if it has become riskier since.
    """
    if approved.effect != "ask":
        return False
    if verdict.step == "rule":
        return verdict.rule == approved.rule
    if verdict.step == "taint":
        has_new_kind = {mark.kind for mark in marks} - {mark.kind for mark in approved_marks}
        return approved.step == "taint" and not has_new_kind
    return True
