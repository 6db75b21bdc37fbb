"""This module finds JSON-RPC messages on a line that also holds a server's other output."""

import json
import re
from collections.abc import Iterator

from ferrule.mcp.protocol.messages import Message, ProtocolError, decode

MAX_ATTEMPTS = 32
"""Each attempt may scan to the end of the line, so this limit bounds the time spent on one line."""

_START = re.compile(r'\{\s*"(?:jsonrpc|id|result|error|method|params)"\s*:')


def messages_in(line: bytes) -> Iterator[Message]:
    """Yield the whole JSON-RPC messages within a line. Bytes that are not UTF-8 become U+FFFD."""
    text = line.decode(errors="replace")
    position = 0
    for _ in range(MAX_ATTEMPTS):
        start = _START.search(text, position)
        if start is None:
            return
        position = start.end()
        try:
            _, position = json.JSONDecoder().raw_decode(text, start.start())
            message = decode(text[start.start() : position].encode())
        except (ValueError, RecursionError, ProtocolError):
            continue
        yield message
