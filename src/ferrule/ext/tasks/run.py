"""Run one task, through the steps of the pipeline that come after approval."""

import asyncio
import logging
import os
import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext

from msgspec.structs import replace

from ferrule.core.context import LogLevel
from ferrule.core.data import Json, without_surrogates
from ferrule.core.errors import ToolError, Unanswered
from ferrule.core.masking import log
from ferrule.core.result import Result
from ferrule.core.taint import Taint
from ferrule.ext.tasks.stored import Job, Outcome, created_at
from ferrule.mcp.protocol.messages import LogLine
from ferrule.mcp.protocol.trace import is_tracing_on
from ferrule.mcp.server.callbacks import McpCallbacks
from ferrule.policy.taint import merge_taint
from ferrule.runtime.conversation import Conversation
from ferrule.runtime.errors import error_result
from ferrule.runtime.locks import Lock
from ferrule.runtime.runtime import BaseRuntime
from ferrule.runtime.store.database import retry_until_available
from ferrule.system.tasks import resolve_future

QUESTION_SECONDS = 3600
MAX_LINES = 100
MAX_TEXT = 1000
_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "notice": logging.INFO, "warning": logging.WARNING}


class TaskLock:
    """A TaskLock is a lock across processes. If the database is down it waits, so that no task fails.

    The queue already puts tasks in order. The lock also holds the next task back until a cancelled one has
    stopped, and makes a task that paused for a question wait for the one that started meanwhile.
    """

    def __init__(self, lock: Lock) -> None:
        self._lock = lock

    def acquire_nowait(self, shared: bool) -> bool:
        return self._lock.acquire_nowait(shared)

    async def acquire(self, shared: bool) -> None:
        await retry_until_available(self._lock.acquire, shared)

    def release(self) -> None:
        self._lock.release()


class TaskConversation(Conversation):
    """A TaskConversation is a task's view of its conversation. If the database is down, it waits.

    The taint that the task adds stays with the task, and passes to a conversation that reads the task.
    """

    seen_taint: Taint = ()

    async def taint(self) -> Taint:
        stored = await retry_until_available(super().taint)
        self.seen_taint = merge_taint(self.seen_taint, stored)
        return self.seen_taint

    async def add_taint(self, taint: Taint) -> None:
        self.seen_taint = merge_taint(self.seen_taint, taint)

    async def forget(self) -> None:
        self.seen_taint = ()
        await retry_until_available(super().forget)


class Run(McpCallbacks):
    """A Run is one attempt to run a task.

    It also serves as its call's client callbacks. It holds the tool's progress, log and questions, which the
    `TaskWorker` stores for the client to poll.
    """

    def __init__(self, runtime: BaseRuntime, id: str, job: Job, is_repeat: bool, lock: Lock | None) -> None:
        self.id = id
        self.progress_text = ""
        self.lines: deque[LogLine] = deque(maxlen=MAX_LINES)
        self.questions: Json = {}
        self.holds_up_queue = job.order_key is not None
        # Stored tasks do not say whether their conversation is ordered, but every named one is.
        is_ordered = bool(job.conversation)
        self.conversation = TaskConversation(runtime.store, job.caller, job.conversation, is_ordered)
        self._runtime = runtime
        self._job = job
        self._is_repeat = is_repeat
        self._lock = lock
        self._answers: dict[str, asyncio.Future[Json]] = {}

    async def outcome(self) -> Outcome:
        job, dispatcher = self._job, self._runtime.dispatcher
        call, error = dispatcher.route(job.tool, job.arguments, self.conversation, self)
        call = replace(call, lock=self._lock)  # Ordinary calls never wait for a task.
        call.record.notes["task"] = self.id
        if not error and time.time() > created_at(self.id) + call.tool.task_ttl:
            return self._outcome(error_result(ToolError("The task expired in the queue.")), crashed=True)
        if not error and self._is_repeat and not call.tool.idempotent:
            problem = "its process stopped. It may have done some of its work, so it was not run again"
            error = ToolError(f"{call.name} was interrupted: {problem}.")
        if error:
            return self._outcome(await dispatcher.report(call, error), crashed=True)
        await self.conversation.add_taint(job.taint)  # After a restart, a store in memory has lost this.
        with self._in_trace():
            result = await dispatcher.resume(call, job)
        crashed = result.error is not None and not isinstance(result.error, ToolError)
        return self._outcome(result, crashed)

    def _outcome(self, result: Result, crashed: bool) -> Outcome:
        return Outcome(
            result.content,
            result.structured,
            result.meta,
            result.is_error,
            result.untrusted,
            taint=merge_taint(self._job.taint, self.conversation.seen_taint),
            crashed=crashed,
            log=list(self.lines),
        )

    def _in_trace(self) -> AbstractContextManager[None]:
        if not is_tracing_on():
            return nullcontext()
        from ferrule.ext.tracing import continue_trace

        return continue_trace(self._job.trace)

    @property
    def capabilities(self) -> Json:
        return self._job.capabilities

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        count = f"{done:.10g}" if total is None else f"{done:.10g}/{total:.10g}"
        self.progress_text = f"{count}: {_storable(message)}" if message else count

    def log(self, message: str, level: LogLevel) -> None:
        log.log(_LEVELS.get(level, logging.ERROR), "Task of %s: %s", self._job.tool, message)
        number = self.lines[-1].number + 1 if self.lines else 1
        self.lines.append(LogLine(number, level, _storable(message)))

    async def send_request(self, method: str, params: Json, key: str | None) -> Json:
        key = f"{key or 'question'}-{os.urandom(8).hex()}"  # A task never uses a key twice.
        self.questions[key] = {"method": method, "params": params}
        self._answers[key] = asyncio.get_running_loop().create_future()
        try:
            return await asyncio.wait_for(self._answers[key], QUESTION_SECONDS)
        except TimeoutError:
            raise Unanswered("The question was not answered in time.") from None
        finally:
            del self.questions[key], self._answers[key]

    def take_answers(self, answers: Json) -> None:
        for key in answers.keys() & self._answers.keys():
            resolve_future(self._answers[key], answers[key])


def _storable(text: str) -> str:
    return without_surrogates(text[:MAX_TEXT])
