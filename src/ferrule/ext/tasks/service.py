"""A runtime's tasks: adding them, reading them, and tending those that this process runs."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, nullcontext, suppress
from contextvars import Context
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from ferrule.core.data import Json, digest
from ferrule.core.errors import NotFound
from ferrule.core.masking import log
from ferrule.core.result import Result
from ferrule.ext.tasks.engine import ERRORS, Engine
from ferrule.ext.tasks.run import Run, TaskLock
from ferrule.ext.tasks.stored import ID, Job, Outcome, Task, new_id
from ferrule.mcp.protocol.trace import trace_meta
from ferrule.runtime.approvals import permit
from ferrule.runtime.call import Call
from ferrule.runtime.pipeline import execute, prepare, presented
from ferrule.runtime.scheduler import FairLock, Lock
from ferrule.runtime.session import Session
from ferrule.runtime.store.database import Unavailable
from ferrule.runtime.store.sqlite import Sqlite, claimed_folder
from ferrule.system.threads import in_thread

if TYPE_CHECKING:
    from ferrule.runtime.runtime import Runtime

T = TypeVar("T")
ENGINE_SECONDS = 10
TEND_SECONDS = 0.1
RECOVER_SECONDS = 1
EXPIRE_SECONDS = 60
DRAIN_SECONDS = 10


class Tasks:
    def __init__(self, runtime: "Runtime") -> None:
        self.skills = [
            name for name, skill in runtime.skills.items() if any(each.task for each in skill.tools.values())
        ]
        self._runtime = runtime
        self._runs: dict[Run, asyncio.Task[Any]] = {}
        self._locks: WeakValueDictionary[str, TaskLock] = WeakValueDictionary()
        self._arrivals: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._stack = AsyncExitStack()
        self._chores: list[asyncio.Task[None]] = []
        self._drain_seconds = 0

    async def open(self) -> None:
        runtime, self._loop = self._runtime, asyncio.get_running_loop()
        async with AsyncExitStack() as stack:
            database = runtime.state.database
            if database is None:
                database = Sqlite(stack.enter_context(claimed_folder(runtime)))
                await database.open()
                stack.push_async_callback(database.close)
            self._database = database
            runner = self._from_engine if runtime.run_tasks else None
            skills = [runtime.skills[name] for name in self.skills]
            self._engine = await in_thread(Engine, database, skills, runner)
            stack.push_async_callback(self._close_engine)
            chores = {self._tend: TEND_SECONDS, self._recover: RECOVER_SECONDS, self._expire: EXPIRE_SECONDS}
            self._chores = [asyncio.create_task(_repeat(*each)) for each in chores.items()]
            self._stack = stack.pop_all()

    async def close(self, drain: bool = False) -> None:
        """Tasks that are still running are interrupted. With `drain`, they first get a moment to finish."""
        self._drain_seconds = DRAIN_SECONDS if drain and self._runs else 0
        await self._stack.aclose()

    async def _close_engine(self) -> None:
        closing = asyncio.create_task(in_thread(self._engine.close, self._drain_seconds))
        await asyncio.wait([closing], timeout=self._drain_seconds + 1)
        with suppress(Unavailable):  # DBOS would wait long for threads that are waiting for the database.
            if not closing.done():
                await self._database.query("SELECT 1")
            await closing
        for each in (closing, *self._chores, *self._runs.values()):
            each.cancel()

    async def submit(self, call: Call, capabilities: Json) -> Result:
        """Why a call is not admitted, or else its `Task` as the value. That task will not be lost."""
        return await execute(call, partial(self._admit, capabilities))

    async def _admit(self, capabilities: Json, call: Call) -> Result:
        await prepare(call)
        await permit(call)
        overlaps = call.tool.holds(call.tool.concurrency_safe, call.arguments)
        turn = None if overlaps else digest([call.session.key, call.skill.lock])
        job = Job(
            call.name,
            call.arguments,
            call.caller,
            call.conversation,
            call.verdict,
            call.marks,
            capabilities,
            trace_meta(),
            turn,
        )
        # Those that arrive together are stored in the order in which they came.
        async with self._arrivals.setdefault(turn, asyncio.Lock()) if turn else nullcontext():
            call.task = new_id(call.name)
            task = Task(call.task, call.caller.id, call.tool.task_ttl)
            await _ask(self._engine.enqueue, call.skill, task, job)
        return Result(value=task)

    async def find(self, session: Session, id: str, with_outcome: bool = False) -> Task:
        """Raises `NotFound`, which does not tell another caller's task from one that never was."""
        for task in await _ask(self._engine.read, [id], with_outcome) if ID.fullmatch(id) else ():
            if task.caller == session.caller.id and not task.has_expired:
                return task
        raise NotFound(f"There is no task {id[:100]!r}, or it has expired.")

    async def result(self, session: Session, task: Task) -> Result:
        """A finished task's result, fit for a model. It marks the conversation that reads it."""
        if task.outcome is None:
            return Result(f"{task.tool} was interrupted too often, or could not be run.", is_error=True)
        await self._runtime.state.add_marks(session.key, task.outcome.marks)
        entry = self._runtime.catalog.tools.get(task.tool)
        is_structured = entry is None or entry.item.output_schema is not None
        return await presented(task.outcome.result(), session, is_structured, as_link=True)

    async def answer(self, task: Task, answers: Json) -> None:
        if wanted := {key: each for key, each in answers.items() if key in task.questions}:
            await _ask(self._engine.answer, task.id, wanted)

    async def cancel(self, task: Task) -> None:
        if task.status in ("working", "input_required"):
            await _ask(self._engine.cancel, task.id)

    def _from_engine(self, id: str, job: Job, is_repeat: bool) -> Awaitable[Outcome]:
        """Cross from the engine's loop to the runtime's, leaving the engine's context behind."""
        running = self._run(id, job, is_repeat)
        return asyncio.wrap_future(Context().run(asyncio.run_coroutine_threadsafe, running, self._loop))

    async def _run(self, id: str, job: Job, is_repeat: bool) -> Outcome:
        run = Run(self._runtime, id, job, is_repeat, self._lock(job.turn))
        self._runs[run] = asyncio.create_task(run.outcome())
        try:
            return await self._runs[run]  # type: ignore[no-any-return]
        finally:
            del self._runs[run]

    def _lock(self, turn: str | None) -> Lock:
        if turn is None:
            return FairLock()
        return self._locks.setdefault(turn, TaskLock(self._database.new_lock(turn, "tasks")))

    async def _tend(self) -> None:
        """Store what the running tasks have reported, and bring them their answers or their end."""
        runs = dict(self._runs)
        if not runs:
            return
        tasks = {task.id: task for task in await _ask(self._engine.read, [run.id for run in runs])}
        for run, running in runs.items():
            task = tasks.get(run.id)
            if task is None or task.process != self._database.process:
                running.cancel()
            elif task.has_expired:
                await self.cancel(task)  # That frees its place in the queue, and the next round stops it.
            else:
                await self._exchange(run, task)

    async def _exchange(self, run: Run, task: Task) -> None:
        run.take(task.answers)
        unanswered, lines = run.questions.keys() - task.answers, [*run.lines]
        if (run.progress_text, lines, unanswered) != (task.progress, task.log, {*task.questions}):
            await _ask(self._engine.report, run.id, run.progress_text, lines, dict(run.questions))
        if unanswered and run.holds_up_queue:  # No task waits while a person decides on another.
            await self._engine.let_others_pass(run.id)
            run.holds_up_queue = False

    async def _recover(self) -> None:
        for process in await _ask(self._engine.busy_processes):
            if process != self._database.process and await self._database.has_gone(process):
                await _ask(self._engine.recover, process)

    async def _expire(self) -> None:
        for tool in [entry.item for entry in self._runtime.catalog.tools.values() if entry.item.task]:
            await _ask(self._engine.delete_expired, tool.name, tool.task_ttl)


async def _ask(method: Callable[..., T], *arguments: Any) -> T:
    try:
        async with asyncio.timeout(ENGINE_SECONDS):
            return await in_thread(method, *arguments)
    except (*ERRORS, TimeoutError) as error:
        raise Unavailable from error


async def _repeat(chore: Callable[[], Awaitable[None]], seconds: float) -> None:
    while True:
        try:
            await chore()
        except Unavailable:
            pass
        except Exception:
            log.exception("Tending tasks failed")
        await asyncio.sleep(seconds)
