"""Anthropic's Messages API."""

import re
from typing import Any

from ferrule.assembly import Runtime
from ferrule.core.content import Image
from ferrule.core.data import Json
from ferrule.core.result import Result
from ferrule.core.verdict import Caller
from ferrule.providers.formats import Declaration, Format
from ferrule.providers.schemas import COMMON_FORMATS, Dialect
from ferrule.providers.turns import PDF, Request, field, not_a_response, run, unpack
from ferrule.runtime.session import Session

MAX_FILE_BYTES = 3_900_000  # An image may have 5 MiB, in base64.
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
    ran_out = field(response, "stop_reason") in ("max_tokens", "model_context_window_exceeded", "refusal")
    requests = [
        Request(
            field(block, "id"), field(block, "name"), field(block, "input"), ran_out and block is blocks[-1]
        )
        for block in blocks
        if field(block, "type") == "tool_use"
    ]
    results = await run(session, MESSAGES.loose, requests)
    return {"role": "user", "content": [*map(_tool_result, requests, results)]} if requests else None


def _tool_result(request: Request, result: Result) -> Json:
    # An error result may hold only text.
    text, attachments = unpack(result, () if result.is_error else (*Image.COMMON_TYPES, PDF), MAX_FILE_BYTES)
    content: list[Json] = [{"type": "text", "text": text}]
    for file in attachments:
        source = {"type": "base64", "media_type": file.mime_type, "data": file.data}
        content.append({"type": "document" if file.mime_type == PDF else "image", "source": source})
    return {"type": "tool_result", "tool_use_id": request.id, "content": content, "is_error": result.is_error}
