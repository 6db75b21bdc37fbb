"""Store and run tasks with DBOS, on SQLite or PostgreSQL. The methods here block."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, WorkflowStatus
from dbos import error as dbos_errors
from sqlalchemy.exc import SQLAlchemyError

from ferrule.core.data import Json, to_text
from ferrule.core.errors import SetupError
from ferrule.core.masking import log
from ferrule.core.taint import Taint
from ferrule.ext.tasks.stored import VERSION, Job, Outcome, Status, Task
from ferrule.ext.tasks.table import PROCESS_PREFIX, SCHEMA, draft_queue, process_queue, roles_of
from ferrule.mcp.protocol.messages import LogLine
from ferrule.runtime.store.database import Database, Unavailable
from ferrule.system.threads import in_thread

T = TypeVar("T")
ENGINE_SECONDS = 10
ERRORS = SQLAlchemyError, dbos_errors.DBOSException
MAX_RESTARTS = 5
POLL_SECONDS = 1
_NAME = "ferrule"
_ANSWER_PREFIX = "answer:"
_STATUS: dict[str, Status] = {
    "ENQUEUED": "working",
    "PENDING": "working",
    "SUCCESS": "completed",
    "CANCELLED": "cancelled",
}
_in_use = threading.Lock()

Runner = Callable[[str, Job, bool], Awaitable[Outcome]]
"""A Runner runs a job. It also gets the task's id, and whether an earlier run had begun."""


class Engine:
    """An Engine stores tasks, and runs those in this process's queue. It calls `on_finish` from a thread."""

    def __init__(self, database: Database, runner: Runner, on_finish: Callable[[], None]) -> None:
        if not _in_use.acquire(blocking=False):
            raise SetupError("Only one server in a process can have tasks, since DBOS runs once in each.")
        self._process = database.process
        self._queue = process_queue(database.process)
        try:
            self._launch(database, runner, on_finish)
            self.register()
            # Unlike DBOS itself, the client fails at once when the database is down.
            self._client = DBOSClient(
                system_database_url=database.url,
                dbos_system_schema=SCHEMA,
                application_name=_NAME,
                serializer=DBOSPortableJSONSerializer(),
                retry_connection_errors=False,
            )
        except ERRORS as error:
            _shut_down(0)
            raise SetupError(f"Cannot keep tasks in {database.url}: {error}") from None

    def _launch(self, database: Database, runner: Runner, on_finish: Callable[[], None]) -> None:
        logger = logging.getLogger("dbos")
        logger.handlers = [_MaskingHandler()]
        logger.propagate = False
        DBOS(
            config={
                "name": _NAME,
                "system_database_url": database.url,
                "dbos_system_schema": SCHEMA,
                "application_version": VERSION,
                "executor_id": database.process,
                "serializer": DBOSPortableJSONSerializer(),  # The default, pickle, would run what it reads.
                "use_listen_notify": False,
                "sys_db_pool_size": 5,
                "log_level": "ERROR",
            }
        )

        @DBOS.workflow(name="task", max_recovery_attempts=MAX_RESTARTS)
        async def task(job: str) -> str:
            running = asyncio.current_task()
            assert running and DBOS.workflow_id
            running.add_done_callback(lambda _: on_finish())  # The next task in order can start.
            attempt = os.urandom(8).hex()
            # A step's value is recorded before it returns, and every later run gets that first value.
            first_attempt = await DBOS.run_step_async({"name": "begin"}, lambda: attempt)
            is_repeat = first_attempt != attempt
            outcome = await runner(DBOS.workflow_id, msgspec.json.decode(job, type=Job), is_repeat)
            return to_text(outcome)

        DBOS.listen_queues([self._queue])
        DBOS.launch()

    def close(self, seconds: int) -> None:
        """Take no more tasks, and give those that are running some time to finish."""
        _shut_down(seconds)
        self._client.destroy()

    def register(self) -> None:
        DBOS.register_queue(self._queue, polling_interval_sec=POLL_SECONDS)

    def store_draft(self, task: Task, job: Job, encoded_job: str) -> None:
        options: Any = {
            "workflow_name": "task",
            "workflow_id": task.id,
            "queue_name": draft_queue(self._process),
            "queue_partition_key": job.order_key,
            "app_version": VERSION,
            "authenticated_user": job.tool,
            "authenticated_roles": roles_of(task.caller),
            "attributes": _encoded({"caller": task.caller, "ttl": task.ttl, "identities": task.identities}),
        }
        self._client.enqueue(options, encoded_job)

    def wake(self) -> None:
        """Start what has just been put in this process's queue. This method does not block."""
        with suppress(dbos_errors.DBOSException):  # DBOS has shut down.
            DBOS.wake_queue(self._queue)

    def read(self, ids: list[str], with_outcome: bool = False) -> list[Task]:
        return [_task_from_row(row) for row in self._list(workflow_ids=ids, load_output=with_outcome)]

    def report(self, id: str, progress: str, lines: list[LogLine], questions: Json, taint: Taint) -> None:
        self._set_attributes(id, {"progress": progress, "log": lines, "questions": questions, "marks": taint})

    def answer(self, id: str, answers: Json) -> None:
        self._set_attributes(id, {_ANSWER_PREFIX + key: answer for key, answer in answers.items()})

    def cancel(self, id: str) -> None:
        self._client.cancel_workflow(id)

    def processes(self) -> set[str]:
        """Return the processes that are running, or that have gone and may have left tasks."""
        queues = [queue.name for queue in self._client.list_queues()]
        if self._queue not in queues:  # During an outage, another process took this one for dead.
            self.register()
        processes = {row.executor_id for row in self._list(status="PENDING") if row.executor_id}
        for queue in queues:
            if queue.startswith(PROCESS_PREFIX):
                processes.add(queue.removeprefix(PROCESS_PREFIX))
        return processes

    def recover(self, process: str) -> None:
        """Put back in its queue the tasks that a process was running when it ended."""
        DBOS.recover_workflows([process])

    def forget(self, process: str) -> None:
        self._client.delete_queue(process_queue(process))

    def delete_expired(self, tool: str, ttl: float) -> None:
        before = datetime.fromtimestamp(max(0, time.time() - ttl), UTC).isoformat()
        self._delete_expired(user=tool, end_time=before, limit=10_000)

    def delete_stranded(self) -> None:
        """Delete the expired tasks that still wait, perhaps for a tool that no process has any more."""
        self._delete_expired(status="ENQUEUED", limit=1000)

    def _delete_expired(self, **filters: Any) -> None:
        tasks = [_task_from_row(row) for row in self._list(app_version=VERSION, **filters)]
        expired = [task.id for task in tasks if task.has_expired]
        if expired:
            self._client.delete_workflows(expired)

    def _list(self, load_output: bool = False, **filters: Any) -> list[WorkflowStatus]:
        return self._client.list_workflows(load_input=False, load_output=load_output, **filters)

    def _set_attributes(self, id: str, fields: Json) -> None:
        with suppress(dbos_errors.DBOSNonExistentWorkflowError):  # The task has been deleted.
            self._client.update_workflow_attributes(id, _encoded(fields), merge=True)


