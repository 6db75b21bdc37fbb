"""This module follows a server's pages, input requests and tasks until it has the final result."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec

from ferrule.core.context import Context
from ferrule.core.data import Json, to_text
from ferrule.core.errors import ToolError, Unanswered
from ferrule.mcp.client import questions
from ferrule.mcp.client.connection import Connection, protocol_error
from ferrule.mcp.client.errors import Disconnected, Rejected, Unreachable
from ferrule.mcp.protocol.messages import TASK_LOG_KEY, LogLine, ProtocolError

SendRequest = Callable[[str, Json], Awaitable[Json]]
MAX_ROUNDS = 100
MAX_PAGES = 10_000
MAX_LIST_ITEMS = 50_000
MAX_LIST_CHARACTERS = 32 * 2**20
OUTAGE_SECONDS = 60
CANCEL_SECONDS = 1


class Pages(msgspec.Struct):
    """Pages holds the items from all the pages of one list."""

    items: list[Json] = []
    lifetime_seconds: float | None = None
    """The shortest lifetime that the server gave a page, if it gave any."""


async def all_pages(connection: Connection, method: str, key: str) -> Pages:
    """Fetch all pages of a list, within size limits. Raises `ProtocolError` or `ToolError`.

    An empty cursor is valid, so it is tried. A server that meant it as the end refuses it, or starts again.
    """
    pages = Pages()
    cursors: set[str] = set()
    params: Json = {}
    size = 0
    while len(cursors) < MAX_PAGES:
        try:
            page = await connection.request(method, params)
        except ProtocolError:
            if params.get("cursor") == "":
                return pages
            raise
        cursor = page.get("nextCursor")
        items = page.get(key) or []
        if params.get("cursor") == "" and items and items[0] in pages.items:
            return pages
        pages.items += items
        size += len(to_text(page))
        if size > MAX_LIST_CHARACTERS or len(pages.items) > MAX_LIST_ITEMS:
            limit = f"{MAX_LIST_ITEMS:,} items or {MAX_LIST_CHARACTERS >> 20} MiB"
            raise ToolError(f"gives more than {limit} for {method}.")
        if isinstance(page.get("ttlMs"), int | float):
            seconds = max(page["ttlMs"], 0) / 1000
            if pages.lifetime_seconds is None or seconds < pages.lifetime_seconds:
                pages.lifetime_seconds = seconds
        if cursor is None or (cursor == "" and "" in cursors):
            return pages
        if cursor in cursors:
            break
        cursors.add(cursor)
        params = {"cursor": cursor}
    raise ToolError(f"gives pages of {method} without end.")


async def final_result(request: SendRequest, method: str, params: Json, ctx: Context | None) -> Json:
    """Send a request, answer any input requests, wait for any task, and return the final result.

    Raises `ProtocolError` or `ToolError`.
    """
    result = await request(method, params)
    for _ in range(MAX_ROUNDS):
        kind = result.get("resultType")
        if kind == "task" and ctx:
            return await _wait_for_task(request, result, ctx, _poll)
        if "task" in params and "task" in result and ctx:
            return await _wait_for_task(request, result["task"], ctx, _legacy_result)
        if kind != "input_required":
            return result
        retry = {"requestState": result["requestState"]} if "requestState" in result else {}
        if result.get("inputRequests"):
            retry["inputResponses"] = await _input_responses(result["inputRequests"], ctx)
        else:
            await asyncio.sleep(0.1)  # The server asks for no input, only for a retry.
        result = await request(method, params | retry)
    raise ToolError(f"still wants input after {MAX_ROUNDS} rounds.")


async def _input_responses(input_requests: Json, ctx: Context | None) -> Json:
    responses = {}
    for key, question in input_requests.items():
        responses[key] = await questions.answer(question["method"], question.get("params") or {}, ctx)
    return responses


async def _wait_for_task(
    request: SendRequest,
    task: Json,
    ctx: Context,
    wait: Callable[[SendRequest, Json, Context], Awaitable[Json]],
) -> Json:
    """Wait for a server's task, and cancel it if the call is cancelled or a question goes unanswered.

    A task is expected to take long, so the call's timeout is paused and other calls may run.
    """
    try:
        async with ctx.paused():
            return await wait(request, task, ctx)
    except (asyncio.CancelledError, Unanswered):
        with suppress(ToolError, ProtocolError, TimeoutError):
            async with asyncio.timeout(CANCEL_SECONDS):
                await request("tasks/cancel", {"taskId": task["taskId"]})
        raise


async def _legacy_result(request: SendRequest, task: Json, ctx: Context) -> Json:
    return await request("tasks/result", {"taskId": task["taskId"]})


async def _poll(request: SendRequest, task: Json, ctx: Context) -> Json:
    """Poll a task until it ends, relaying its log, progress and questions. Return its result."""
    task_params = {"taskId": task["taskId"]}
    answered: set[str] = set()
    last_message = None
    last_log_line = 0
    polls = 0
    while True:
        await asyncio.sleep(_poll_delay(task, polls))
        polls += 1
        task = await _task_state(request, task_params)
        status, message = task.get("status"), task.get("statusMessage")
        for line in _log_lines(task):
            if line.number > last_log_line:
                last_log_line = line.number
                ctx.log(line.data, line.level)
        if status == "completed":
            return dict(task["result"])
        if status == "failed" and task.get("error"):
            raise protocol_error(task["error"])
        if status not in ("working", "input_required"):
            raise ToolError(f"ended the task as {status}. {message or ''}".strip())
        if message and message != last_message:
            last_message = message
            ctx.progress(polls, None, message)
        requests = task.get("inputRequests") or {}
        unanswered = {key: question for key, question in requests.items() if key not in answered}
        if unanswered:
            answered.update(unanswered)
            responses = await _input_responses(unanswered, ctx)
            await request("tasks/update", task_params | {"inputResponses": responses})


def _poll_delay(task: Json, polls: int) -> float:
    """Return the seconds before the next poll.

    The first polls come sooner than the server asks, and the later ones at most once a second.
    """
    requested: float = (task.get("pollIntervalMs") or 1000) / 1000
    shortest = min(polls / 100, 1)
    ramp_up = 0.05 * 2.0 ** min(polls, 12)
    return min(max(requested, shortest), ramp_up)


def _log_lines(task: Json) -> list[LogLine]:
    """Return the log lines that a Ferrule server attaches to a task."""
    with suppress(KeyError, TypeError, msgspec.ValidationError):
        return msgspec.convert(task["_meta"][TASK_LOG_KEY], list[LogLine])
    return []


async def _task_state(request: SendRequest, task_params: Json) -> Json:
    """Fetch a task's state, and retry through outages.

    A task can outlive a restart of its server, and asking again is harmless.
    """
    try:
        async with asyncio.timeout(OUTAGE_SECONDS):
            while True:
                with suppress(Disconnected, Unreachable, Rejected):
                    return await request("tasks/get", task_params)
                await asyncio.sleep(1)
    except TimeoutError:
        raise ToolError(
            f"stopped answering about the task {task_params['taskId']}, which may go on."
        ) from None
