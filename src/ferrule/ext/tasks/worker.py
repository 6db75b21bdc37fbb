"""Define `TaskWorker`, which takes tasks from the queue and runs them in this process."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from weakref import WeakValueDictionary

from ferrule.core.masking import log
from ferrule.ext.tasks.engine import Engine, call_engine
from ferrule.ext.tasks.run import Run, TaskLock
from ferrule.ext.tasks.shares import RUNNING_PER_CALLER, choose
from ferrule.ext.tasks.stored import Job, Outcome, Task
from ferrule.ext.tasks.table import TaskTable, waiting_queue
from ferrule.runtime.errors import HIDES_EXCEPTIONS
from ferrule.runtime.locks import Lock
from ferrule.runtime.runtime import BaseRuntime
from ferrule.runtime.store.database import Database, Unavailable

SYNC_SECONDS = 0.1
CLAIM_SECONDS = 0.25
RECOVER_SECONDS = 1
EXPIRE_SECONDS = 60


class TaskWorker:
    """A TaskWorker runs tasks, recovers those of processes that have ended, and deletes expired ones.

    Args:
        takes_tasks: If this is false, the worker starts no task, and only recovers and deletes.
    """

    _engine: Engine

    def __init__(self, runtime: BaseRuntime, database: Database, takes_tasks: bool) -> None:
        self._runtime = runtime
        self._database = database
        self._table = TaskTable(database)
        self._takes_tasks = takes_tasks
        self._loop = asyncio.get_running_loop()
        self._may_have_work = asyncio.Event()
        self._runs: dict[Run, asyncio.Task[Outcome]] = {}
        self._locks: WeakValueDictionary[str, TaskLock] = WeakValueDictionary()
        self._background: list[asyncio.Task[None]] = []

    @property
    def is_busy(self) -> bool:
        return bool(self._runs)

    def start(self, engine: Engine) -> None:
        """Start working, with an engine that calls this worker's `run_job` and `wake`."""
        self._engine = engine
        self._background = [
            asyncio.create_task(repeat(self._sync_running_tasks, SYNC_SECONDS)),
            asyncio.create_task(repeat(self._recover, RECOVER_SECONDS)),
            asyncio.create_task(repeat(self._expire, EXPIRE_SECONDS)),
            asyncio.create_task(repeat(self._claim_tasks, 0)),
        ]

    def take_no_more(self) -> None:
        self._takes_tasks = False

    def cancel(self) -> None:
        """Stop working, and interrupt the tasks that are still running."""
        for task in (*self._background, *self._runs.values()):
            task.cancel()

    async def _claim_tasks(self) -> None:
        """Wait a moment, or for a task to arrive or end, and then start those that there is room for."""
        with suppress(TimeoutError):
            async with asyncio.timeout(CLAIM_SECONDS):
                await self._may_have_work.wait()
        self._may_have_work.clear()
        if not self._takes_tasks:
            return
        tools: set[str] = set()
        queues: set[str] = set()
        for entry in self._runtime.catalog.tools.values():
            if entry.item.task and entry.item.is_enabled:
                tools.add(entry.item.name)
                queues.update(waiting_queue(entry.skill, is_ordered) for is_ordered in (False, True))
        if not tools:
            return
        ready = await self._table.ready(queues, tools, RUNNING_PER_CALLER)
        if not ready:
            return
        asking = {run.id for run in self._runs if run.questions}
        chosen = choose(ready, await self._table.claimed(), asking)
        if chosen and self._takes_tasks:
            await self._table.claim(chosen)
            self._engine.wake()

    def wake(self) -> None:
        """Look for tasks to start. Any thread may call this."""
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._may_have_work.set)

    def run_job(self, id: str, job: Job, is_repeat: bool) -> Awaitable[Outcome]:
        """Run a job on the runtime's loop, in an empty context. The engine calls this from its own loop."""
        running = self._run(id, job, is_repeat)
        return asyncio.wrap_future(Context().run(asyncio.run_coroutine_threadsafe, running, self._loop))

    async def _run(self, id: str, job: Job, is_repeat: bool) -> Outcome:
        HIDES_EXCEPTIONS.set(job.hides_exceptions)
        run = Run(self._runtime, id, job, is_repeat, self._lock(job.order_key))
        running = asyncio.create_task(run.outcome())
        self._runs[run] = running
        try:
            return await running
        finally:
            del self._runs[run]

    def _lock(self, order_key: str | None) -> Lock | None:
        if order_key is None:
            return None
        return self._locks.setdefault(order_key, TaskLock(self._database.new_lock(order_key, "tasks")))

    async def _sync_running_tasks(self) -> None:
        """Store what the running tasks have reported, pass them their answers, and stop those that ended."""
        runs = dict(self._runs)
        if not runs:
            return
        tasks = {task.id: task for task in await call_engine(self._engine.read, [run.id for run in runs])}
        for run, running in runs.items():
            task = tasks.get(run.id)
            if task is None or task.process != self._database.process:
                running.cancel()
            elif task.has_expired:
                # Cancelling frees its place in the queue, and the next round stops it.
                await call_engine(self._engine.cancel, task.id)
            else:
                await self._sync_run(run, task)

    async def _sync_run(self, run: Run, task: Task) -> None:
        run.take_answers(task.answers)
        unanswered = run.questions.keys() - task.answers
        lines = list(run.lines)
        if run.progress_text != task.progress or lines != task.log or unanswered != task.questions.keys():
            taint = run.conversation.seen_taint
            await call_engine(
                self._engine.report, run.id, run.progress_text, lines, dict(run.questions), taint
            )
        if unanswered and run.holds_up_queue:  # No task waits while a person decides on another.
            await self._table.let_others_pass(run.id)
            run.holds_up_queue = False

    async def _recover(self) -> None:
        """Queue again the tasks of every process that has ended."""
        for process in await call_engine(self._engine.processes):
            if process != self._database.process and await self._database.has_gone(process):
                await call_engine(self._engine.recover, process)
                await self._table.release(process)
                await call_engine(self._engine.forget, process)

    async def _expire(self) -> None:
        tools = [entry.item for entry in self._runtime.catalog.tools.values() if entry.item.task]
        for tool in tools:
            await call_engine(self._engine.delete_expired, tool.name, tool.task_ttl)
        await call_engine(self._engine.delete_stranded)


async def repeat(step: Callable[[], Awaitable[None]], seconds: float) -> None:
    """Run a step for ever, with a pause after each run, whatever it raises."""
    while True:
        try:
            await step()
        except Unavailable:
            pass
        except Exception:
            log.exception("The task queue met an unexpected error")
        await asyncio.sleep(seconds)
