"""Read and write JSON-RPC messages, and define MCP's constants.

MCP has two eras. A *legacy* client starts a session with `initialize`. A *modern* client, from revision
2026-07-28 on, has no session, and puts its version and capabilities in the `_meta` of every request.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, get_args

import msgspec

from ferrule.core.context import LogLevel
from ferrule.core.data import MAX_NESTING, Json, as_table, is_large_json, nests_too_deep, without_surrogates

MODERN = "2026-07-28"
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
BATCH_VERSION = "2025-03-26"
"""This is the only revision that has JSON-RPC batches."""
MAX_BATCH_MESSAGES = 100
MAX_MESSAGE_BYTES = 32 * 2**20
LIST_KINDS = ("tools", "resources", "prompts")
CALL_METHODS = frozenset(["tools/call", "resources/read", "prompts/get"])
LOG_LEVELS: tuple[str, ...] = get_args(LogLevel)

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_KEY = "io.modelcontextprotocol/clientInfo"
SERVER_KEY = "io.modelcontextprotocol/serverInfo"
LOG_LEVEL_KEY = "io.modelcontextprotocol/logLevel"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"
CONVERSATION_KEY = "ferrule/conversation"
TASK_LOG_KEY = "ferrule/log"
STRUCTURED_KEY = "ferrule/structured"
UNTRUSTED_KEY = "ferrule/untrusted"
WRAPPED_KEY = "ferrule/wrapped"
APPS = "io.modelcontextprotocol/ui"
TASKS = "io.modelcontextprotocol/tasks"

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
LEGACY_RESOURCE_NOT_FOUND = -32002
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022

RequestId = int | str
Send = Callable[[Json], None]


class Message(msgspec.Struct, gc=False):
    """A Message is a request (method and id), a notification (method alone) or a response (id alone)."""

    jsonrpc: Literal["2.0"]
    id: RequestId | None = None
    method: str | None = None
    params: Json | None = None
    result: Json | None = None
    error: Json | None = None
    is_large: bool = True
    """Checking a large message would hold up other calls. `decode` always sets this, so a sender cannot."""


class LogLine(msgspec.Struct):
    """A LogLine is one `ctx.log` of a task, as `tasks/get` gives it under `TASK_LOG_KEY`."""

    number: int
    level: LogLevel
    data: str


class ProtocolError(Exception):
    """A ProtocolError is a JSON-RPC error. Its `id` is that of the request which caused it, if known."""

    def __init__(self, code: int, message: str, data: Any = None, id: RequestId | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.data = data
        self.id = id

    def response(self, id: RequestId | None = None) -> Json:
        """Return the error response for the request with this id, or else with the error's own."""
        response: Json = {"jsonrpc": "2.0", "error": {"code": self.code, "message": str(self)}}
        if self.data is not None:
            response["error"]["data"] = self.data
        if id is None:
            id = self.id
        if id is not None:
            response["id"] = id
        return response


class UnexpectedBatchError(ProtocolError):
    """`decode` raises this for a JSON array. A reader that accepts batches then calls `split_batch`."""

    def __init__(self) -> None:
        super().__init__(INVALID_REQUEST, "Expected one JSON-RPC message, and got a batch.")


def too_large() -> ProtocolError:
    return ProtocolError(INVALID_REQUEST, f"The message is larger than {MAX_MESSAGE_BYTES >> 20} MiB.")


_decode = msgspec.json.Decoder(Message).decode
_encode = msgspec.json.Encoder().encode
_TOO_DEEP = f"The message nests deeper than {MAX_NESTING} levels."
_ID_BYTES = 1000
"""The id of an unreadable message is looked for in this many bytes at each end."""
_BYTES_PER_OBJECT = len('{"":}')
# An escaped backslash and a whole pair are matched too, so that neither is taken for a lone surrogate.
_SURROGATE_ESCAPE = rb"\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(\\u[dD][89a-fA-F][0-9a-fA-F]{2})"
_TRAILING_ID = rb',\s*("id"\s*:\s*(?:-?\d+|"[^"]*"))\s*(?:,\s*"(?:jsonrpc|method)"\s*:\s*"[^"]*"\s*)*}\s*$'


class _OnlyId(msgspec.Struct):
    id: Any = None


def decode(data: bytes | bytearray) -> Message:
    """Read a message, in which a lone surrogate becomes U+FFFD. Raises `ProtocolError`."""
    try:
        message = _decode(data)
    except msgspec.ValidationError as error:
        raise _explain_invalid(data, error) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        well_formed = _replace_lone_surrogates(data)
        if well_formed != data:
            return decode(well_formed)
        raise ProtocolError(PARSE_ERROR, f"Parse error: {error}", id=find_id(data)) from None
    except RecursionError:
        raise ProtocolError(INVALID_REQUEST, _TOO_DEEP, id=find_id(data)) from None
    may_be_too_deep = len(data) > MAX_NESTING * _BYTES_PER_OBJECT or data.find(b"[") >= 0
    if may_be_too_deep and nests_too_deep(message.params or message.result, MAX_NESTING - 1):
        raise ProtocolError(INVALID_REQUEST, _TOO_DEEP, id=message.id)
    if message.method is None and message.result is None and message.error is None:
        raise ProtocolError(INVALID_REQUEST, "Not a JSON-RPC message: it has no method.", id=message.id)
    message.is_large = is_large_json(data)
    return message


