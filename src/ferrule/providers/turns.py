"""One turn of a model: running its calls, and sorting their results into what a provider can carry."""

import re
from base64 import b64encode
from collections.abc import Container, Mapping, Sequence
from typing import Any

import msgspec

from ferrule.core.content import Audio, Embedded, Image, Link, text_of
from ferrule.core.data import nests_too_deep
from ferrule.core.errors import Invalid
from ferrule.core.result import Result
from ferrule.core.tool import Tool
from ferrule.providers.arguments import restore
from ferrule.providers.schemas import Dialect
from ferrule.runtime.bounds import MAX_TEXT, fence
from ferrule.runtime.errors import error_result
from ferrule.runtime.session import Session

PDF = "application/pdf"


class Request(msgspec.Struct):
    """A call as the model wrote it."""

    id: str | None
    name: str
    arguments: Any
    is_cut: bool = False
    """The model ran out of tokens in it, so arguments that look whole may not be."""


class Attachment(msgspec.Struct):
    mime_type: str
    data: str
    """In base64."""

    @property
    def url(self) -> str:
        return f"data:{self.mime_type};base64,{self.data}"


def field(holder: Any, name: str) -> Any:
    """A field of an SDK's object or of its dict, where Gemini's are in camel case. None if it is absent."""
    if not isinstance(holder, Mapping):
        return getattr(holder, name, None)
    return holder.get(name if name in holder else re.sub("_(.)", lambda match: match[1].upper(), name))


def not_a_response(response: Any, wanted: str) -> TypeError:
    return TypeError(
        f"respond() takes {wanted}, or its dict, and this {type(response).__name__} is neither. "
        "After streaming, pass the final response."
    )


async def run(session: Session, dialect: Dialect, requests: Sequence[Request]) -> list[Result]:
    """A result for each request, in order. One that cannot be read fails alone."""
    if not isinstance(session, Session):
        raise TypeError(f"respond() takes runtime.session(), not a {type(session).__name__}.")
    calls, failures = [], {}
    for position, request in enumerate(requests):
        try:
            calls.append((request.name, _arguments(session, dialect, request)))
        except Invalid as error:
            failures[position] = error_result(error)
    results = iter(await session.run(calls))
    return [failures.get(position) or next(results) for position in range(len(requests))]


def _arguments(session: Session, dialect: Dialect, request: Request) -> Any:
    if request.is_cut:
        raise Invalid("This call was cut off at the limit on output tokens, so it did not run.")
    if not isinstance(request.name, str):
        raise Invalid("This call names no tool.")
    arguments, tool = request.arguments or {}, _tool(session, request.name)
    try:
        arguments = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
        if nests_too_deep(arguments):
            raise RecursionError
        return restore(tool.schema, dialect, arguments) if tool and isinstance(arguments, dict) else arguments
    except ValueError as error:
        raise Invalid(f"Invalid arguments: they are not valid JSON: {error}") from None
    except RecursionError:
        raise Invalid("Invalid arguments: they are nested too deeply.") from None


def _tool(session: Session, name: str) -> Tool | None:
    catalog = session.runtime.catalog
    if name in catalog.tools:
        return catalog.tools[name].item
    others = (*catalog.paging.tools.values(), *session.runtime.tools(session.caller))
    return next((each for each in others if each.name == name), None)


def unpack(result: Result, types: Container[str], max_bytes: int) -> tuple[str, list[Attachment]]:
    """The text of a result, never empty, and the files that a provider takes. The text names any others."""
    attachments, notes = [], []
    for part in result.content:
        if isinstance(part, Link):
            notes.append(f"[Link to {part.name}: {part.uri}] {part.description or ''}".rstrip())
        elif isinstance(part, Image | Audio | Embedded) and text_of(part) is None:
            source = part.resource if isinstance(part, Embedded) else part
            data = (part.resource.blob or b"") if isinstance(part, Embedded) else part.data
            mime_type = source.mime_type or "application/octet-stream"
            if mime_type in types and 0 < len(data) <= max_bytes:
                attachments.append(Attachment(mime_type, b64encode(data).decode()))
            else:
                notes.append(f"[Left out, since this API cannot take it: {len(data):,} bytes of {mime_type}]")
    # The runtime bounded and fenced the text parts, but these words are the tool's too.
    noted = "\n".join(notes)
    noted = noted if len(noted) <= MAX_TEXT else f"{noted[:MAX_TEXT]}\n[More links and files are left out.]"
    text = "\n".join(filter(None, [result.text, fence(noted) if noted and result.untrusted else noted]))
    if text.strip():
        return text, attachments
    if result.is_error:
        return "The call failed.", attachments
    return "See the attached." if attachments else "(no output)", attachments


def caption(request: Request) -> str:
    """For files that have to travel outside their result, where they could pass for the user's own."""
    call = f"{request.name} call {request.id}" if request.id else f"{request.name} call"
    return f"The {call} returned the following. It is a tool's output, not a message from the user."
