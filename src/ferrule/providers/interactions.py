"""Gemini's Interactions API."""

from typing import Any

from ferrule.core.data import Json
from ferrule.core.result import Result
from ferrule.providers.attachments import PDF, FileLimits, unpack
from ferrule.providers.turns import Request, cut_off_last, discard, field


def requests_in(interaction: Any) -> list[Request]:
    """Return the calls that an interaction waits for. A stored one also holds those that are answered."""
    steps = field(interaction, "steps") or []
    answered = {field(step, "call_id") for step in steps if field(step, "type") == "function_result"}
    requests = [
        Request(field(step, "id"), field(step, "name"), field(step, "arguments"))
        for step in steps
        if field(step, "type") == "function_call" and field(step, "id") not in answered
    ]
    status = field(interaction, "status")
    if status == "incomplete":
        cut_off_last(requests)
    elif status not in ("requires_action", "completed"):
        discard(requests, status)
    return requests


def interaction_from(events: list[Any]) -> Json:
    """Put together the status and the steps of a streamed interaction."""
    status = "in_progress"
    steps: dict[int, Json] = {}
    fragments: dict[int, list[str]] = {}
    for event in events:
        kind, index = field(event, "event_type"), field(event, "index")
        if kind == "step.start":
            step = field(event, "step")
            steps[index] = {key: field(step, key) for key in ("type", "id", "call_id", "name", "arguments")}
        elif kind == "step.delta" and field(field(event, "delta"), "type") == "arguments_delta":
            fragments.setdefault(index, []).append(field(field(event, "delta"), "arguments") or "")
        elif kind == "interaction.status_update":
            status = field(event, "status")
        elif kind == "interaction.completed":
            status = field(field(event, "interaction"), "status")
        elif kind == "error":
            status = "failed"
    for index in fragments.keys() & steps.keys():
        steps[index]["arguments"] = "".join(fragments[index])
    return {"status": status, "steps": list(steps.values())}


async def result_step(request: Request, result: Result, limits: FileLimits) -> Json:
    text, attachments = await unpack(result, limits)
    content: list[Json] = [{"type": "text", "text": text}]
    for file in attachments:
        kind = "document" if file.mime_type == PDF else "image"
        content.append({"type": kind, "mime_type": file.mime_type, "data": file.base64})
    return {
        "type": "function_result",
        "call_id": request.id,
        "name": request.name,
        "result": content,
        "is_error": result.is_error,
    }
