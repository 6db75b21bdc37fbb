"""Running a tool's handler, so that whatever it does becomes a result, and on time."""

import asyncio
from functools import partial
from inspect import isawaitable

from ferrule.core.context import Context
from ferrule.core.errors import Refused, ToolError
from ferrule.core.masking import log, mask
from ferrule.core.render import to_result
from ferrule.core.result import Result
from ferrule.runtime.call import Call
from ferrule.runtime.scheduler import LINGER_SECONDS, Turn
from ferrule.system.eager import Started
from ferrule.system.threads import in_thread, settle

_CONTEXT_NAMES = ", ".join(name for name in dir(Context) if not name.startswith("_"))


async def run_handler(call: Call, turn: Turn) -> Result:
    """Wait for the handler no longer than its timeout, even if it ignores being cancelled."""
    handler = call.session.runtime.starter.start(_attempt(call))
    if not isinstance(handler, Started):
        return handler
    running, limit = call.session.runtime.running, call.tool.timeout
    running[handler] = call.skill
    handler.add_done_callback(running.pop)
    deadline = limit and turn.clock() + limit
    try:
        while not handler.done():
            left = deadline and deadline - turn.clock()
            if left is not None and left <= 0:
                hung = " Its thread may still be running." if call.tool.blocking else ""
                return failure(ToolError(f"{call.name} timed out after {limit:g} s.{hung}"))
            await _done_within(handler, left and max(left, 0.01))
        return failure(ToolError(f"{call.name} was stopped.")) if handler.cancelled() else handler.result()
    finally:
        if not handler.done():
            call.cancelled = call.session.runtime.has_cut_calls = True
            turn.linger(handler)
            # A blocking handler stands for its thread, which only notices `cancelled`.
            if call.tool.blocking:
                handler.get_loop().call_later(LINGER_SECONDS, handler.cancel)
            else:
                handler.cancel()


def failure(error: BaseException, name: str = "") -> Result:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ToolError):
        text = str(error)
    else:
        log.error("%s failed", name, exc_info=error)
        text = f"{name} failed: {type(error).__name__}: {error}"
        if isinstance(error, AttributeError) and isinstance(error.obj, Call):
            text = f"{name} failed: a Context has no {error.name!r}. It has {_CONTEXT_NAMES}."
    result = Result(mask(text), is_error=True)
    result.value, result.error, result.refused = result.text, error, isinstance(error, Refused)
    return result


async def _attempt(call: Call) -> Result:
    tool = call.tool
    try:
        if tool.blocking:
            value = await in_thread(tool.handler, call.arguments, call)
            value = await value if isawaitable(value) else value
        else:
            value = await tool.handler(call.arguments, call)
        return to_result(tool, value)
    except BaseException as error:
        is_interrupt = isinstance(error, GeneratorExit) or (
            isinstance(error, KeyboardInterrupt) and not tool.blocking
        )
        if is_interrupt or (call.cancelled and isinstance(error, asyncio.CancelledError)):
            raise
        return failure(error, tool.name)


async def _done_within(handler: Started[Result], seconds: float | None) -> None:
    """A lighter `asyncio.wait`, for one task."""
    woken = handler.get_loop().create_future()
    wake = partial(settle, woken)
    timer = seconds and handler.get_loop().call_later(seconds, wake, None)
    handler.add_done_callback(wake)
    try:
        await woken
    finally:
        handler.remove_done_callback(wake)
        if timer:
            timer.cancel()
