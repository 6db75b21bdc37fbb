"""The steps of a call, in order. Every interface ends here, and nothing goes round it."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ferrule.core.content import Text
from ferrule.core.data import Json, to_data
from ferrule.core.errors import ToolError
from ferrule.core.masking import mask, mask_data
from ferrule.core.render import to_result
from ferrule.core.result import Result
from ferrule.core.verdict import Verdict, deny
from ferrule.policy.taint import Mark
from ferrule.runtime.approvals import confirm, permit, refusal
from ferrule.runtime.bounds import bounded, fenced, is_long
from ferrule.runtime.call import Call
from ferrule.runtime.callbacks import resolved
from ferrule.runtime.handler import failure, run_handler
from ferrule.runtime.scheduler import Lock, Turn

if TYPE_CHECKING:
    from ferrule.runtime.session import Session

BeforeHook = Callable[[Call], Json | Verdict | Awaitable[Json | Verdict | None] | None]
AfterHook = Callable[[Call, Result], Result | Awaitable[Result | None] | None]
Steps = Callable[[Call], Awaitable[Result]]
Executor = Callable[[Call, Steps], Awaitable[Result]]
"""`contained`, or an observer such as the audit, which wraps another executor."""


async def all_steps(call: Call) -> Result:
    """A task takes the same steps, with the queue between `permit` and `perform`."""
    await prepare(call)
    await permit(call)
    return await perform(call, call.session.locks[call.skill.lock])


def execute(call: Call, steps: Steps = all_steps) -> Awaitable[Result]:
    """Take a call through its steps, inside the runtime's audit and tracing. Only cancellation raises."""
    return call.session.runtime.executor(call, steps)


async def contained(call: Call, steps: Steps) -> Result:
    try:
        result = await steps(call)
    except (Exception, SystemExit) as error:
        return failure(error, call.name)
    return _masked(result) if result.is_error else result


async def for_model(call: Call) -> Result:
    """Execute a call, and make its result fit for a model to read."""
    result = await execute(call)
    if not (result.untrusted or is_long(result)):
        return result
    try:
        return await presented(result, call.session, bool(call.tool.output_schema), call.host.reads_resources)
    except ToolError as error:
        return failure(_withheld(call, error))


async def presented(result: Result, session: "Session", is_structured: bool, as_link: bool) -> Result:
    """Bound a result and fence it. Raises `ToolError` if the whole cannot be stored."""
    if is_long(result):
        result = await bounded(result, is_structured, session.records("result"), as_link)
    return fenced(result) if result.untrusted else result


async def prepare(call: Call) -> None:
    """Validate the arguments, and again after each hook, which may have changed them."""
    tool = call.tool
    call.arguments = tool.validator.accept(call.arguments)
    for hook in call.session.runtime.before:
        try:
            answer = await resolved(hook(call))
        except Exception as error:
            answer = deny(str(error) if isinstance(error, ToolError) else f"a hook failed with {error!r}")
        if isinstance(answer, Verdict):
            if answer.effect != "allow":
                raise refusal(call, deny(answer.reason))
        elif answer is not None:
            call.arguments = answer
        call.arguments = tool.validator.accept(to_data(call.arguments))
    if tool.parameters:
        call.arguments = to_data(tool.defaults) | call.arguments


async def perform(call: Call, lock: Lock) -> Result:
    """Schedule, run and mark a call that has been permitted."""
    session, tool = call.session, call.tool
    parent_turn = call.parent.turn if call.parent else None
    call.turn = turn = Turn(lock, tool.runs_alongside(call.arguments), parent_turn)
    is_free = turn.take()
    if parent_turn and not is_free and turn.could_deadlock(session.locks.nested_waits):
        async with parent_turn.aside():
            result = await _in_turn(call, turn, is_free)
    else:
        result = await _in_turn(call, turn, is_free)
    if tool.untrusted or tool.private or result.untrusted or result.private or call.saw_untrusted:
        result = await _mark(call, result)
    for hook in session.runtime.after:
        result = await _apply(hook, call, result)
    return result


async def _in_turn(call: Call, turn: Turn, is_free: bool) -> Result:
    try:
        if not is_free:
            await turn.wait(call.session.locks.nested_waits)
        if call.approval or not is_free:
            await confirm(call)
        return await run_handler(call, turn)
    finally:
        turn.end()


async def _mark(call: Call, result: Result) -> Result:
    tool, skill = call.tool, call.skill.name
    untrusted = result.untrusted or tool.holds(tool.untrusted, call.arguments)
    private = result.private or tool.holds(tool.private, call.arguments)
    marks = (Mark("untrusted", skill, _origin(call, result)),) if untrusted else ()
    call.new_marks += (*marks, *[Mark("private", skill)] * private)
    try:
        await call.session.runtime.state.add_marks(call.session.key, call.new_marks)
    except ToolError as error:
        if not call.task:  # A task's result is stored with its marks, which are added when it is read.
            raise _withheld(call, error) from None
    return result.replace(untrusted=untrusted or call.saw_untrusted, private=private)


def _withheld(call: Call, cause: ToolError) -> ToolError:
    return ToolError(f"{call.name} ran, but its result is withheld. {cause}")


def _origin(call: Call, result: Result) -> str:
    has_subject = call.tool.subject or "url" in call.arguments
    subjects = call.subjects() if has_subject and not result.origin else ()
    origin = result.origin or " ".join(each.text for each in subjects if not each.incidental)
    return " ".join(mask(origin).split())[:100] if origin else call.name


async def _apply(hook: AfterHook, call: Call, result: Result) -> Result:
    """A hook can rewrite a result and add marks. It cannot take marks away."""
    value = _snapshot(result.value)
    answer: Any = await resolved(hook(call, result))
    if isinstance(answer, Verdict):
        raise refusal(call, answer)
    answer = result if answer is None else answer
    changed = answer if isinstance(answer, Result) else to_result(call.tool, answer)
    # Whichever of the content and the value is left as it was would still show what the other has redacted.
    has_new_value, has_new_content = _snapshot(changed.value) != value, changed.content != result.content
    if has_new_value and not has_new_content:
        changed = changed.replace(content=[], structured=None)
    elif has_new_content and not has_new_value:
        changed = changed.replace(value=None, structured=None)
    elif changed is result:
        return result
    if changed.value is None and changed.structured is None:
        # Clients accept only an error without the structured content that a tool promises.
        is_error = changed.is_error or bool(call.tool.output_schema)
        changed = changed.replace(value=changed.text, is_error=is_error)
    else:
        changed = to_result(call.tool, changed)
    if changed.untrusted > result.untrusted or changed.private > result.private:
        changed = await _mark(call, changed)
    return changed.replace(
        untrusted=changed.untrusted or result.untrusted, private=changed.private or result.private
    )


def _snapshot(value: Any) -> Any:
    """What shows whether a hook has changed a value in place."""
    try:
        return to_data(value)
    except (TypeError, ValueError):
        return id(value)


def _masked(result: Result) -> Result:
    content = [
        replace(part, text=mask(part.text)) if isinstance(part, Text) else part for part in result.content
    ]
    structured, value = mask_data([result.structured, result.value])
    return result.replace(content=content, structured=structured, value=value)
