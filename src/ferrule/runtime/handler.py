"""This module runs a tool's handler, and returns a result by the timeout whatever the handler does."""

import asyncio
import math
from collections.abc import Callable
from functools import partial
from inspect import isawaitable

from ferrule.core.errors import ToolError
from ferrule.core.render import to_result
from ferrule.core.result import Result
from ferrule.core.skill import Skill
from ferrule.runtime.call import Call
from ferrule.runtime.context import CallContext
from ferrule.runtime.errors import error_result
from ferrule.runtime.slot import WIND_DOWN_SECONDS, Slot
from ferrule.system.tasks import ARE_TASKS_EAGER, resolve_future, start_task
from ferrule.system.threads import in_thread
from ferrule.system.ticker import TICK_SECONDS, Ticker

IDLE_CHECK_SECONDS = 0.25


class HandlerRunner:
    """A HandlerRunner gives each handler a task of its own, and keeps track of those that still run."""

    def __init__(self, new_context: Callable[[Call], CallContext]) -> None:
        self._new_context = new_context
        self.has_abandoned_calls = False
        """This is true once a handler was cancelled or timed out, so its thread or process may still run."""
        self._loop = asyncio.get_running_loop()
        self._ticker = Ticker()
        self._running: dict[asyncio.Future[Result], Skill] = {}

    async def run(self, call: Call, slot: Slot) -> Result:
        """Wait for the handler no longer than its timeout, even if it ignores being cancelled."""
        context = self._new_context(call)
        handler = start_task(_invoke(call, context), self._loop)
        if handler.done():
            result = _result_of(handler, call)
        else:
            result = await self._supervise(handler, call, context, slot)
        if context.held_notifications_task and not context.held_notifications_task.done():
            await asyncio.wait([context.held_notifications_task])  # Notifications come before the result.
        return result

    async def wait_until_idle(self, skill: Skill, seconds: float) -> None:
        """Wait, for at most some seconds, until no handler of a skill or of any view of it is running."""
        deadline = self._loop.time() + seconds
        idle_checks = 0
        # One check is not enough, since it may fall between two calls that run one at a time.
        while idle_checks < 2 and self._loop.time() < deadline:
            await asyncio.sleep(IDLE_CHECK_SECONDS)
            if any(owner.base is skill.base for owner in self._running.values()):
                idle_checks = 0
            else:
                idle_checks += 1

    async def finish(self, skill: Skill, seconds: float) -> None:
        """Give a skill's running handlers some time to end, and then cancel them."""
        current = asyncio.current_task()
        handlers = [task for task, owner in self._running.items() if owner is skill and task is not current]
        if handlers:
            _, late_handlers = await asyncio.wait(handlers, timeout=seconds)
            for handler in late_handlers:
                handler.cancel()

    async def cancel_all(self, seconds: float) -> None:
        """Cancel every running handler, and give them some time to clean up."""
        for handler in self._running:
            handler.cancel()
        if self._running:
            await asyncio.wait(self._running, timeout=seconds)

    async def _supervise(
        self, handler: asyncio.Task[Result], call: Call, context: CallContext, slot: Slot
    ) -> Result:
        self._running[handler] = call.skill
        try:
            if not ARE_TASKS_EAGER:
                await asyncio.sleep(0)  # The handler takes its first step, which may be its last.
            if handler.done() or await self._ends_in_time(handler, call.tool.timeout, slot):
                return _result_of(handler, call)
            return error_result(_timeout_error(call))
        finally:
            if handler.done():
                del self._running[handler]
            else:
                handler.add_done_callback(self._running.pop)
                self._abandon(handler, call, context, slot)

    async def _ends_in_time(self, handler: asyncio.Task[Result], timeout: float | None, slot: Slot) -> bool:
        allowed_seconds = timeout or math.inf
        deadline = slot.clock() + allowed_seconds
        if allowed_seconds > 2 * TICK_SECONDS:
            # Most handlers end within a tick, and so never need a timer of their own.
            waiter = self._loop.create_future()
            wake = partial(resolve_future, waiter)
            handler.add_done_callback(wake)
            self._ticker.start(waiter, wake, None)
            try:
                await waiter
            finally:
                self._ticker.cancel(waiter)
        while not handler.done():
            remaining = deadline - slot.clock()  # The clock stands still while the call waits for a person.
            if remaining <= 0:
                return False
            await asyncio.wait([handler], timeout=max(remaining, 0.01) if timeout else None)
        return True

    def _abandon(self, handler: asyncio.Task[Result], call: Call, context: CallContext, slot: Slot) -> None:
        self.has_abandoned_calls = True
        context.cancelled = True
        slot.hold_until_done(handler)
        if call.tool.blocking:
            # The task stands for a thread, which cannot be stopped and only notices `cancelled`.
            self._loop.call_later(WIND_DOWN_SECONDS, handler.cancel)
        else:
            handler.cancel()


async def _invoke(call: Call, context: CallContext) -> Result:
    tool = call.tool
    try:
        if context.cancelled:  # On Python 3.11 a call can be given up before its task has begun.
            raise asyncio.CancelledError
        if tool.blocking or call.is_large:
            # An async function only converts its arguments in the thread, and then runs on the loop.
            value = await in_thread(tool.handler, call.arguments, context)
            if isawaitable(value):
                value = await value
        else:
            value = await tool.handler(call.arguments, context)
        if call.is_large:
            return await in_thread(to_result, tool, value)
        return to_result(tool, value)
    except BaseException as error:
        is_our_cancellation = context.cancelled and isinstance(error, asyncio.CancelledError)
        is_interrupt = isinstance(error, KeyboardInterrupt) and not tool.blocking
        if is_our_cancellation or is_interrupt or isinstance(error, GeneratorExit):
            raise
        return error_result(error, tool.name)


def _result_of(handler: asyncio.Task[Result], call: Call) -> Result:
    if handler.cancelled():
        return error_result(ToolError(f"{call.name} was stopped."))
    return handler.result()


def _timeout_error(call: Call) -> ToolError:
    message = f"{call.name} timed out after {call.tool.timeout:g} s."
    if call.tool.blocking:
        message += " Its thread may still be running."
    return ToolError(message)
