"""Implement MCP's tasks extension: a call returns a task's id, with which the client polls for the result."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime

from ferrule.core.data import Json, to_data
from ferrule.core.result import copy_result
from ferrule.ext.tasks.service import TaskQueue
from ferrule.ext.tasks.stored import Task
from ferrule.mcp.protocol.messages import (
    INTERNAL_ERROR,
    MISSING_CAPABILITY,
    TASK_LOG_KEY,
    TASKS,
    ProtocolError,
)
from ferrule.mcp.protocol.objects import result_object
from ferrule.mcp.server.methods import finish_call, route_call, with_imported_data
from ferrule.mcp.server.request import Method, Request


class TasksExtension:
    """A TasksExtension translates the extension's MCP methods for a `TaskQueue`."""

    id = TASKS

    def __init__(self, queue: TaskQueue) -> None:
        self._queue = queue
        self.settings: Json = {}
        self.methods: Mapping[str, Method] = {
            "tools/call": self.call_tool,
            "tasks/get": self.get,
            "tasks/update": self.update,
            "tasks/cancel": self.cancel,
        }

    async def call_tool(self, request: Request) -> Json:
        """Queue a call of a task tool. A client that cannot follow a task waits for the result instead."""
        call, error = route_call(request)
        if call.tool.task == "required":
            _check_capability(request)
        if not (call.tool.task and _supports_tasks(request)):
            return await finish_call(request, call, error)
        result = await self._queue.submit(call, request.capabilities)
        if result.is_error:
            return request.tool_result(call.tool, result)
        return {"resultType": "task", **_task_object(result.value)}

    async def get(self, request: Request) -> Json:
        task = await self._find(request, with_outcome=True)
        await self._queue.taint_reader(request.session, task)
        fields = _task_object(task)
        if task.status == "input_required":
            fields["inputRequests"] = task.questions
        elif task.status == "completed":
            fields["result"] = await self._result_object(request, task) | {"resultType": "complete"}
        elif task.status == "failed":
            text = (await self._queue.result(request.session, task)).text
            fields |= {"statusMessage": text, "error": {"code": INTERNAL_ERROR, "message": text}}
        return fields

    async def update(self, request: Request) -> Json:
        await self._queue.answer(request.session, await self._find(request), request.input_responses())
        return {}

    async def cancel(self, request: Request) -> Json:
        await self._queue.cancel(await self._find(request))
        return {}

    async def _result_object(self, request: Request, task: Task) -> Json:
        result = await self._queue.result(request.session, task)
        entry = request.session.runtime.catalog.tools.get(task.tool)
        if entry is None:  # Another replica has the tool, and may have promised its data.
            return result_object(copy_result(result, structured=None) if result.original else result)
        return request.tool_result(entry.item, await with_imported_data(request, entry.item, result))

    async def _find(self, request: Request, with_outcome: bool = False) -> Task:
        _check_capability(request)
        return await self._queue.find(request.session, request.param("taskId", str), with_outcome)


def _supports_tasks(request: Request) -> bool:
    return request.modern and request.has_extension(TASKS)


def _check_capability(request: Request) -> None:
    if not _supports_tasks(request):
        required: Json = {"requiredCapabilities": {"extensions": {TASKS: {}}}}
        raise ProtocolError(MISSING_CAPABILITY, f"This needs a client with the extension {TASKS}.", required)


def _task_object(task: Task) -> Json:
    age = time.time() - task.created
    fields: Json = {
        "taskId": task.id,
        "status": task.status,
        "createdAt": _iso_time(task.created),
        "lastUpdatedAt": _iso_time(max(task.created, task.updated)),
        "ttlMs": int(task.ttl * 1000),
        # The interval is a tenth of the age, so a short task's end is seen soon and a long one costs little.
        "pollIntervalMs": int(min(max(age * 100, 100), 5000)),
    }
    if task.progress:
        fields["statusMessage"] = task.progress
    if task.log:  # The extension has no place for these, and forbids log notifications.
        fields["_meta"] = {TASK_LOG_KEY: to_data(task.log)}
    return fields


def _iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
