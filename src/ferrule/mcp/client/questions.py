"""This module relays a server's requests (elicitation, sampling and roots) to the host of the call."""

from contextlib import suppress

from ferrule.core.context import Context
from ferrule.core.data import Json
from ferrule.core.errors import ToolError, Unanswered
from ferrule.core.schema.validation import Validator
from ferrule.mcp.protocol.messages import METHOD_NOT_FOUND, ProtocolError

METHODS = ("elicitation/create", "sampling/createMessage", "roots/list")


async def answer(method: str, params: Json, ctx: Context | None) -> Json:
    """Return the response to a request from a server. Raises `ProtocolError` or `ToolError`."""
    if method == "ping":
        return {}
    if method not in METHODS:
        raise ProtocolError(METHOD_NOT_FOUND, f"Method not found: {method[:100]}")
    if method == "roots/list" and not (ctx and ctx.can_ask("roots")):
        return {"roots": []}
    if ctx is None:
        raise Unanswered("There is nobody to ask: Ferrule cannot tell which call the question belongs to.")
    response = await ctx.request(method, params)
    if response.get("action") == "accept" and "requestedSchema" in params:
        return response | {
            "content": _typed_answers(response.get("content") or {}, params["requestedSchema"])
        }
    return response


def _typed_answers(content: Json, schema: Json) -> Json:
    """Return a form's answers with defaults added and types converted, since a terminal gives 7 as text."""
    fields = schema.get("properties", {}).items()
    defaults = {name: field["default"] for name, field in fields if "default" in field}
    content = defaults | content
    with suppress(ToolError):  # The server decides what to do with an answer that does not fit.
        content = Validator(schema).accept(content)
    return content
