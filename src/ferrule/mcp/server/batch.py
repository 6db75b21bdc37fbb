"""Check the messages of a JSON-RPC batch, and gather their responses into one array."""

from ferrule.core.data import Json, as_table
from ferrule.mcp.protocol.messages import (
    BATCH_VERSION,
    CONVERSATION_KEY,
    INVALID_REQUEST,
    VERSION_KEY,
    Message,
    ProtocolError,
)
from ferrule.mcp.server.connection import ResponseStream


class Batch:
    """A Batch finishes a stream with the responses to some messages, once all of them have ended."""

    def __init__(self, stream: ResponseStream, size: int) -> None:
        self._stream = stream
        self._remaining = size
        self._responses: list[Json] = []

    def add(self, response: Json | None) -> None:
        """Record the end of one message. A notification or a cancelled request has no response."""
        if response is not None:
            self._responses.append(response)
        self._remaining -= 1
        if not self._remaining:
            self._stream.finish(self._responses or None)


def check_batched(message: Message, version: str | None) -> None:
    """Raise `ProtocolError` unless a client of this protocol version may send the message in a batch."""
    meta = as_table(as_table(message.params).get("_meta"))
    if version != BATCH_VERSION or VERSION_KEY in meta:
        problem = f"Only MCP {BATCH_VERSION} has batches. Send one message at a time."
        raise ProtocolError(INVALID_REQUEST, problem, id=message.id)
    if message.method == "initialize" or CONVERSATION_KEY in meta:
        problem = f"Send `initialize`, or a message with {CONVERSATION_KEY}, outside a batch."
        raise ProtocolError(INVALID_REQUEST, problem, id=message.id)
