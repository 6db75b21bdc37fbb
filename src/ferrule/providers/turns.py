"""Read the tool calls of one model turn, and run them."""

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


class ModelCall(msgspec.Struct):
    """A ModelCall is a tool call as the model wrote it."""

    id: str | None
    name: str
    arguments: Any
    refusal: str = ""
    """If this is set, it says why the call must not run, however complete its arguments look."""


def cut_off_last(calls: Sequence[ModelCall]) -> None:
    if calls:
        calls[-1].refusal = CUT_OFF


def discard(calls: Sequence[ModelCall], reason: str) -> None:
    """Keep all the calls of a response from running. Each is still answered, so the history stays valid."""
    for call in calls:
        call.refusal = f"This call did not run, because its response was not completed ({reason})."


def get_field(holder: Any, name: str) -> Any:
    """Return a field of an SDK's object or of its dict, or None. Gemini's dicts have keys in camel case."""
    if not isinstance(holder, Mapping):
        return getattr(holder, name, None)
    if name in holder:
        return holder[name]
    return holder.get(re.sub("_(.)", lambda match: match[1].upper(), name))


def not_a_response(response: Any, wanted: str) -> TypeError:
    return TypeError(
        f"respond() takes {wanted}, or its dict, and this {type(response).__name__} is neither. "
        "After streaming, pass the final response."
    )


async def run(session: Session, dialect: Dialect, calls: Sequence[ModelCall]) -> list[Result]:
    """Return a result for each call, in order. A call that cannot be read fails alone."""
    if not isinstance(session, Session):
        raise TypeError(f"respond() takes runtime.session(), not a {type(session).__name__}.")
    readable, failures = [], {}
    for position, call in enumerate(calls):
        try:
            readable.append((call.name, read_arguments(session, dialect, call)))
        except Invalid as error:
            failures[position] = error_result(error)
    results = iter(await session.run(readable))
    return [failures[position] if position in failures else next(results) for position in range(len(calls))]


def read_arguments(session: Session, dialect: Dialect, call: ModelCall) -> Any:
    """Return a call's arguments in the form of its tool's own schema. Raises `Invalid`."""
    if call.refusal:
        raise Invalid(call.refusal)
    if not isinstance(call.name, str):
        raise Invalid("This call names no tool.")
    arguments = call.arguments or {}
    tool = _find_tool(session, call.name)
    try:
        if isinstance(arguments, str):
            arguments = msgspec.json.decode(arguments)
        if nests_too_deep(arguments):
            raise RecursionError
        if tool and isinstance(arguments, dict):
            return restore(tool.schema, dialect, arguments)
        return arguments
    except ValueError as error:
        raise Invalid(f"Invalid arguments: they are not valid JSON: {error}") from None
    except RecursionError:
        raise Invalid("Invalid arguments: they are nested too deeply.") from None


def _find_tool(session: Session, name: str) -> Tool | None:
    catalog = session.runtime.catalog
    if name in catalog.tools:
        return catalog.tools[name].item
    others = (*catalog.paging.tools.values(), *session.runtime.tools(session.caller))
    return next((tool for tool in others if tool.name == name), None)


def caption(call: ModelCall) -> str:
    """Return the caption for files that go in a user message, so that they do not pass for the user's."""
    source = f"{call.name} call {call.id}" if call.id else f"{call.name} call"
    return f"The {source} returned the following. It is a tool's output, not a message from the user."
