"""Read the steps and events of Gemini's Interactions API, and write the steps that answer them."""

from typing import Any

from ferrule.core.data import Json
from ferrule.core.result import Result
from ferrule.providers.attachments import PDF, FileLimits, unpack
from ferrule.providers.turns import ModelCall, cut_off_last, discard, get_field


def calls_in(interaction: Any) -> list[ModelCall]:
    """Return the calls that an interaction waits for. A stored one also holds answered calls."""
    steps = get_field(interaction, "steps") or []
    answered = {get_field(step, "call_id") for step in steps if get_field(step, "type") == "function_result"}
    calls = [
        ModelCall(get_field(step, "id"), get_field(step, "name"), get_field(step, "arguments"))
        for step in steps
        if get_field(step, "type") == "function_call" and get_field(step, "id") not in answered
    ]
    status = get_field(interaction, "status")
    if status == "incomplete":
        cut_off_last(calls)
    elif status not in ("requires_action", "completed"):
        discard(calls, status)
    return calls


def interaction_from(events: list[Any]) -> Json:
    """Put together the status and the steps of a streamed interaction."""
    status = "in_progress"
    steps: dict[int, Json] = {}
    fragments: dict[int, list[str]] = {}
    for event in events:
        kind, index = get_field(event, "event_type"), get_field(event, "index")
        if kind == "step.start":
            step = get_field(event, "step")
            steps[index] = {
                key: get_field(step, key) for key in ("type", "id", "call_id", "name", "arguments")
            }
        elif kind == "step.delta" and get_field(get_field(event, "delta"), "type") == "arguments_delta":
            fragments.setdefault(index, []).append(get_field(get_field(event, "delta"), "arguments") or "")
        elif kind == "interaction.status_update":
            status = get_field(event, "status")
        elif kind == "interaction.completed":
            status = get_field(get_field(event, "interaction"), "status")
        elif kind == "error":
            status = "failed"
    for index in fragments.keys() & steps.keys():
        steps[index]["arguments"] = "".join(fragments[index])
    return {"status": status, "steps": list(steps.values())}


async def result_step(call: ModelCall, result: Result, limits: FileLimits) -> Json:
    text, attachments = await unpack(result, limits)
    content: list[Json] = [{"type": "text", "text": text}]
    for file in attachments:
        kind = "document" if file.mime_type == PDF else "image"
        content.append({"type": kind, "mime_type": file.mime_type, "data": file.base64})
    return {
        "type": "function_result",
        "call_id": call.id,
        "name": call.name,
        "result": content,
        "is_error": result.is_error,
    }
