"""Gemini's generateContent and Interactions APIs."""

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
from ferrule.providers.turns import Request, caption, cut_off_last, discard, field, not_a_response, run
from ferrule.runtime.session import Session

# A request may have 20 MB, with its files in base64. The API scales an image to this side by itself.
FILES = FileLimits(("image/png", "image/jpeg", "image/webp", PDF), max_bytes=14_000_000, max_side=3072)
_COMPLETED = (None, "STOP", "FINISH_REASON_UNSPECIFIED")
_OUT_OF_TOKENS = ("MAX_TOKENS", "CONTINUATION")


def _keeps(keyword: str, value: Any) -> bool:
    if keyword == "enum":
        return not any(isinstance(each, bool) for each in value)
    return keyword in ("format", "minimum", "maximum", "minItems", "maxItems")


def _spell(tools: list[Declaration]) -> list[Json]:
    functions = [
        {"name": each.name, "description": each.description, "parametersJsonSchema": each.schema}
        for each in tools
    ]
    return [{"functionDeclarations": functions}] if functions else []


def _spell_for_interactions(tools: list[Declaration]) -> list[Json]:
    return [
        {"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.schema}
        for tool in tools
    ]


_DIALECT = Dialect(_keeps, re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}"), required_loops=False)
GENERATE_CONTENT = Format("Gemini", _spell, _DIALECT, max_tools=512)
INTERACTIONS = replace(GENERATE_CONTENT, spell=_spell_for_interactions)


def tools(
    runtime: Runtime,
    *,
    api: Literal["generate_content", "interactions"] = "generate_content",
    caller: Caller | None = None,
) -> list[Any]:
    """Return the request's `tools`."""
    if api not in ("generate_content", "interactions"):
        raise ValueError(f'api is "generate_content" or "interactions", not {api!r}')
    return (INTERACTIONS if api == "interactions" else GENERATE_CONTENT).offer(runtime, caller)


async def respond(session: Session, response: Any) -> Any:
    """Run the calls of either API's response, or of the list of a stream's chunks or events.

    For generateContent this returns the user content with their results, or None if there was no call.
    For an interaction it returns the next `input`, which is then empty.
    """
    if isinstance(response, list) and response:
        is_interaction = field(response[0], "event_type") is not None
        response = interactions.interaction_from(response) if is_interaction else _response_from(response)
    if field(response, "steps") is None:
        return await _respond_to_content(session, response)
    requests = interactions.requests_in(response)
    answers = zip(requests, await run(session, _DIALECT, requests), strict=True)
    return [await interactions.result_step(request, result, FILES) for request, result in answers]


def model_turn(chunks: list[Any]) -> Json:
    """Join the chunks of a generateContent stream into the one content to add to the history."""
    parts = []
    for chunk in chunks:
        if field(chunk, "candidates"):  # A chunk may hold only the count of tokens.
            parts += _parts(chunk)
    return {"role": "model", "parts": parts}


def _response_from(chunks: list[Any]) -> Json:
    if not any(field(chunk, "candidates") or field(chunk, "prompt_feedback") for chunk in chunks):
        raise not_a_response(chunks, "a list of GenerateContentResponse chunks")
    reasons = [reason for chunk in chunks if (reason := _finish_reason(chunk))]
    finish_reason = reasons[-1] if reasons else "the stream ended early"
    candidate = {"content": model_turn(chunks), "finish_reason": finish_reason}
    return {"candidates": [candidate], "model_version": field(chunks[0], "model_version")}


async def _respond_to_content(session: Session, response: Any) -> Json | None:
    requests = _requests_in(response)
    # Before Gemini 3, a file inside a function response fails the request. So can one beside several.
    is_early = re.search(r"gemini-[12]\.", field(response, "model_version") or "")
    limits = NO_FILES if is_early and len(requests) > 1 else FILES
    parts: list[Json] = []
    loose_files: list[Json] = []
    for request, result in zip(requests, await run(session, _DIALECT, requests), strict=True):
        text, attachments = await unpack(result, limits)
        files = [{"inlineData": {"mimeType": file.mime_type, "data": file.base64}} for file in attachments]
        answer: Json = {"name": request.name, "response": {"error" if result.is_error else "output": text}}
        if request.id:
            answer["id"] = request.id
        if files and is_early:
            loose_files += [{"text": caption(request)}, *files]
        elif files:
            answer["parts"] = files
        parts.append({"functionResponse": answer})
    return {"role": "user", "parts": parts + loose_files} if parts else None


def _requests_in(response: Any) -> list[Request]:
    parts = _parts(response)
    calls = [call for part in parts if (call := field(part, "function_call"))]
    if any(field(call, "partial_args") or field(call, "will_continue") for call in calls):
        raise TypeError("respond() takes whole calls. Leave stream_function_call_arguments off.")
    requests = [Request(field(call, "id"), field(call, "name"), field(call, "args")) for call in calls]
    finish_reason = _finish_reason(response)
    if finish_reason in _OUT_OF_TOKENS:
        if calls and field(parts[-1], "function_call"):
            cut_off_last(requests)
    elif finish_reason not in _COMPLETED:
        discard(requests, finish_reason)
    return requests


def _finish_reason(response: Any) -> Any:
    candidates = field(response, "candidates")
    reason = field(candidates[0], "finish_reason") if candidates else None
    return getattr(reason, "value", reason)  # The SDK makes it an enum.


def _parts(response: Any) -> list[Any]:
    if candidates := field(response, "candidates"):
        return field(field(candidates[0], "content"), "parts") or []
    if field(response, "prompt_feedback"):  # The prompt was blocked.
        return []
    if field(response, "parts") is None:
        raise not_a_response(response, "a GenerateContentResponse, an Interaction or a list of chunks")
    return list(field(response, "parts"))
