"""Export tools to Gemini's generateContent and Interactions APIs, and answer their tool calls."""

import re
from typing import Any, Literal

from msgspec.structs import replace

from ferrule.assembly import Runtime
from ferrule.core.data import Json
from ferrule.core.verdict import Caller
from ferrule.providers import interactions
from ferrule.providers.attachments import NO_FILES, PDF, FileLimits, unpack
from ferrule.providers.formats import Declaration, Format
from ferrule.providers.schemas import Dialect
from ferrule.providers.turns import ModelCall, caption, cut_off_last, discard, get_field, not_a_response, run
from ferrule.runtime.session import Session

# A request may have 20 MB, with its files in base64. The API scales an image to this side by itself.
FILES = FileLimits(("image/png", "image/jpeg", "image/webp", PDF), max_bytes=14_000_000, max_side=3072)
_COMPLETED = (None, "STOP", "FINISH_REASON_UNSPECIFIED")
_OUT_OF_TOKENS = ("MAX_TOKENS", "CONTINUATION")


def _accepts(keyword: str, value: Any) -> bool:
    if keyword == "enum":
        return not any(isinstance(member, bool) for member in value)
    return keyword in ("format", "minimum", "maximum", "minItems", "maxItems")


def _to_json(tools: list[Declaration]) -> list[Json]:
    functions = [
        {"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.schema}
        for tool in tools
    ]
    return [{"functionDeclarations": functions}] if functions else []


def _to_interactions_json(tools: list[Declaration]) -> list[Json]:
    return [
        {"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.schema}
        for tool in tools
    ]


_DIALECT = Dialect(_accepts, re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}"), allows_required_recursion=False)
GENERATE_CONTENT = Format("Gemini", _to_json, _DIALECT, max_tools=512)
INTERACTIONS = replace(GENERATE_CONTENT, to_json=_to_interactions_json)


def tools(
    runtime: Runtime,
    *,
    api: Literal["generate_content", "interactions"] = "generate_content",
    caller: Caller | None = None,
) -> list[Any]:
    """Return the request's `tools`."""
    if api not in ("generate_content", "interactions"):
        raise ValueError(f'api is "generate_content" or "interactions", not {api!r}')
    format = INTERACTIONS if api == "interactions" else GENERATE_CONTENT
    return format.export_runtime(runtime, caller)


async def respond(session: Session, response: Any) -> Any:
    """Run the calls of either API's response, or of the list of a stream's chunks or events.

    For generateContent this returns the user content with their results, or None if there was no call.
    For an interaction it returns the next `input`, which is then empty.
    """
    if isinstance(response, list) and response:
        is_interaction = get_field(response[0], "event_type") is not None
        response = interactions.interaction_from(response) if is_interaction else _response_from(response)
    if get_field(response, "steps") is None:
        return await _respond_to_content(session, response)
    calls = interactions.calls_in(response)
    answers = zip(calls, await run(session, _DIALECT, calls), strict=True)
    return [await interactions.result_step(call, result, FILES) for call, result in answers]


def model_turn(chunks: list[Any]) -> Json:
    """Join the chunks of a generateContent stream into the one content to add to the history."""
    parts = []
    for chunk in chunks:
        if get_field(chunk, "candidates"):  # A chunk may hold only the count of tokens.
            parts += _parts(chunk)
    return {"role": "model", "parts": parts}


def _response_from(chunks: list[Any]) -> Json:
    if not any(get_field(chunk, "candidates") or get_field(chunk, "prompt_feedback") for chunk in chunks):
        raise not_a_response(chunks, "a list of GenerateContentResponse chunks")
    reasons = list(filter(None, map(_finish_reason, chunks)))
    finish_reason = reasons[-1] if reasons else "the stream ended early"
    candidate = {"content": model_turn(chunks), "finish_reason": finish_reason}
    return {"candidates": [candidate], "model_version": get_field(chunks[0], "model_version")}


async def _respond_to_content(session: Session, response: Any) -> Json | None:
    calls = _calls_in(response)
    # Before Gemini 3, a file inside a function response fails the request. So can one beside several.
    is_before_gemini_3 = re.search(r"gemini-[12]\.", get_field(response, "model_version") or "")
    limits = NO_FILES if is_before_gemini_3 and len(calls) > 1 else FILES
    parts: list[Json] = []
    separate_files: list[Json] = []
    for call, result in zip(calls, await run(session, _DIALECT, calls), strict=True):
        text, attachments = await unpack(result, limits)
        files = [{"inlineData": {"mimeType": file.mime_type, "data": file.base64}} for file in attachments]
        answer: Json = {"name": call.name, "response": {"error" if result.is_error else "output": text}}
        if call.id:
            answer["id"] = call.id
        if files and is_before_gemini_3:
            separate_files += [{"text": caption(call)}, *files]
        elif files:
            answer["parts"] = files
        parts.append({"functionResponse": answer})
    return {"role": "user", "parts": parts + separate_files} if parts else None


def _calls_in(response: Any) -> list[ModelCall]:
    parts = _parts(response)
    raw_calls = [get_field(part, "function_call") for part in parts if get_field(part, "function_call")]
    if any(get_field(call, "partial_args") or get_field(call, "will_continue") for call in raw_calls):
        raise TypeError("respond() takes whole calls. Leave stream_function_call_arguments off.")
    calls = [
        ModelCall(get_field(call, "id"), get_field(call, "name"), get_field(call, "args"))
        for call in raw_calls
    ]
    finish_reason = _finish_reason(response)
    if finish_reason in _OUT_OF_TOKENS:
        if raw_calls and get_field(parts[-1], "function_call"):
            cut_off_last(calls)
    elif finish_reason not in _COMPLETED:
        discard(calls, finish_reason)
    return calls


def _finish_reason(response: Any) -> Any:
    candidates = get_field(response, "candidates")
    reason = get_field(candidates[0], "finish_reason") if candidates else None
    return getattr(reason, "value", reason)  # The SDK makes it an enum.


def _parts(response: Any) -> list[Any]:
    if candidates := get_field(response, "candidates"):
        return get_field(get_field(candidates[0], "content"), "parts") or []
    if get_field(response, "prompt_feedback"):  # The prompt was blocked.
        return []
    if get_field(response, "parts") is None:
        raise not_a_response(response, "a GenerateContentResponse, an Interaction or a list of chunks")
    return list(get_field(response, "parts"))
