"""This module taints a conversation before anything from an untrusted or private tool reaches its client."""

from ferrule.core.errors import ToolError
from ferrule.core.masking import mask
from ferrule.core.result import Result, copy_result
from ferrule.core.taint import Taint, TaintLabel
from ferrule.policy.taint import has_label, merge_taint
from ferrule.runtime.call import Call
from ferrule.runtime.errors import withheld
from ferrule.runtime.judge import subjects_of


async def record_taint(call: Call, result: Result) -> Result:
    """Add a result's taint to its conversation. If that cannot be stored, the result is withheld."""
    if not may_be_tainted(call, result):
        return result
    result = await call.compute(with_call_taint, call, result)
    try:
        await _store(call, result.taint)
    except ToolError as error:
        raise withheld(call.name, error) from None
    return result


async def record_taint_early(call: Call | None) -> bool:
    """Record the taint that the tools of a call and of those above it declare. Return whether any was new.

    This comes before a tool's progress, logs and questions, which may show what the tool has read.
    Raises `ToolError` if the taint cannot be stored.
    """
    has_new_taint = False
    while call:
        is_declared = call.tool.untrusted or call.tool.private
        if is_declared and call.record.has_started and not call.record.stored_taint:
            taint = (await call.compute(with_call_taint, call, Result())).taint
            await _store(call, taint)
            has_new_taint = has_new_taint or bool(taint)
        call = call.parent
    return has_new_taint


def may_be_tainted(call: Call, result: Result) -> bool:
    """Return False if a result is certainly untainted, without calling any of the tool's flag functions."""
    tool = call.tool
    return bool(
        tool.untrusted or tool.private or result.untrusted or result.private or call.record.nested_taint
    )


def with_call_taint(call: Call, result: Result) -> Result:
    """Return a result with the taint of its tool, of its own flags, and of the tools that it called."""
    tool, skill = call.tool, call.skill.name
    own_taint = []
    is_newly_untrusted = result.untrusted and not has_label(result.taint, "untrusted")
    if is_newly_untrusted or tool.flag_value(tool.untrusted, call.arguments):
        own_taint.append(TaintLabel("untrusted", skill, _origin(call, result)))
    is_newly_private = result.private and not has_label(result.taint, "private")
    if is_newly_private or tool.flag_value(tool.private, call.arguments):
        # Only a server's closed-world tool is named as the origin. `is_inner_data` gives the reason.
        is_closed_world = tool.imported and not tool.flag_value(tool.open_world, call.arguments)
        own_taint.append(TaintLabel("private", skill, call.name if is_closed_world else ""))
    return add_taint(result, (*own_taint, *call.record.nested_taint))


def add_taint(result: Result, taint: Taint) -> Result:
    """Return a result with more taint labels, and with flags that agree with them."""
    taint = merge_taint(result.taint, taint)
    untrusted = result.untrusted or has_label(taint, "untrusted")
    private = result.private or has_label(taint, "private")
    return copy_result(result, taint=taint, untrusted=untrusted, private=private)


async def _store(call: Call, taint: Taint) -> None:
    if taint:
        await call.conversation.add_taint(taint)
        call.record.stored_taint = merge_taint(call.record.stored_taint, taint)


def _origin(call: Call, result: Result) -> str:
    """Name where untrusted content came from, for the prompts that follow."""
    origin = result.origin
    if not origin and (call.tool.subject or "url" in call.arguments):
        subjects = [subject for subject in subjects_of(call) if call.tool.subject or subject.url]
        origin = " ".join(subject.text for subject in subjects if not subject.incidental)
    if not origin:
        return call.name
    return " ".join(mask(origin).split())[:100]
