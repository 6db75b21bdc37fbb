"""Marking a conversation before anything from an untrusted or private tool reaches its client."""

from ferrule.core.errors import ToolError
from ferrule.core.marks import Mark, Marks
from ferrule.core.masking import mask
from ferrule.core.result import Result, copy_result
from ferrule.policy.taint import has_mark, with_marks
from ferrule.runtime.call import Call
from ferrule.runtime.errors import withheld
from ferrule.runtime.judge import subjects_of


async def record_taint(call: Call, result: Result) -> Result:
    """Add a result's marks to its conversation. If they cannot be stored, the result is withheld."""
    if not may_have_marks(call, result):
        return result
    result = await call.compute(with_call_marks, call, result)
    try:
        await _store(call, result.marks)
    except ToolError as error:
        raise withheld(call.name, error) from None
    return result


async def record_taint_early(call: Call | None) -> bool:
    """Add the marks that a running call and those above it declare. Return whether any were new.

    This comes before a tool's progress, logs and questions, which may show what the tool has read.
    Raises `ToolError` if the marks cannot be stored.
    """
    has_new_marks = False
    while call:
        is_declared = call.tool.untrusted or call.tool.private
        if is_declared and call.record.has_started and not call.record.stored_marks:
            marks = (await call.compute(with_call_marks, call, Result())).marks
            await _store(call, marks)
            has_new_marks = has_new_marks or bool(marks)
        call = call.parent
    return has_new_marks


def may_have_marks(call: Call, result: Result) -> bool:
    tool = call.tool
    return bool(
        tool.untrusted or tool.private or result.untrusted or result.private or call.record.nested_marks
    )


def with_call_marks(call: Call, result: Result) -> Result:
    """Return a result with the marks of its tool, of its own flags, and of the tools that it called."""
    tool, skill = call.tool, call.skill.name
    own_marks = []
    is_newly_untrusted = result.untrusted and not has_mark(result.marks, "untrusted")
    if is_newly_untrusted or tool.holds(tool.untrusted, call.arguments):
        own_marks.append(Mark("untrusted", skill, _origin(call, result)))
    is_newly_private = result.private and not has_mark(result.marks, "private")
    if is_newly_private or tool.holds(tool.private, call.arguments):
        # Named, it counts as more than the page that a local server's browser shows. See `is_inner_data`.
        faces_inward = tool.imported and not tool.holds(tool.open_world, call.arguments)
        own_marks.append(Mark("private", skill, call.name if faces_inward else ""))
    return add_marks(result, (*own_marks, *call.record.nested_marks))


def add_marks(result: Result, marks: Marks) -> Result:
    """Return a result with more marks, and with flags that agree with them."""
    marks = with_marks(result.marks, marks)
    untrusted = result.untrusted or has_mark(marks, "untrusted")
    private = result.private or has_mark(marks, "private")
    return copy_result(result, marks=marks, untrusted=untrusted, private=private)


async def _store(call: Call, marks: Marks) -> None:
    if marks:
        await call.conversation.add_marks(marks)
        if has_mark(marks, "untrusted"):
            await call.conversation.note_untrusted()
        call.record.stored_marks = with_marks(call.record.stored_marks, marks)


def _origin(call: Call, result: Result) -> str:
    """Name where untrusted content came from, for the prompts that follow."""
    origin = result.origin
    if not origin and (call.tool.subject or "url" in call.arguments):
        subjects = [subject for subject in subjects_of(call) if call.tool.subject or subject.url]
        origin = " ".join(subject.text for subject in subjects if not subject.incidental)
    if not origin:
        return call.name
    return " ".join(mask(origin).split())[:100]
