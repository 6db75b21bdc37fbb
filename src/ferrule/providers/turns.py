"""One turn of a model: reading its calls, and running them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from ferrule.core.data import nests_too_deep
from ferrule.core.errors import Invalid
from ferrule.core.result import Result
from ferrule.core.tool import Tool
from ferrule.providers.arguments import restore
from ferrule.providers.schemas import Dialect
from ferrule.runtime.errors import error_result
from ferrule.runtime.session import Session

CUT_OFF = "This call was cut off at the limit on output tokens, so it did not run."


class Request(msgspec.Struct):
    """A call as the model wrote it."""

    id: str | None
    name: str
    arguments: Any
    obstacle: str = ""
    """Why it must not run, however whole its arguments look."""


def cut_off_last(requests: Sequence[Request]) -> None:
    if requests:
        requests[-1].obstacle = CUT_OFF


def discard(requests: Sequence[Request], reason: str) -> None:
    """Keep all the calls of a response from running. Each is still answered, so the history stays valid."""
    for request in requests:
        request.obstacle = f"This call did not run, because its response was not completed ({reason})."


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
            calls.append((request.name, read_arguments(session, dialect, request)))
        except Invalid as error:
            failures[position] = error_result(error)
    results = iter(await session.run(calls))
    return [failures.get(position) or next(results) for position in range(len(requests))]


def read_arguments(session: Session, dialect: Dialect, request: Request) -> Any:
    """Return a request's arguments as its tool's own schema spells them. Raises `Invalid`."""
    if request.obstacle:
        raise Invalid(request.obstacle)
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


def caption(request: Request) -> str:
    """For files that have to travel outside their result, where they could pass for the user's own."""
    call = f"{request.name} call {request.id}" if request.id else f"{request.name} call"
    return f"The {call} returned the following. It is a tool's output, not a message from the user."
