"""Export tools to Anthropic's Messages API, and answer its tool calls."""

import re
from typing import Any

from ferrule.assembly import Runtime
from ferrule.core.content import Image
from ferrule.core.data import Json
from ferrule.core.result import Result
from ferrule.core.verdict import Caller
from ferrule.providers.attachments import NO_FILES, PDF, FileLimits, unpack
from ferrule.providers.formats import Declaration, Format
from ferrule.providers.schemas import COMMON_FORMATS, Dialect
from ferrule.providers.turns import ModelCall, cut_off_last, discard, get_field, not_a_response, run
from ferrule.runtime.session import Session

# An image may have 5 MiB in base64. Its side may be 2,000 pixels once a history holds more than 20 images.
FILES = FileLimits((*Image.COMMON_TYPES, PDF), max_bytes=3_900_000, max_side=2000)
_COMPLETED = (None, "tool_use", "end_turn", "stop_sequence", "pause_turn", "compaction")
_OUT_OF_TOKENS = ("max_tokens", "model_context_window_exceeded")
_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_STRICT_FORMATS = (*COMMON_FORMATS, "uri")


def _accepts_strictly(keyword: str, value: Any) -> bool:
    # A pattern that the API finds too complex fails the request, and no rule says which those are.
    allowed = {"format": _STRICT_FORMATS, "minItems": (0, 1)}.get(keyword, ())
    return keyword in ("enum", "default") or value in allowed


def _to_json(tool: Declaration) -> Json:
    definition: Json = {"name": tool.name, "description": tool.description, "input_schema": tool.schema}
    if tool.strict:
        definition["strict"] = True
    return definition


MESSAGES = Format(
    "Anthropic",
    lambda tools: [_to_json(tool) for tool in tools],
    Dialect(lambda keyword, value: True, _KEY),
    Dialect(_accepts_strictly, _KEY, strict=True, allows_recursion=False),
    request_limits={"tools": 20, "optional parameters": 24, "union parameters": 16},
)


def tools(runtime: Runtime, *, strict: bool = True, caller: Caller | None = None) -> list[Any]:
    """Return the request's `tools`. With `strict`, tools are strict in order, up to the API's limits."""
    return MESSAGES.export_runtime(runtime, caller, strict)


async def respond(session: Session, response: Any) -> Any:
    """Run the calls of a response. Returns the user message with their results, or None if it made none."""
    blocks = get_field(response, "content")
    if not isinstance(blocks, list | str):
        raise not_a_response(response, "a Message")
    raw_calls = [block for block in blocks if get_field(block, "type") == "tool_use"]
    if not raw_calls:
        return None
    calls = [
        ModelCall(get_field(call, "id"), get_field(call, "name"), get_field(call, "input"))
        for call in raw_calls
    ]
    stop_reason = get_field(response, "stop_reason")
    if stop_reason in _OUT_OF_TOKENS:
        if raw_calls[-1] is blocks[-1]:
            cut_off_last(calls)
    elif stop_reason not in _COMPLETED:
        discard(calls, stop_reason)
    answers = zip(calls, await run(session, MESSAGES.non_strict, calls), strict=True)
    return {"role": "user", "content": [await _tool_result(call, result) for call, result in answers]}


async def _tool_result(call: ModelCall, result: Result) -> Json:
    # An error result may hold only text.
    text, attachments = await unpack(result, NO_FILES if result.is_error else FILES)
    content: list[Json] = [{"type": "text", "text": text}]
    for file in attachments:
        source = {"type": "base64", "media_type": file.mime_type, "data": file.base64}
        content.append({"type": "document" if file.mime_type == PDF else "image", "source": source})
    return {"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": result.is_error}
