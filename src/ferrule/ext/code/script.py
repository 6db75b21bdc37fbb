"""Run one script, alternating between the interpreter and the calls until it ends or has to stop."""

import asyncio

from ferrule.core.context import Context
from ferrule.core.errors import ToolError
from ferrule.core.result import Result
from ferrule.ext.code import checkpoint, report
from ferrule.ext.code.calls import Calls
from ferrule.ext.code.interpreter import Finished, Interpreter, Request, Waiting
from ferrule.ext.code.limits import ScriptLimits
from ferrule.ext.code.source import Source
from ferrule.ext.code.worker import ScriptError
from ferrule.runtime.dispatcher import running_call


class Script:
    """A Script runs once, as the handler of a call of `run_code`."""

    def __init__(
        self, ctx: Context, source: Source, interpreter: Interpreter, calls: Calls, limits: ScriptLimits
    ) -> None:
        self._ctx = ctx
        _, self._call = running_call(ctx)
        self._source = source
        self._interpreter = interpreter
        self._calls = calls
        self._limits = limits
        self._printed_earlier = ""

    async def run(self) -> Result | None:
        """Return the script's result, or None if it has nothing to show."""
        is_silent = False
        try:
            result = await self._run_in_time()
            is_silent = result is None
            return result
        finally:
            # Taint is not tracked per value, so any output has the taint marks of all that was read.
            if not is_silent:
                self._call.record.nested_taint = self._calls.conversation.seen

    @property
    def _printed(self) -> str:
        return self._printed_earlier + self._interpreter.printed

    async def _run_in_time(self) -> Result | None:
        running = asyncio.create_task(self._run_to_end())
        try:
            await self._wait_for(running)
            return running.result()
        except ScriptError as error:
            problem = str(error)
        finally:
            running.cancel()
            closing = self._interpreter.close()
            await asyncio.gather(running, self._calls.cancel(), closing, return_exceptions=True)
        line = self._source.line(self._interpreter.last_span)
        if line and not problem.startswith("Line "):  # Not every limit comes with a traceback.
            problem += f"\nIts last call was on line {line}."
        return report.failure(problem, self._printed, self._calls.writes)

    async def _wait_for(self, running: asyncio.Task[Result | None]) -> None:
        assert self._call.slot
        clock = self._call.slot.clock  # This clock pauses while a call waits for a person.
        deadline = clock() + self._limits.seconds
        while not running.done():
            remaining = deadline - clock()
            if remaining <= 0:
                oldest = next(iter(self._calls.running.values()), None)
                place = self._place(oldest) if oldest else ""
                raise ScriptError(f"{place}The script timed out after {self._limits.seconds:g} s.")
            await asyncio.wait([running], timeout=max(remaining, 0.01))

    async def _run_to_end(self) -> Result | None:
        calls = self._calls
        step = await self._begin()
        while isinstance(step, Waiting):
            calls.queued.extend(step.requests)
            await calls.wait_for_any()
            if calls.unanswered:
                return await self._stop_for_approval()
            if not calls.outcomes:
                raise ScriptError("The script waits for something that will never happen.")
            outcomes, calls.outcomes = calls.outcomes, {}
            step = await self._interpreter.resume(outcomes)
        return await self._finish(step)

    async def _begin(self) -> Waiting | Finished:
        saved = await checkpoint.take(self._ctx, self._source.code)
        if saved is None:
            return await self._interpreter.start(self._source.code)
        calls = self._calls
        await calls.conversation.add_taint(saved.seen)
        calls.was_written_clean = saved.was_written_clean
        calls.queued.extend(saved.requests)
        calls.outcomes = saved.outcomes
        calls.writes = saved.writes
        calls.media.extend(saved.media)
        self._printed_earlier = saved.printed
        return await self._interpreter.restore(saved.dump)

    async def _finish(self, step: Finished) -> Result | None:
        calls = self._calls
        await calls.wait_for_all()  # When one call in a `gather` fails, the others keep running.
        for request in step.never_awaited:
            raise ScriptError(f"{self._place(request)}{request.name} was never awaited, so it did not run.")
        for request, refusal in calls.unanswered:
            advice = "The script has ended, so make that call in a new one."
            raise ScriptError(f"{self._place(request)}{refusal.text}\n{advice}")
        return report.success(step.value, self._printed, list(calls.media))

    async def _stop_for_approval(self) -> Result:
        request, refusal = self._calls.unanswered[0]
        problem = f"{self._place(request)}{refusal.text}"
        try:
            await checkpoint.save(self._ctx, self._source.code, await self._checkpoint())
        except ToolError as error:
            # The approval is not passed on, since whoever answers it would make the same call again.
            raise ScriptError(
                f"{problem}\nThe script cannot be kept, so it would start again. {error}"
            ) from None
        advice = (
            "Give run_code exactly the same code again in this conversation, and it goes on from this call. "
            "If the server has restarted since, leave out the calls that have already run."
        )
        result = report.failure(f"{problem}\n{advice}", self._printed, self._calls.writes)
        result.refused = True
        result.error = refusal.error  # This holds the approval.
        return result

    async def _checkpoint(self) -> checkpoint.Checkpoint:
        calls = self._calls
        return checkpoint.Checkpoint(
            dump=await self._interpreter.dump(),
            requests=[*(request for request, _ in calls.unanswered), *calls.queued],
            outcomes=calls.outcomes,
            seen=calls.conversation.seen,
            was_written_clean=calls.was_written_clean,
            writes=calls.writes,
            printed=self._printed,
            media=list(calls.media),
        )

    def _place(self, request: Request) -> str:
        return report.at_line(self._source.line(request.span))
