"""The tasks extension: a handle in place of a result, and the methods that follow it."""

import time
from datetime import UTC, datetime

from ferrule.core.data import Json, to_data
from ferrule.ext.tasks.service import Tasks
from ferrule.ext.tasks.stored import Task
from ferrule.mcp.protocol.messages import (
    INTERNAL_ERROR,
    MISSING_CAPABILITY,
    TASK_LOG_KEY,
    TASKS,
    ProtocolError,
)
from ferrule.mcp.protocol.objects import result_object
from ferrule.mcp.server.request import Request
from ferrule.runtime.call import Call


def is_wanted(tasks: Tasks, request: Request, call: Call) -> bool:
    """Whether a call of a task tool is queued. A client that cannot follow a task waits instead."""
    if call.tool.task == "required":
        _check_capability(request)
    return _takes_tasks(request) and call.skill.name in tasks.skills


async def start(tasks: Tasks, request: Request, call: Call) -> Json:
    result = await tasks.submit(call, request.capabilities)
    if result.is_error:
        return request.tool_result(result)
    return {"resultType": "task", **_task_object(result.value)}


async def get(tasks: Tasks, request: Request) -> Json:
    task = await _find(tasks, request, with_outcome=True)
    fields = _task_object(task)
    if task.status == "input_required":
        return fields | {"inputRequests": task.questions}
    if task.status == "completed":
        result = await tasks.result(request.session, task)
        return fields | {"result": result_object(result) | {"resultType": "complete"}}
    if task.status == "failed":
        text = (await tasks.result(request.session, task)).text
        return fields | {"statusMessage": text, "error": {"code": INTERNAL_ERROR, "message": text}}
    return fields


async def update(tasks: Tasks, request: Request) -> Json:
    await tasks.answer(await _find(tasks, request), request.answers())
    return {}


async def cancel(tasks: Tasks, request: Request) -> Json:
    await tasks.cancel(await _find(tasks, request))
    return {}


METHODS = {"tasks/get": get, "tasks/update": update, "tasks/cancel": cancel}


async def _find(tasks: Tasks, request: Request, with_outcome: bool = False) -> Task:
    _check_capability(request)
    return await tasks.find(request.session, request.param("taskId", str), with_outcome)


def _takes_tasks(request: Request) -> bool:
    extensions = request.capabilities.get("extensions")
    return request.modern and isinstance(extensions, dict) and TASKS in extensions


def _check_capability(request: Request) -> None:
    if not _takes_tasks(request):
        required: Json = {"requiredCapabilities": {"extensions": {TASKS: {}}}}
        raise ProtocolError(MISSING_CAPABILITY, f"This needs a client with the extension {TASKS}.", required)


def _task_object(task: Task) -> Json:
    age = time.time() - task.created
    fields: Json = {
        "taskId": task.id,
        "status": task.status,
        "createdAt": _iso(task.created),
        "lastUpdatedAt": _iso(max(task.created, task.updated)),
        "ttlMs": int(task.ttl * 1000),
        # A tenth of its age, so that a short task is seen soon and a long one costs little.
        "pollIntervalMs": int(min(max(age * 100, 100), 5000)),
    }
    if task.progress:
        fields["statusMessage"] = task.progress
    if task.log:  # The extension has no place for these, and forbids log notifications.
        fields["_meta"] = {TASK_LOG_KEY: to_data(task.log)}
    return fields


def _iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
