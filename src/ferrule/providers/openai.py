"""Export tools to OpenAI's Chat Completions and Responses APIs, and answer their tool calls."""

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
    ModelCall,
    caption,
    cut_off_last,
    discard,
    get_field,
    not_a_response,
    run,
)
from ferrule.runtime.session import Session

# A data URL may have 20 Mi characters. A square of this side is about the most pixels that a model reads.
FILES = FileLimits((*Image.COMMON_TYPES, PDF), max_bytes=15_000_000, max_side=3200)
_STRICT_KEYWORDS = {"enum", "pattern", "minItems", "maxItems", "multipleOf"}
_STRICT_KEYWORDS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


def _accepts(keyword: str, value: Any) -> bool:
    return keyword != "pattern" or _is_basic_regex(value)


def _accepts_strictly(keyword: str, value: Any) -> bool:
    is_known = value in COMMON_FORMATS if keyword == "format" else keyword in _STRICT_KEYWORDS
    return is_known and _accepts(keyword, value)


def _is_basic_regex(pattern: str) -> bool:
    """Return whether all engines agree on a pattern. Lookaround fails a whole request, strict or not."""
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


STRICT = Dialect(_accepts_strictly, strict=True, all_required=True)
CHAT = Format(
    "OpenAI",
    lambda tools: [{"type": "function", "function": _function(tool)} for tool in tools],
    Dialect(_accepts),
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
RESPONSES = replace(CHAT, to_json=lambda tools: [{"type": "function", **_function(tool)} for tool in tools])


def tools(
    runtime: Runtime,
    *,
    api: Literal["chat", "responses"] = "chat",
    strict: bool = True,
    caller: Caller | None = None,
) -> list[Any]:
    """Return the request's `tools`. Each is strict if it can be, unless `strict` is false."""
    if api not in ("chat", "responses"):
        raise ValueError(f'api is "chat" or "responses", not {api!r}')
    format = CHAT if api == "chat" else RESPONSES
    return format.export_runtime(runtime, caller, strict)


async def respond(session: Session, response: Any) -> list[Any]:
    """Run the calls of either API's response. Returns the messages or items to add, if it made any."""
    if get_field(response, "output") is not None:
        return await _respond_to_items(session, response)
    choices = get_field(response, "choices")
    choice = choices[0] if choices else None
    message = get_field(choice, "message") if choice else response
    is_from_anthropic = get_field(message, "type") == "message" and get_field(message, "stop_reason")
    if message is None or is_from_anthropic or not (choice or get_field(message, "role")):
        raise not_a_response(response, "a ChatCompletion, its message or a Response")
    return await _respond_to_message(session, message, get_field(choice, "finish_reason"))


async def _respond_to_message(session: Session, message: Any, finish_reason: str | None) -> list[Json]:
    calls = []
    for raw_call in get_field(message, "tool_calls") or ():
        function = get_field(raw_call, "function") or get_field(raw_call, "custom")
        arguments = get_field(function, "arguments") or get_field(function, "input")
        calls.append(ModelCall(get_field(raw_call, "id"), get_field(function, "name"), arguments))
    if finish_reason == "length":
        cut_off_last(calls)
    elif finish_reason == "content_filter":
        discard(calls, finish_reason)
    messages: list[Json] = []
    files: list[Json] = []
    for call, result in zip(calls, await run(session, STRICT, calls), strict=True):
        text, attachments = await _unpack(result)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": text})
        if attachments:
            files += [{"type": "text", "text": caption(call)}, *map(_chat_part, attachments)]
    # A tool message holds only text, and nothing may come between the tool messages of a model turn.
    if files:
        messages.append({"role": "user", "content": files})
    return messages


async def _respond_to_items(session: Session, response: Any) -> list[Json]:
    calls = []
    for item in get_field(response, "output"):
        if get_field(item, "type") == "function_call":
            refusal = CUT_OFF if get_field(item, "status") == "incomplete" else ""
            name, arguments = get_field(item, "name"), get_field(item, "arguments")
            calls.append(ModelCall(get_field(item, "call_id"), name, arguments, refusal))
    status = get_field(response, "status")
    if status in ("failed", "cancelled", "in_progress"):
        discard(calls, status)
    elif get_field(get_field(response, "incomplete_details"), "reason") == "content_filter":
        discard(calls, "content_filter")
    outputs = []
    for call, result in zip(calls, await run(session, STRICT, calls), strict=True):
        text, attachments = await _unpack(result)
        files = [_input_part(file) for file in attachments]
        output = [{"type": "input_text", "text": text}, *files] if files else text
        outputs.append({"type": "function_call_output", "call_id": call.id, "output": output})
    return outputs


async def _unpack(result: Result) -> tuple[str, list[Attachment]]:
    text, attachments = await unpack(result, FILES)
    if result.is_error:
        text = f"Error: {text}"  # Neither API has a flag for errors.
    return text, attachments


def _chat_part(file: Attachment) -> Json:
    if file.mime_type == PDF:
        return {"type": "file", "file": {"filename": "result.pdf", "file_data": file.url}}
    return {"type": "image_url", "image_url": {"url": file.url}}


def _input_part(file: Attachment) -> Json:
    if file.mime_type == PDF:
        return {"type": "input_file", "filename": "result.pdf", "file_data": file.url}
    return {"type": "input_image", "image_url": file.url}
