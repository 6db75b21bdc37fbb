"""Define `TaskQueue`, which queues a runtime's tasks and reads them for their callers."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext, suppress
from functools import partial
from weakref import WeakValueDictionary

from msgspec.structs import asdict

from ferrule.core.data import LARGE_BYTES, Json, digest, to_text
from ferrule.core.errors import NotFound, Refused, ToolError
from ferrule.core.result import Result
from ferrule.ext.tasks.engine import Engine, call_engine
from ferrule.ext.tasks.folder import FolderClaim
from ferrule.ext.tasks.stored import ID, Job, Task, identities_digest, new_id
from ferrule.ext.tasks.table import TaskTable, waiting_queue
from ferrule.ext.tasks.worker import TaskWorker, repeat
from ferrule.mcp.protocol.trace import trace_meta
from ferrule.runtime.bounds import for_model
from ferrule.runtime.call import Call
from ferrule.runtime.errors import HIDES_EXCEPTIONS
from ferrule.runtime.pipeline import validate
from ferrule.runtime.runtime import BaseRuntime
from ferrule.runtime.session import Session
from ferrule.runtime.store.database import Database, Unavailable, retry_until_available
from ferrule.runtime.store.sql import SqlStore
from ferrule.runtime.store.sqlite import Sqlite
from ferrule.system.threads import in_thread

FORGET_POLLS_SECONDS = 60
DRAIN_SECONDS = 10
CONFIRM_SECONDS = 5
MAX_UNFINISHED = 10_000
MAX_UNFINISHED_CHARACTERS = 256_000_000


class TaskQueue:
    """A TaskQueue stores the approved calls of an open runtime. With `run_tasks`, its worker runs them."""

    def __init__(
        self, runtime: BaseRuntime, run_tasks: bool, address: str = "", sources: Sequence[str] = ()
    ) -> None:
        self._run_tasks = run_tasks
        self._address = address
        self._sources = sources
        self._claim: FolderClaim | None = None
        self._confirming: set[asyncio.Task[None]] = set()
        self._runtime = runtime
        self._admission_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._stack = AsyncExitStack()
        self._drain_seconds = 0
        self._last_shown: dict[tuple[str, str], str] = {}
        """This maps a conversation and a running task to a digest of what the last poll showed."""

    async def open(self) -> None:
        runtime = self._runtime
        async with AsyncExitStack() as stack:
            database: Database
            if isinstance(runtime.store, SqlStore):
                database = runtime.store.database
            else:
                self._claim = FolderClaim(runtime.root, runtime.skills, self._address, self._sources)
                stack.callback(self._claim.release)
                database = Sqlite(self._claim.folder)
                await database.open()
                stack.push_async_callback(database.close)
            self._database = database
            self._table = TaskTable(database)
            self._worker = TaskWorker(runtime, database, self._run_tasks)
            self._engine = await in_thread(Engine, database, self._worker.run_job, self._worker.wake)
            stack.push_async_callback(self._close_engine)
            self._worker.start(self._engine)
            forgetting = asyncio.create_task(repeat(self._forget_polls, FORGET_POLLS_SECONDS))
            stack.callback(forgetting.cancel)
            self._stack = stack.pop_all()

    def stop(self) -> None:
        """Start no more tasks, and let the next server take over while this one finishes."""
        self._worker.take_no_more()
        if self._claim:
            self._claim.release()

    async def close(self, drain: bool = False) -> None:
        """Interrupt the tasks that are still running. With `drain`, first give them a moment to finish."""
        self.stop()
        self._drain_seconds = DRAIN_SECONDS if drain and self._worker.is_busy else 0
        await self._stack.aclose()

    async def _close_engine(self) -> None:
        closing = asyncio.create_task(in_thread(self._engine.close, self._drain_seconds))
        await asyncio.wait([closing], timeout=self._drain_seconds + 1)
        with suppress(Unavailable):  # DBOS would wait long for threads that are waiting for the database.
            if not closing.done():
                await self._database.query("SELECT 1")
            await closing
        self._worker.cancel()
        for task in (closing, *self._confirming):
            task.cancel()

    async def submit(self, call: Call, capabilities: Json) -> Result:
        """Authorize a call and queue it. Return an error result, or a result whose value is the `Task`."""
        return await self._runtime.dispatcher.submit(call, partial(self._admit, capabilities))

    async def _admit(self, capabilities: Json, call: Call) -> Result:
        call = await validate(call)
        approved = await self._runtime.dispatcher.pipeline.authorize(call)
        order_key = None
        if call.lock and not call.is_concurrency_safe():
            order_key = digest([call.conversation.key, call.skill.lock])
        job = Job(
            **asdict(approved),
            capabilities=capabilities,
            trace=trace_meta(),
            order_key=order_key,
            hides_exceptions=HIDES_EXCEPTIONS.get(),
        )
        async with self._admission_lock(order_key):
            task = Task(new_id(call.name), call.caller.id, call.tool.task_ttl)
            task.identities = identities_digest(call.caller)
            await self._store(task, job, waiting_queue(call.skill, is_ordered=order_key is not None))
        call.record.notes["task"] = task.id
        return Result(value=task)

    def _admission_lock(self, order_key: str | None) -> AbstractAsyncContextManager[object]:
        """Return a lock under which ordered tasks are stored in the order of their arrival."""
        if order_key is None:
            return nullcontext()
        return self._admission_locks.setdefault(order_key, asyncio.Lock())

    async def _store(self, task: Task, job: Job, queue: str) -> None:
        """Store a task in two steps, since a write that seems to have failed may yet take effect.

        If the first fails, the call is refused and its draft never runs. Once that has succeeded, the call is
        accepted, and the second is tried until it succeeds.
        """
        encoded_job = to_text(job)
        await self._check_caller_limits(task.caller, len(encoded_job))
        await call_engine(self._engine.store_draft, task, job, encoded_job)
        confirming = asyncio.create_task(retry_until_available(self._table.confirm, task.id, queue))
        self._confirming.add(confirming)
        confirming.add_done_callback(self._confirming.discard)
        confirming.add_done_callback(lambda _: self._worker.wake())
        await asyncio.wait([confirming], timeout=CONFIRM_SECONDS)

    async def _check_caller_limits(self, caller: str, size: int) -> None:
        is_full = await self._table.unfinished_count(caller) >= MAX_UNFINISHED
        if size > LARGE_BYTES and not is_full:  # Only the count limits small tasks.
            is_full = size + await self._table.unfinished_characters(caller) > MAX_UNFINISHED_CHARACTERS
        if is_full:
            raise ToolError("You have too many unfinished tasks. Wait for some to end, or cancel them.")

    async def find(self, session: Session, id: str, with_outcome: bool = False) -> Task:
        """Return a caller's task. Raises the same `NotFound` for another caller's as for an unknown one."""
        if ID.fullmatch(id):
            for task in await call_engine(self._engine.read, [id], with_outcome):
                if task.caller == session.caller.id and not task.has_expired:
                    return task
        raise NotFound(f"There is no task {id[:100]!r}, or it has expired.")

    async def taint_reader(self, session: Session, task: Task) -> None:
        """Taint a conversation that is about to be shown a task's progress, log, questions or result."""
        if not task.taint:
            return
        conversation = session.conversation
        key = conversation.key, task.id
        shown = digest([task.progress, task.log, task.questions])
        if task.outcome is None and self._last_shown.get(key) == shown:
            # This poll shows nothing new, so the time of the last untrusted input need not be written.
            await conversation.inherit_taint(task.taint)
        else:
            await conversation.add_taint(task.taint)
            self._last_shown[key] = shown

    async def result(self, session: Session, task: Task) -> Result:
        """Return a finished task's result as a model should see it."""
        if task.outcome is None:
            return Result(f"{task.tool} was interrupted too often, or could not be run.", is_error=True)
        entry = self._runtime.catalog.tools.get(task.tool)
        has_output_schema = entry is None or entry.item.output_schema is not None
        stored_results = session.conversation.records("result")
        return await for_model(task.outcome.result(), stored_results, has_output_schema, as_link=True)

    async def answer(self, session: Session, task: Task, answers: Json) -> None:
        """Store the answers to a task's open questions. Raises `Refused` if its caller's roles changed."""
        # The task goes on with the roles that it was queued with, so the caller must still have those.
        if task.identities not in (None, identities_digest(session.caller)):
            raise Refused("The task was queued with other roles or scopes. Cancel it, and call again.")
        awaited_answers = {key: answer for key, answer in answers.items() if key in task.questions}
        if awaited_answers:
            await call_engine(self._engine.answer, task.id, awaited_answers)

    async def cancel(self, task: Task) -> None:
        if task.status in ("working", "input_required"):
            await call_engine(self._engine.cancel, task.id)

    async def _forget_polls(self) -> None:
        self._last_shown.clear()
