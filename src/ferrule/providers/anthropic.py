"""Anthropic's Messages API."""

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
from ferrule.providers.turns import Request, cut_off_last, discard, field, not_a_response, run
from ferrule.runtime.session import Session

# An image may have 5 MiB in base64. Its side may be 2,000 pixels once a history holds more than 20 images.
FILES = FileLimits((*Image.COMMON_TYPES, PDF), max_bytes=3_900_000, max_side=2000)
_COMPLETED = (None, "tool_use", "end_turn", "stop_sequence", "pause_turn", "compaction")
_OUT_OF_TOKENS = ("max_tokens", "model_context_window_exceeded")
_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_STRICT_FORMATS = (*COMMON_FORMATS, "uri")


def _keeps_strictly(keyword: str, value: Any) -> bool:
    # A pattern that the API finds too complex fails the request, and no rule says which those are.
    allowed = {"format": _STRICT_FORMATS, "minItems": (0, 1)}.get(keyword, ())
    return keyword in ("enum", "default") or value in allowed


def _spell(tool: Declaration) -> Json:
    spelt = {"name": tool.name, "description": tool.description, "input_schema": tool.schema}
    return {**spelt, "strict": True} if tool.strict else spelt


MESSAGES = Format(
    "Anthropic",
    lambda tools: [*map(_spell, tools)],
    Dialect(lambda keyword, value: True, _KEY),
    Dialect(_keeps_strictly, _KEY, strict=True, loops=False),
    request_limits={"tools": 20, "optional parameters": 24, "union parameters": 16},
)


def tools(runtime: Runtime, *, strict: bool = True, caller: Caller | None = None) -> list[Any]:
    """The request's `tools`. Unless `strict` is false, as many are strict as the API allows, in order."""
    return MESSAGES.offer(runtime, caller, strict)


async def respond(session: Session, response: Any) -> Any:
    """Run the calls of a response. Returns the user message with their results, or None if it made none."""
    blocks = field(response, "content")
    if not isinstance(blocks, list | str):
        raise not_a_response(response, "a Message")
    calls = [block for block in blocks if field(block, "type") == "tool_use"]
    if not calls:
        return None
    requests = [Request(field(call, "id"), field(call, "name"), field(call, "input")) for call in calls]
    stop_reason = field(response, "stop_reason")
    if stop_reason in _OUT_OF_TOKENS:
        if calls[-1] is blocks[-1]:
            cut_off_last(requests)
    elif stop_reason not in _COMPLETED:
        discard(requests, stop_reason)
    answers = zip(requests, await run(session, MESSAGES.loose, requests), strict=True)
    return {"role": "user", "content": [await _tool_result(request, result) for request, result in answers]}


async def _tool_result(request: Request, result: Result) -> Json:
    # An error result may hold only text.
    text, attachments = await unpack(result, NO_FILES if result.is_error else FILES)
    content: list[Json] = [{"type": "text", "text": text}]
    for file in attachments:
        source = {"type": "base64", "media_type": file.mime_type, "data": file.base64}
        content.append({"type": "document" if file.mime_type == PDF else "image", "source": source})
    return {"type": "tool_result", "tool_use_id": request.id, "content": content, "is_error": result.is_error}