def split_batch(data: bytes) -> list[bytes]:
    """Return the still encoded messages of a batch. Raises `ProtocolError`."""
    try:
        items = msgspec.json.decode(_replace_lone_surrogates(data), type=list[msgspec.Raw])
    except RecursionError:
        raise ProtocolError(INVALID_REQUEST, _TOO_DEEP) from None
    if not 1 <= len(items) <= MAX_BATCH_MESSAGES:
        raise ProtocolError(INVALID_REQUEST, f"A batch must have 1 to {MAX_BATCH_MESSAGES} messages.")
    return [bytes(item) for item in items]


def _replace_lone_surrogates(data: bytes | bytearray) -> bytes:
    """Return JSON with U+FFFD for each half of an emoji, which JavaScript writes if a string is cut there."""
    return re.sub(_SURROGATE_ESCAPE, lambda escape: rb"\ufffd" if escape[1] else escape[0], data)


def _explain_invalid(data: bytes | bytearray, error: Exception) -> ProtocolError:
    # The decoder stops at the first wrong type, so a syntax error may lie behind it.
    try:
        msgspec.json.decode(_replace_lone_surrogates(data), type=msgspec.Raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as syntax_error:
        return ProtocolError(PARSE_ERROR, f"Parse error: {syntax_error}", id=find_id(data))
    if data.lstrip().startswith(b"["):
        return UnexpectedBatchError()
    return ProtocolError(INVALID_REQUEST, f"Not a JSON-RPC message: {error}", id=find_id(data))


def find_id(data: bytes | bytearray) -> RequestId | None:
    """Return the id of a message that cannot be read whole, so that its sender does not hang."""
    for find in (_id_of, leading_id, _trailing_id):
        id = find(data)
        if id is not None:
            return id
    return None


def leading_id(data: bytes | bytearray) -> RequestId | None:
    """Return the id in the start of a message, if it comes before the parameters or the result."""
    head = bytes(data[:_ID_BYTES]).partition(b'"params"')[0].partition(b'"result"')[0]
    return _id_of(head.rstrip(b", \t") + b"}")


def _trailing_id(data: bytes | bytearray) -> RequestId | None:
    """Return the id at the end of a message, which is where the official TypeScript SDK writes it."""
    match = re.search(_TRAILING_ID, bytes(data[-_ID_BYTES:]))
    return _id_of(b"{%b}" % match[1]) if match else None


def _id_of(data: bytes | bytearray) -> RequestId | None:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        id: RequestId = msgspec.json.decode(data, type=_OnlyId).id
        if type(id) in (int, float, str):  # MCP has no fractional ids, but their senders wait too.
            return id
    return None


def encode(message: Json | list[Json]) -> bytes:
    """Write a message or a batch. A message that has no JSON form becomes an error response with its id."""
    try:
        try:
            return _encode(message)
        except UnicodeEncodeError:
            return _encode(_well_formed(msgspec.to_builtins(message)))
    except (TypeError, ValueError, RecursionError) as error:
        if isinstance(message, list):
            return b"[%b]" % b",".join(map(encode, message))
        failure = ProtocolError(INTERNAL_ERROR, without_surrogates(f"The response has no JSON form: {error}"))
        return _encode(failure.response(message.get("id")))


def _well_formed(data: Any) -> Any:
    """Return a copy of JSON data with the lone surrogates in its keys and strings escaped."""
    if isinstance(data, str):
        return without_surrogates(data)
    if isinstance(data, dict):
        return {_well_formed(key): _well_formed(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_well_formed(item) for item in data]
    return data


def client_name(client_info: Any) -> str:
    """Return the name in a client's `clientInfo`, or an empty string."""
    return str(as_table(client_info).get("name", ""))[:100]


def notification(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params}


class Lines:
    """Lines cuts a byte stream into lines, and keeps only the two ends of a line that is too large."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._size = 0

    def feed(self, data: bytes) -> list[bytes | ProtocolError]:
        """Return the lines that some bytes complete, with an error in place of each that is too large."""
        if data.find(b"\n") < 0:  # This is much quicker than `split`, and most of a long line ends here.
            self._hold(data)
            return []
        complete_lines = data.split(b"\n")
        rest = complete_lines.pop()
        lines: list[bytes | ProtocolError] = list(complete_lines)
        if self._size:
            self._hold(complete_lines[0])
            lines[0] = self._take()
        if rest:
            self._hold(rest)
        return lines

    def _hold(self, piece: bytes) -> None:
        self._size += len(piece)
        self._pieces.append(piece)
        if self._size > MAX_MESSAGE_BYTES:  # The id is at one of the two ends.
            held = b"".join(self._pieces)
            self._pieces = [held[:_ID_BYTES], b"\0", held[-_ID_BYTES:]]

    def _take(self) -> bytes | ProtocolError:
        line, size = b"".join(self._pieces), self._size
        self._pieces, self._size = [], 0
        if size <= MAX_MESSAGE_BYTES:
            return line
        error = too_large()
        error.id = find_id(line)
        return error
