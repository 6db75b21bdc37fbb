"""OpenAI's Chat Completions and Responses APIs."""

import re
from typing import Any, Literal

from msgspec.structs import replace

from ferrule.assembly import Runtime
from ferrule.core.content import Image
from ferrule.core.data import Json
from ferrule.core.result import Result
from ferrule.core.verdict import Caller
from ferrule.providers.attachments import PDF, Attachment, FileLimits, unpack
from ferrule.providers.formats import Declaration, Format
from ferrule.providers.schemas import COMMON_FORMATS, Dialect
from ferrule.providers.turns import (
    CUT_OFF,
    Request,
    caption,
    cut_off_last,
    discard,
    field,
    not_a_response,
    run,
)
from ferrule.runtime.session import Session

# A data URL may have 20 Mi characters. A square of this side is about the most pixels that a model reads.
FILES = FileLimits((*Image.COMMON_TYPES, PDF), max_bytes=15_000_000, max_side=3200)
_STRICT_KEYWORDS = {"enum", "pattern", "minItems", "maxItems", "multipleOf"}
_STRICT_KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


def _keeps(keyword: str, value: Any) -> bool:
    return keyword != "pattern" or _is_basic_regex(value)


def _keeps_strictly(keyword: str, value: Any) -> bool:
    is_known = value in COMMON_FORMATS if keyword == "format" else keyword in _STRICT_KEYWORDS
    return is_known and _keeps(keyword, value)


def _is_basic_regex(pattern: str) -> bool:
    """Lookaround fails the whole request, strict or not. So may anything else that engines differ on."""
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        re2.compile(pattern, options)
    except re2.error:
        return False
    return not re.search(r"\(\?[^:]|\\[^\WdDsSwWnrt]", pattern)


def _function(tool: Declaration) -> Json:
    return {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.schema,
        "strict": tool.strict,
    }


STRICT = Dialect(_keeps_strictly, strict=True, all_required=True)
CHAT = Format(
    "OpenAI",
    lambda tools: [{"type": "function", "function": _function(each)} for each in tools],
    Dialect(_keeps),
    STRICT,
    max_tools=128,
    tool_limits={
        "properties": 5_000,
        "enum values": 1_000,
        "characters": 120_000,
        "characters in long enums": 15_000,
        "quotes or line breaks in names": 0,
    },
)
RESPONSES = replace(CHAT, spell=lambda tools: [{"type": "function", **_function(each)} for each in tools])


def tools(
    runtime: Runtime,
    *,
    api: Literal["chat", "responses"] = "chat",
    strict: bool = True,
    caller: Caller | None = None,
) -> list[Any]:
    """The request's `tools`. Each is strict if it can be, unless `strict` is false."""
    if api not in ("chat", "responses"):
        raise ValueError(f'api is "chat" or "responses", not {api!r}')
    return (CHAT if api == "chat" else RESPONSES).offer(runtime, caller, strict)


async def respond(session: Session, response: Any) -> list[Any]:
    """Run the calls of either API's response. Returns the messages or items to add, if it made any."""
    if field(response, "output") is not None:
        return await _respond_to_items(session, response)
    choice = (field(response, "choices") or [None])[0]
    message = field(choice, "message") if choice else response
    is_anthropics = field(message, "type") == "message" and field(message, "stop_reason")
    if message is None or is_anthropics or not (choice or field(message, "role")):
        raise not_a_response(response, "a ChatCompletion, its message or a Response")
    return await _respond_to_message(session, message, field(choice, "finish_reason"))


async def _respond_to_message(session: Session, message: Any, finish_reason: str | None) -> list[Json]:
    requests = []
    for call in field(message, "tool_calls") or ():
        function = field(call, "function") or field(call, "custom")
        arguments = field(function, "arguments") or field(function, "input")
        requests.append(Request(field(call, "id"), field(function, "name"), arguments))
    if finish_reason == "length":
        cut_off_last(requests)
    elif finish_reason == "content_filter":
        discard(requests, finish_reason)
    messages: list[Json] = []
    files: list[Json] = []
    for request, result in zip(requests, await run(session, STRICT, requests), strict=True):
        text, attachments = await _unpack(result)
        messages.append({"role": "tool", "tool_call_id": request.id, "content": text})
        if attachments:
            files += [{"type": "text", "text": caption(request)}, *map(_chat_part, attachments)]
    # A tool message holds only text, and nothing may come between the tool messages of a turn.
    return [*messages, {"role": "user", "content": files}] if files else messages


async def _respond_to_items(session: Session, response: Any) -> list[Json]:
    requests = []
    for item in field(response, "output"):
        if field(item, "type") == "function_call":
            obstacle = CUT_OFF if field(item, "status") == "incomplete" else ""
            call_id, name, arguments = field(item, "call_id"), field(item, "name"), field(item, "arguments")
            requests.append(Request(call_id, name, arguments, obstacle))
    status = field(response, "status")
    if status in ("failed", "cancelled", "in_progress"):
        discard(requests, status)
    elif field(field(response, "incomplete_details"), "reason") == "content_filter":
        discard(requests, "content_filter")
    outputs = []
    for request, result in zip(requests, await run(session, STRICT, requests), strict=True):
        text, attachments = await _unpack(result)
        files = [*map(_input_part, attachments)]
        output = [{"type": "input_text", "text": text}, *files] if files else text
        outputs.append({"type": "function_call_output", "call_id": request.id, "output": output})
    return outputs


async def _unpack(result: Result) -> tuple[str, list[Attachment]]:
    text, attachments = await unpack(result, FILES)
    return f"Error: {text}" if result.is_error else text, attachments  # Neither API has a flag for it.


def _chat_part(file: Attachment) -> Json:
    if file.mime_type == PDF:
        return {"type": "file", "file": {"filename": "result.pdf", "file_data": file.url}}
    return {"type": "image_url", "image_url": {"url": file.url}}


def _input_part(file: Attachment) -> Json:
    if file.mime_type == PDF:
        return {"type": "input_file", "filename": "result.pdf", "file_data": file.url}
    return {"type": "input_image", "image_url": file.url}
