"""These pure functions work out which calls a person's answer to an approval covers."""

import posixpath
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from ferrule.core.approval import Answer
from ferrule.core.taint import Taint, TaintKind
from ferrule.core.verdict import Verdict
from ferrule.policy.taint import has_label, is_inner_data

CHANGES = "changes"
OPEN_WORLD = "open world"
SAVED_ANSWERS: tuple[Answer, ...] = ("tool_always", "skill_always")


class Scope(Struct, frozen=True):
    """A Scope is the folder, host or command within which a grant holds."""

    text: str
    is_folder: bool = False
    """If this is true, `text` is an absolute path and the scope includes everything below it."""

    def holds(self, other: "Scope") -> bool:
        if self.is_folder and other.is_folder:
            return posixpath.join(other.text, "").startswith(posixpath.join(self.text, ""))
        return self == other


class Grant(Struct, frozen=True):
    """A Grant is a set of calls that a person has allowed.

    A call is described by the narrowest grant that would cover it, which is called its `required`.
    """

    source: str
    """This is a digest of the command, URL or file that the skill came from."""
    skill: str
    tool: str | None = None
    """None means every tool of the skill."""
    arguments: str | None = None
    """This is a digest of one call's arguments. None means any arguments."""
    scopes: tuple[Scope, ...] | None = None
    """None means anywhere. A call requires that if its subject is undeclared or unreadable."""
    risks: frozenset[str] = frozenset()
    """These say what the calls can do: `CHANGES`, `OPEN_WORLD`, and the risks that the tool has named."""
    taint_sources: frozenset[str] = frozenset()
    """This is the taint that applied to the approved call, as `taint_sources_of` returns it."""
    rule: str = ""
    """This is the text of the ask rule that caused the prompt, if there was one."""
    saved_as: str = ""
    """This is the id of the saved grant that this grant is, or whose removal also ends this grant."""
    origin: str = ""
    """This is the command, URL or file behind `source`, for a person to read. It decides nothing."""
    server: str = ""
    """This identifies the server that checked the caller's login, since their id means nothing to another.

    It is empty for the local user, and in shared state, which belongs to one server.
    """


def taint_sources_of(taint: Taint, skill: str, read_only: bool, open_world: bool) -> frozenset[str]:
    """Return the taint that applies to a call: the kinds of its labels, and the skills they came from.

    The called tool's own skill is listed only for a label that satisfies `is_inner_data`.
    """
    kinds: list[TaintKind] = ["untrusted"]
    if open_world and has_label(taint, "private"):
        kinds.append("private")
    elif read_only:
        return frozenset()
    if not has_label(taint, "untrusted"):
        return frozenset()
    sources: set[str] = set(kinds)
    for label in taint:
        if label.kind in kinds and (label.skill != skill or is_inner_data(label)):
            sources.add(f"{label.kind} from {label.skill}")
    return frozenset(sources)


def covering(grants: Sequence[Grant], required: Grant) -> list[Grant]:
    """Return the grants that between them cover a call, or an empty list if it is not covered."""
    fitting = [grant for grant in grants if _fits(grant, required)]
    for grant in fitting:
        if grant.scopes is None or grant.scopes == required.scopes:
            return [grant]
    used: list[Grant] = []
    for scope in required.scopes or ():
        holders = [grant for grant in fitting if any(own.holds(scope) for own in grant.scopes or ())]
        if not holders:
            return []
        if holders[0] not in used:
            used.append(holders[0])
    return used


def _fits(grant: Grant, required: Grant) -> bool:
    """Return whether a grant is for this call's tool, and was given for at least as much risk."""
    return (
        (grant.server, grant.source, grant.skill) == (required.server, required.source, required.skill)
        and grant.tool in (None, required.tool)
        and grant.arguments in (None, required.arguments)
        and required.risks <= grant.risks
        and required.taint_sources <= grant.taint_sources
        and required.rule in ("", grant.rule)
    )


def grant_for(answer: Answer, required: Grant) -> Grant:
    """Return what an answer to a call grants for the rest of its conversation."""
    if answer in ("skill", "skill_always"):
        return replace(required, tool=None, arguments=None, scopes=None, rule="")
    if answer in ("tool", "tool_always"):
        return replace(required, arguments=None, rule="")
    return replace(required, scopes=None)


def saved_grant_for(answer: Answer, required: Grant) -> Grant:
    """Return the grant to save for an answer that outlasts the conversation.

    It covers no taint, since nobody can judge untrusted input that has not been read yet.
    """
    return replace(grant_for(answer, required), taint_sources=frozenset())


def answers_for(verdict: Verdict, can_grant_tool: bool, can_forget_taint: bool = True) -> list[Answer]:
    """Return the answers to offer for a call that needs approval."""
    if verdict.every_time:
        return ["no", "once"]
    answers: list[Answer] = ["no", "once", "conversation"]
    if verdict.step == "rule":
        return answers
    if can_grant_tool:
        answers += ["tool", "skill", "tool_always", "skill_always"]
    else:
        answers += ["skill", "skill_always"]
    if verdict.step == "taint" and can_forget_taint:
        answers.append("new_conversation")
    return answers


def describe_grant(grant: Grant) -> str:
    """Return text that says which calls a grant covers, as in `write_file in /home/pat/site/docs`."""
    if grant.arguments:
        return f"one exact call of {grant.tool}"
    text = grant.tool or f"all tools of {grant.skill}"
    if grant.scopes:
        places = [f"in {scope.text}" if scope.is_folder else f"for `{scope.text}`" for scope in grant.scopes]
        text += " " + " and ".join(places)
    limits = sorted(grant.risks - {CHANGES, OPEN_WORLD})
    if CHANGES not in grant.risks:
        limits.insert(0, "read-only calls")
    if limits:
        text += f" ({', '.join(limits)})"
    return text


def approval_covers(approved: Verdict, approved_taint: Taint, verdict: Verdict, taint: Taint) -> bool:
    """Return whether the approval of a call still holds when that same call is judged again.

    It does not hold if the call was allowed with nobody asked, or if it has become riskier since.
    """
    if approved.effect != "ask" or not verdict.risks <= approved.risks:
        return False
    if verdict.every_time:
        return approved.every_time
    if verdict.step == "rule":
        return verdict.rule == approved.rule
    if verdict.step == "taint":
        has_new_kind = {label.kind for label in taint} - {label.kind for label in approved_taint}
        return approved.step == "taint" and not has_new_kind
    return True