async def call_engine(method: Callable[..., T], *arguments: Any) -> T:
    """Call one of the engine's blocking methods. Raises `Unavailable` if the database fails or is slow."""
    try:
        async with asyncio.timeout(ENGINE_SECONDS):
            return await in_thread(method, *arguments)
    except (*ERRORS, TimeoutError) as error:
        raise Unavailable from error


class _MaskingHandler(logging.Handler):
    """A _MaskingHandler passes DBOS's log to Ferrule's logger, which masks secrets."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if not isinstance(error, dbos_errors.DBOSAwaitedWorkflowCancelledError):
            log.log(record.levelno, "Tasks: %s %s", record.getMessage(), error or "")


def _shut_down(seconds: int) -> None:
    DBOS.destroy(destroy_registry=True, workflow_completion_timeout_sec=seconds)
    _in_use.release()


def _encoded(fields: Json) -> Json:
    """Return fields with their values as JSON text, since PostgreSQL's own JSON cannot hold a NUL."""
    return {key: msgspec.json.encode(value).decode() for key, value in fields.items()}


def _task_from_row(row: WorkflowStatus) -> Task:
    fields = {key: msgspec.json.decode(value) for key, value in (row.attributes or {}).items()}
    task = Task(row.workflow_id, fields["caller"], fields["ttl"], updated=(row.updated_at or 0) / 1000)
    task.identities = fields.get("identities")
    task.log = msgspec.convert(fields.get("log", []), list[LogLine])
    task.taint = msgspec.convert(fields.get("marks", []), Taint)
    task.status = _STATUS.get(row.status, "failed")
    if row.status == "PENDING":
        task.process = row.executor_id
        task.progress = fields.get("progress", "")
        for key, value in fields.items():
            if key.startswith(_ANSWER_PREFIX):
                task.answers[key.removeprefix(_ANSWER_PREFIX)] = value
        for key, question in fields.get("questions", {}).items():
            if key not in task.answers:
                task.questions[key] = question
        task.status = "input_required" if task.questions else "working"
    if row.output is not None:
        task.outcome = msgspec.json.decode(row.output, type=Outcome)
        task.status = "failed" if task.outcome.crashed else "completed"
        task.log = task.outcome.log
        task.taint = task.outcome.taint
    return task
