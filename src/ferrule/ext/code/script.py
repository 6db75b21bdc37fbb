"""Run one script, alternating between the interpreter and the calls until it ends or has to stop."""

import asyncio
import time
from contextlib import suppress
from datetime import timedelta

from ferrule.core.context import Context
from ferrule.core.errors import ToolError
from ferrule.core.masking import log
from ferrule.core.result import Result
from ferrule.ext.code import report
from ferrule.ext.code.calls import Calls
from ferrule.ext.code.checkpoint import (
    TO_START_AGAIN,
    CannotResume,
    Checkpoint,
    CheckpointStore,
    State,
    Summary,
)
from ferrule.ext.code.interpreter import Finished, Interpreter, Request, Suspended
from ferrule.ext.code.limits import ScriptLimits
from ferrule.ext.code.source import Source
from ferrule.ext.code.worker import ScriptError
from ferrule.runtime.dispatcher import running_call


class Script:
    """A Script runs once, as the handler of a call of `run_code`."""

    def __init__(
        self, ctx: Context, source: Source, interpreter: Interpreter, calls: Calls, limits: ScriptLimits
    ) -> None:
        dispatcher, self._call = running_call(ctx)
        self._source = source
        self._interpreter = interpreter
        self._calls = calls
        self._limits = limits
        self._checkpoints = CheckpointStore(dispatcher.pipeline.approvals, self._call, source.normalized())
        self._printed_earlier = ""
        self._has_started = False
        """This is true once the interpreter holds the script, whether new or restored."""

    async def run(self) -> Result | None:
        """Return the script's result, or None if it has nothing to show."""
        is_silent = False
        try:
            result = await self._start_or_resume()
            is_silent = result is None
            return result
        finally:
            # Taint is not tracked per value, so any output has the taint of all that the script has read.
            if not is_silent:
                self._call.record.nested_taint = self._calls.conversation.seen

    @property
    def _printed(self) -> str:
        return self._printed_earlier + self._interpreter.printed

    async def _start_or_resume(self) -> Result | None:
        try:
            checkpoint = await self._claim()
        except CannotResume as error:
            await self._calls.conversation.add_taint(error.summary.taint)
            return Result(f"{error}\n\n{error.summary.writes}".rstrip(), is_error=True)
        if checkpoint is None:
            return await self._run_in_time(dump=None)
        return await self._resume(checkpoint)

    async def _claim(self) -> Checkpoint | None:
        claiming = asyncio.create_task(self._checkpoints.claim())
        try:
            return await asyncio.shield(claiming)
        except asyncio.CancelledError:
            # The database makes the claim anyway, and one that nobody releases would block every retry.
            with suppress(ToolError):
                if await claiming:
                    await self._checkpoints.release()
            raise

    async def _resume(self, checkpoint: Checkpoint) -> Result | None:
        state = checkpoint.state
        calls = self._calls
        self._source = calls.source = Source(state.code)
        await calls.conversation.add_taint(checkpoint.summary.taint)
        calls.predates_untrusted_input = state.predates_untrusted_input
        calls.queued.extend(state.requests)
        calls.outcomes = state.outcomes
        calls.writes = list(state.writes)
        calls.media.extend(state.media)
        calls.conversation.script_state().update(state.script_state)
        self._printed_earlier = state.printed
        was_interrupted = True
        try:
            result = await self._run_in_time(state.dump)
            was_interrupted = False
        finally:
            await self._end_claim(was_interrupted, has_written=len(calls.writes) > len(state.writes))
        if checkpoint.may_be_from_another_conversation:
            return report.with_note(result, _resumed_note(checkpoint))
        return result

    async def _end_claim(self, was_interrupted: bool, has_written: bool) -> None:
        """Settle the checkpoint from which this run resumed. A newer checkpoint is left as it is."""
        try:
            if was_interrupted and has_written:  # The client has not seen a result, and may well retry.
                await self._checkpoints.save_summary(self._summary(), "it was cancelled while it ran")
            elif was_interrupted or not self._has_started:
                await self._checkpoints.release()
            else:
                await self._checkpoints.delete()
        except ToolError as error:
            log.warning("A script's checkpoint cannot be updated, so the same script will not run: %s", error)

    async def _run_in_time(self, dump: bytes | None) -> Result | None:
        running = asyncio.create_task(self._run_to_end(dump))
        try:
            await self._wait_for(running)
            return running.result()
        except ScriptError as error:
            problem = str(error)
        finally:
            # Everything is told to stop before the first `await`, which a second cancellation may interrupt.
            running.cancel()
            self._calls.cancel()
            self._interpreter.close()
            await asyncio.gather(running, return_exceptions=True)
            await self._calls.wait_cancelled()
            await self._interpreter.wait_closed()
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

    async def _run_to_end(self, dump: bytes | None) -> Result | None:
        calls = self._calls
        if dump is None:
            step = await self._interpreter.start(self._source)
        else:
            step = await self._interpreter.restore(self._source, dump)
        self._has_started = True
        while isinstance(step, Suspended):
            calls.queued.extend(step.requests)
            await calls.wait_for_any()
            if calls.unanswered:
                return await self._stop_for_approval()
            if not calls.outcomes:
                raise ScriptError("The script waits for something that will never happen.")
            step = await self._interpreter.resume(calls.take_outcomes())
        return await self._finish(step)

    async def _finish(self, step: Finished) -> Result | None:
        calls = self._calls
        await calls.wait_for_all()  # When one call in a `gather` fails, the others keep running.
        if step.never_awaited:
            request = step.never_awaited[0]
            raise ScriptError(f"{self._place(request)}{request.name} was never awaited, so it did not run.")
        if calls.unanswered:
            request, refusal = calls.unanswered[0]
            await self._save_summary("it had ended before one of its calls was approved")
            advice = "The script has ended, so make that call in a new one."
            raise ScriptError(f"{self._place(request)}{refusal.text}\n{advice}")
        return report.success(step.value, self._printed, list(calls.media))

    async def _stop_for_approval(self) -> Result:
        request, refusal = self._calls.unanswered[0]
        problem = f"{self._place(request)}{refusal.text}"
        try:
            await self._checkpoints.save(await self._state(), self._summary())
        except ToolError as error:
            await self._save_summary("its state could not be saved")
            # The result has no approval, since whoever answers one would repeat this call of `run_code`.
            advice = "Make the remaining calls in a new script."
            raise ScriptError(f"{problem}\nThe script cannot be saved. {error} {advice}") from None
        advice = "Give run_code the same code again, and the script resumes at this call. A changed script "
        advice += "starts from its first line."
        result = report.failure(f"{problem}\n{advice}", self._printed, self._calls.writes)
        result.refused = True
        result.error = refusal.error  # This holds the approval.
        return result

    async def _save_summary(self, problem: str) -> None:
        try:
            await self._checkpoints.save_summary(self._summary(), problem)
        except ToolError as error:
            log.warning("A stopped script cannot be recorded, so the same script would run again: %s", error)

    async def _state(self) -> State:
        calls = self._calls
        unanswered = [request for request, _ in calls.unanswered]
        return State(
            code=self._source.code,
            dump=await self._interpreter.dump(),
            requests=unanswered + list(calls.queued),
            outcomes=calls.outcomes,
            predates_untrusted_input=calls.predates_untrusted_input,
            writes=calls.writes,
            printed=self._printed,
            media=list(calls.media),
            script_state=calls.conversation.script_state(),
        )

    def _summary(self) -> Summary:
        writes = self._calls.writes
        return Summary(report.describe_writes(writes) if writes else "", self._calls.conversation.seen)

    def _place(self, request: Request) -> str:
        return report.at_line(self._source.line(request.span))


def _resumed_note(checkpoint: Checkpoint) -> str:
    """Tell a model that may not have seen a script stop that this was not a whole run of it."""
    age = timedelta(seconds=round(max(0, time.time() - checkpoint.saved_at)))
    note = (
        f"This script had stopped for an approval {age} ago, perhaps in an earlier conversation. It resumed "
        f"at that call. The calls before it did not run again, so their values are that old. {TO_START_AGAIN}"
    )
    if checkpoint.summary.writes:
        return f"{note}\nBefore it stopped: {checkpoint.summary.writes}"
    return note
