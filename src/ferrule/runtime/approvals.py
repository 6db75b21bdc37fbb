"""Putting a call to a person, and remembering what they granted."""

import re
from inspect import signature

from msgspec.json import encode

from ferrule.core.data import digest, preview, to_data
from ferrule.core.errors import Refused
from ferrule.core.verdict import Verdict
from ferrule.policy.globs import escape
from ferrule.policy.rules import RuleKind, flag_for
from ferrule.runtime.call import Call
from ferrule.runtime.callbacks import Answer, Approval
from ferrule.runtime.judge import subjects_of

MAX_SHOWN = 10_000
# Terminal escapes and direction overrides could make a prompt show something other than the call.
_DISGUISES = re.compile("[\0-\b\v-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def refusal(call: Call, verdict: Verdict) -> Refused:
    """Record that a call is denied, and return the error to raise."""
    call.record.verdict = verdict
    return Refused(f"{call.name} is not permitted: {verdict.reason.removesuffix('.')}.")


async def is_granted(call: Call) -> bool:
    """Return whether a person has allowed this exact call for the rest of the conversation."""
    return bool(await call.conversation.records("grant").get(_grant_key(call)))


async def ask_person(call: Call, verdict: Verdict) -> Answer:
    """Ask for approval, and act on the answer. Raises `Refused` if it is no, or if nobody can be asked."""
    reason = _printable(verdict.reason)
    description = await call.compute(_describe, call)
    approval = Approval(call.name, to_data(call.arguments), description, reason, verdict.step == "taint")
    async with call.paused():
        answer = await call.client.approve(approval)
    call.record.approval = answer
    if answer is None:
        remedy = await call.compute(_remedy, call, verdict)
        raise Refused(f"{call.name} needs approval, and there is nobody to ask: {reason}. {remedy}")
    if answer == "no":
        raise Refused(f"The user did not approve this call of {call.name}.")
    if answer == "conversation":
        await call.conversation.records("grant").put(_grant_key(call), "granted")
    if answer == "new_conversation":
        await call.conversation.forget()
    return answer


def _grant_key(call: Call) -> str:
    return digest([call.name, call.arguments])


def _remedy(call: Call, verdict: Verdict) -> str:
    """Name the rule or flag that would let a call run unasked."""
    from shlex import quote

    if verdict.step == "rule":
        return f"To allow it, the user can remove the rule {quote(verdict.rule)}."
    kind: RuleKind = "allow_tainted" if verdict.step == "taint" else "allow"
    rules = _narrowest_rules(call)
    flags = " ".join(f"{flag_for(kind)} {quote(rule)}" for rule in rules)
    return f"To allow it, the user can pass {flags}, or set {kind}={preview(rules, 1000)} in the policy."


def _narrowest_rules(call: Call) -> list[str]:
    if call.tool.subject:
        subjects = [subject for subject in subjects_of(call) if not subject.incidental]
        are_readable = all(0 < len(subject.text) < 200 and not subject.opaque for subject in subjects)
        if 0 < len(subjects) < 5 and are_readable:
            return [f"{call.name}({escape(subject.text)})" for subject in subjects]
    return [call.name]


def _describe(call: Call) -> str:
    tool = call.tool
    if tool.describe:
        parameter_count = len(signature(tool.describe).parameters)
        arguments = (tool.defaults | call.arguments, call.context)[:parameter_count]
        return _printable(str(tool.describe(*arguments)))  # type: ignore[arg-type]
    # Each argument is cut by itself, so that a long one cannot push another out of sight.
    listing = ", ".join(f"{name}={_excerpt(value)}" for name, value in call.arguments.items())
    return _printable(f"{tool.name}({listing})" if listing else tool.name)


def _excerpt(value: object) -> str:
    text = encode(value).decode()
    if len(text) <= MAX_SHOWN:
        return text
    half = MAX_SHOWN // 2
    return f"{text[:half]} [{len(text) - MAX_SHOWN:,} characters NOT SHOWN] {text[-half:]}"


def _printable(text: str) -> str:
    return _DISGUISES.sub(lambda match: ascii(match[0])[1:-1], text)
