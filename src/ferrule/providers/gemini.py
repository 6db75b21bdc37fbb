"""Gemini's generateContent API."""

import re
from typing import Any

from ferrule.assembly import Runtime
from ferrule.core.data import Json
from ferrule.core.verdict import Caller
from ferrule.providers.formats import Declaration, Format
from ferrule.providers.schemas import Dialect
from ferrule.providers.turns import PDF, Request, caption, field, not_a_response, run, unpack
from ferrule.runtime.session import Session

MAX_FILE_BYTES = 14_000_000  # A request may have 20 MB, with its files in base64.
_FILE_TYPES = ("image/png", "image/jpeg", "image/webp", PDF)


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


_DIALECT = Dialect(_keeps, re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}"), required_loops=False)
GENERATE_CONTENT = Format("Gemini", _spell, _DIALECT, max_tools=512)


def tools(runtime: Runtime, *, caller: Caller | None = None) -> list[Any]:
    """The request's `tools`: one entry, which declares every function."""
    return GENERATE_CONTENT.offer(runtime, caller)


async def respond(session: Session, response: Any) -> Any:
    """Run the calls of a response. Returns the user content with their results, or None if it made none."""
    calls = [call for part in _parts(response) if (call := field(part, "function_call"))]
    requests = [Request(field(call, "id"), field(call, "name"), field(call, "args")) for call in calls]
    # Before Gemini 3, a file inside a function response fails the request. So can one beside several.
    is_early = re.search(r"gemini-[12]\.", field(response, "model_version") or "")
    file_types = () if is_early and len(requests) > 1 else _FILE_TYPES
    parts: list[Json] = []
    loose_files: list[Json] = []
    for request, result in zip(requests, await run(session, _DIALECT, requests), strict=True):
        text, attachments = unpack(result, file_types, MAX_FILE_BYTES)
        files = [{"inlineData": {"mimeType": each.mime_type, "data": each.data}} for each in attachments]
        answer: Json = {"name": request.name, "response": {"error" if result.is_error else "output": text}}
        if request.id:
            answer["id"] = request.id
        if files and is_early:
            loose_files += [{"text": caption(request)}, *files]
        elif files:
            answer["parts"] = files
        parts.append({"functionResponse": answer})
    return {"role": "user", "parts": parts + loose_files} if parts else None


def _parts(response: Any) -> list[Any]:
    if candidates := field(response, "candidates"):
        return field(field(candidates[0], "content"), "parts") or []
    if field(response, "prompt_feedback"):  # The prompt was blocked.
        return []
    if field(response, "parts") is None:
        raise not_a_response(response, "a GenerateContentResponse or its content")
    return list(field(response, "parts"))
