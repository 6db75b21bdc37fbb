"""One run of a task, through the steps of the pipeline that come after approval."""

import asyncio
import logging
import os
import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from ferrule.core.context import LogLevel
from ferrule.core.data import Json, without_surrogates
from ferrule.core.errors import NotFound, ToolError, Unanswered
from ferrule.core.masking import log
from ferrule.core.result import Result
from ferrule.ext.tasks.stored import Job, Line, Outcome, created_at
from ferrule.policy.taint import Marks
from ferrule.runtime.approvals import check_not_denied
from ferrule.runtime.call import Call
from ferrule.runtime.callbacks import RemoteHost
from ferrule.runtime.handler import failure
from ferrule.runtime.pipeline import execute, perform
from ferrule.runtime.scheduler import Lock
from ferrule.runtime.store.database import patiently
from ferrule.system.threads import settle

if TYPE_CHECKING:
    from ferrule.runtime.runtime import Runtime

QUESTION_SECONDS = 3600
MAX_LINES = 100
MAX_TEXT = 1000
_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "notice": logging.INFO, "warning": logging.WARNING}


class TaskLock:
    """A lock across processes that waits out the database's absence, so that no task fails of it.

    The queue puts tasks in order. This keeps the next one out until a cancelled one has stopped, and
    gives its turn back to a task that stood aside for a question.
    """

    def __init__(self, lock: Lock) -> None:
        self._lock = lock

    def take(self, shared: bool) -> bool:
        return self._lock.take(shared)

    async def wait(self, shared: bool) -> None:
        await patiently(self._lock.wait, shared)

    def release(self) -> None:
        self._lock.release()


class Run(RemoteHost):
    """It is also its call's host: what the tool reports and asks waits here to be stored and polled."""

    def __init__(self, runtime: "Runtime", id: str, job: Job, is_repeat: bool, lock: Lock) -> None:
        self.id = id
        self.progress_text = ""
        self.lines: deque[Line] = deque(maxlen=MAX_LINES)
        self.questions: Json = {}
        self.holds_up_queue = job.turn is not None
        self._runtime, self._job, self._is_repeat, self._lock = runtime, job, is_repeat, lock
        self._answers: dict[str, asyncio.Future[Json]] = {}

    async def outcome(self) -> Outcome:
        job, state = self._job, self._runtime.state
        session = self._runtime.session(caller=job.caller, id=job.conversation)
        try:
            call = session.begin(job.tool, job.arguments, self)
        except NotFound as error:
            return self._outcome(failure(error), job.marks, crashed=True)
        call.task, call.verdict, call.marks = self.id, job.verdict, job.marks
        if time.time() > created_at(self.id) + call.tool.task_ttl:
            return self._outcome(failure(ToolError("It expired in the queue.")), job.marks, crashed=True)
        if self._is_repeat and not call.tool.idempotent:
            return self._outcome(self._interrupted(call), job.marks, crashed=True)
        # A state in memory has lost these if the process has restarted.
        await patiently(state.add_marks, session.key, job.marks)
        with self._in_trace():
            result = await execute(call, self._steps)
        crashed = result.error is not None and not isinstance(result.error, ToolError)
        return self._outcome(result, await patiently(session.marks) + call.new_marks, crashed)

    async def _steps(self, call: Call) -> Result:
        check_not_denied(call)
        return await perform(call, self._lock)

    def _outcome(self, result: Result, marks: Marks, crashed: bool) -> Outcome:
        parts = result.content, result.structured, result.meta, result.is_error, result.untrusted
        return Outcome(*parts, marks, crashed, [*self.lines])

    def _interrupted(self, call: Call) -> Result:
        problem = "its process stopped. It may have done some of its work, so it was not run again"
        result = failure(ToolError(f"{call.name} was interrupted: {problem}."))
        if self._runtime.audit:
            self._runtime.audit.record(call, result)
        return result

    def _in_trace(self) -> AbstractContextManager[None]:
        if not self._runtime.is_traced:
            return nullcontext()
        from ferrule.ext.tracing import continuing

        return continuing(self._job.trace)

    @property
    def capabilities(self) -> Json:
        return self._job.capabilities

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        count = f"{done:.10g}" if total is None else f"{done:.10g}/{total:.10g}"
        self.progress_text = f"{count}: {_storable(message)}" if message else count

    def log(self, message: str, level: LogLevel) -> None:
        log.log(_LEVELS.get(level, logging.ERROR), "Task of %s: %s", self._job.tool, message)
        self.lines.append(Line(self.lines[-1].number + 1 if self.lines else 1, level, _storable(message)))

    async def put(self, method: str, params: Json, key: str | None) -> Json:
        key = f"{key or 'question'}-{os.urandom(8).hex()}"  # A task never uses a key twice.
        self.questions[key] = {"method": method, "params": params}
        self._answers[key] = asyncio.get_running_loop().create_future()
        try:
            return await asyncio.wait_for(self._answers[key], QUESTION_SECONDS)
        except TimeoutError:
            raise Unanswered("The question was not answered in time.") from None
        finally:
            del self.questions[key], self._answers[key]

    def take(self, answers: Json) -> None:
        for key in answers.keys() & self._answers.keys():
            settle(self._answers[key], answers[key])


def _storable(text: str) -> str:
    return without_surrogates(text[:MAX_TEXT])
