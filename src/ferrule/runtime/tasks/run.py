"""One run of a task, through the steps of the pipeline that come after approval."""

import asyncio
import os
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

from ferrule.core.data import Json
from ferrule.core.errors import NotFound, ToolError, Unanswered
from ferrule.core.result import Result
from ferrule.runtime.call import Call
from ferrule.runtime.database import patiently
from ferrule.runtime.host import RemoteHost
from ferrule.runtime.pipeline import execute, failure
from ferrule.runtime.taint import Marks
from ferrule.runtime.tasks.stored import Job, Outcome
from ferrule.runtime.threads import settle

if TYPE_CHECKING:
    from ferrule.runtime.runtime import Runtime

QUESTION_SECONDS = 3600


class Run(RemoteHost):
    """It is also its call's host: progress and questions wait here to be stored, for the client to poll."""

    def __init__(self, runtime: "Runtime", id: str, job: Job, is_repeat: bool) -> None:
        self.id = id
        self.progress_text = ""
        self.questions: Json = {}
        self._runtime, self._job, self._is_repeat = runtime, job, is_repeat
        self._answers: dict[str, asyncio.Future[Json]] = {}

    async def outcome(self) -> Outcome:
        job, state = self._job, self._runtime.state
        session = self._runtime.session(caller=job.caller, id=job.conversation)
        try:
            call = session.begin(job.tool, job.arguments, self)
        except NotFound as error:
            return _outcome(failure(error), job.marks, crashed=True)
        call.task, call.verdict, call.marks = self.id, job.verdict, job.marks
        if self._is_repeat and not call.tool.idempotent:
            return _outcome(self._interrupted(call), job.marks, crashed=True)
        # A state in memory has lost these if the process has restarted.
        await patiently(state.add_marks, session.key, job.marks)
        with self._in_trace():
            result = await execute(call)
        crashed = result.error is not None and not isinstance(result.error, ToolError)
        return _outcome(result, await patiently(session.marks) + call.new_marks, crashed)

    def _interrupted(self, call: Call) -> Result:
        problem = "its process stopped. It may have done some of its work, so it was not run again"
        result = failure(ToolError(f"{call.name} was interrupted: {problem}."))
        if self._runtime.audit:
            self._runtime.audit.record(call, result)
        return result

    def _in_trace(self) -> AbstractContextManager[None]:
        if not self._runtime.is_traced:
            return nullcontext()
        from ferrule.runtime.spans import continuing

        return continuing(self._job.trace)

    @property
    def capabilities(self) -> Json:
        return self._job.capabilities

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        count = f"{done:.10g}" if total is None else f"{done:.10g}/{total:.10g}"
        self.progress_text = f"{count}: {message[:1000]}" if message else count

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


def _outcome(result: Result, marks: Marks, crashed: bool) -> Outcome:
    content, structured = result.content, result.structured
    return Outcome(content, structured, result.meta, result.is_error, result.untrusted, marks, crashed)
