"""Deciding a call, and putting it to a person where the verdict is to ask."""

import re
from inspect import signature
from typing import TYPE_CHECKING

from msgspec.json import encode

from ferrule.core.data import digest, preview, to_data
from ferrule.core.errors import Refused, ToolError
from ferrule.core.verdict import Verdict, allow, ask, deny
from ferrule.policy.globs import escape
from ferrule.policy.policy import Facts, decide
from ferrule.policy.rules import RuleKind, flag_for
from ferrule.policy.taint import gate
from ferrule.runtime.callbacks import Approval, resolved

if TYPE_CHECKING:
    from ferrule.runtime.call import Call

MAX_SHOWN = 10_000
_ALLOW = allow()
_IMPORTED_WRITE = ask("it is an imported tool that is not read-only")
# Terminal escapes and direction overrides could make a prompt show something other than the call.
_DISGUISES = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


async def judge(call: "Call") -> Verdict:
    session, tool, arguments = call.session, call.tool, call.arguments
    try:
        call.marks = marks = await session.runtime.state.marks(session.key)
        read_only = tool.holds(tool.read_only, arguments)
        if tool.permission:
            answer = await resolved(tool.permission(tool.defaults | arguments, call))
            if not isinstance(answer, Verdict):
                raise TypeError(f"permission returned {answer!r}, not allow(), ask() or deny()")
        else:
            answer = _IMPORTED_WRITE if tool.imported and not read_only else _ALLOW
        facts, rules = Facts(answer, read_only), session.rules(tool.name)
        if rules and any(rule.subject for rule in rules):
            facts.subjects = call.subjects()
        if marks:
            facts.taint = gate(marks, read_only, tool.holds(tool.open_world, arguments))
            facts.own_marks = all(mark.skill == call.skill.name for mark in marks)
            facts.imported = tool.imported
        call.verdict = decide(session.runtime.policy.mode, rules, facts)
    except ToolError as error:
        call.verdict = deny(str(error))
    except (Exception, SystemExit) as error:
        call.verdict = deny(f"a check failed with {type(error).__name__}: {error}")
    return call.verdict


async def permit(call: "Call") -> None:
    """Return if the call may run. Raises `Refused`."""
    verdict = await judge(call)
    if verdict.effect == "allow":
        return
    if verdict.effect == "deny":
        raise refusal(call, verdict)
    grants, identity = call.records("grant"), digest([call.name, call.arguments])
    if await grants.get(identity):
        call.approval = "grant"
        return
    reason = _shown(verdict.reason)
    approval = Approval(call.name, to_data(call.arguments), _describe(call), reason, verdict.step == "taint")
    async with call.aside():
        call.approval = answer = await call.host.approve(approval)
    if answer is None:
        raise Refused(f"{call.name} needs approval, and there is nobody to ask: {reason}. {remedy(call)}")
    if answer == "no":
        raise Refused(f"The user did not approve this call of {call.name}.")
    if answer == "conversation":
        await grants.put(identity, "granted")
    if answer == "new_conversation":
        await call.session.reset()
        await permit(call)


async def confirm(call: "Call") -> None:
    """Judge again after a wait, since the calls that ran meanwhile may have changed what the checks see."""
    tool = call.tool
    if not tool.is_enabled or call.skill in call.session.runtime.withdrawn:
        raise refusal(call, deny("it was withdrawn while the call waited"))
    if call.task:  # It was judged with its caller at hand, who may be gone by now.
        return
    if not (tool.permission or any(rule.subject for rule in call.rules())):
        return
    if not call.approval:
        await permit(call)
    elif (verdict := await judge(call)).effect == "deny":
        raise refusal(call, verdict)


def check_not_denied(call: "Call") -> None:
    """For a task, which was permitted under the policy of the process that queued it. Raises `Refused`."""
    rules = call.rules()
    facts = Facts(_ALLOW, call.tool.holds(call.tool.read_only, call.arguments))
    facts.subjects = call.subjects() if any(rule.subject for rule in rules) else ()
    if (verdict := decide(call.mode, rules, facts)).effect == "deny":
        raise refusal(call, verdict)


def refusal(call: "Call", verdict: Verdict) -> Refused:
    call.verdict = verdict
    return Refused(f"{call.name} is not permitted: {verdict.reason.removesuffix('.')}.")


def remedy(call: "Call") -> str:
    """The rule or flag that would let a call run unasked."""
    from shlex import quote

    if call.verdict.step == "rule":
        return f"To allow it, the user can remove the rule {quote(call.verdict.rule)}."
    kind: RuleKind = "allow_tainted" if call.verdict.step == "taint" else "allow"
    subjects = [each for each in call.subjects() if not each.incidental] if call.tool.subject else []
    is_narrow = 0 < len(subjects) < 5 and all(
        0 < len(each.text) < 200 and not each.opaque for each in subjects
    )
    rules = [f"{call.name}({escape(each.text)})" for each in subjects] if is_narrow else [call.name]
    flags = " ".join(f"{flag_for(kind)} {quote(rule)}" for rule in rules)
    return f"To allow it, the user can pass {flags}, or set {kind}={preview(rules, 1000)} in the policy."


def _describe(call: "Call") -> str:
    tool = call.tool
    if tool.describe:
        wanted = (tool.defaults | call.arguments, call)[: len(signature(tool.describe).parameters)]
        return _shown(str(tool.describe(*wanted)))  # type: ignore[arg-type]
    # Each argument is cut by itself, so that a long one cannot push another out of sight.
    listing = ", ".join(f"{name}={_excerpt(value)}" for name, value in call.arguments.items())
    return _shown(f"{tool.name}({listing})" if listing else tool.name)


def _excerpt(value: object) -> str:
    text, half = encode(value).decode(), MAX_SHOWN // 2
    if len(text) <= MAX_SHOWN:
        return text
    return f"{text[:half]} [{len(text) - MAX_SHOWN:,} characters NOT SHOWN] {text[-half:]}"


def _shown(text: str) -> str:
    return _DISGUISES.sub(lambda match: ascii(match[0])[1:-1], text)
