"""Putting a server's questions to the host of the call that they belong to."""

from contextlib import suppress

from ferrule.core.context import Context
from ferrule.core.data import Json
from ferrule.core.errors import ToolError, Unanswered
from ferrule.core.schema.validation import Validator
from ferrule.mcp.protocol.messages import METHOD_NOT_FOUND, ProtocolError

METHODS = ("elicitation/create", "sampling/createMessage", "roots/list")


async def answer(method: str, params: Json, ctx: Context | None) -> Json:
    """Raises `ProtocolError` or `ToolError`."""
    if method == "ping":
        return {}
    if method not in METHODS:
        raise ProtocolError(METHOD_NOT_FOUND, f"Method not found: {method[:100]}")
    if method == "roots/list" and not (ctx and ctx.can_ask("roots")):
        return {"roots": []}
    if ctx is None:
        raise Unanswered("There is nobody to ask: the question belongs to no one conversation's call.")
    response = await ctx.request(method, params)
    if response.get("action") == "accept" and "requestedSchema" in params:
        return response | {"content": _completed(response.get("content") or {}, params["requestedSchema"])}
    return response


def _completed(content: Json, schema: Json) -> Json:
    """A form's answers with its defaults, and in its types: at a terminal, 7 is typed as text."""
    fields = schema.get("properties", {}).items()
    content = {name: field["default"] for name, field in fields if "default" in field} | content
    with suppress(ToolError):  # The server knows best what to do with an answer that does not fit.
        content = Validator(schema).accept(content)
    return content
