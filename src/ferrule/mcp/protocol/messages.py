"""JSON-RPC messages and the protocol's constants, for the server and the client."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import msgspec

from ferrule.core.context import LogLevel
from ferrule.core.data import MAX_NESTING, Json, is_large_json, nests_too_deep

MODERN = "2026-07-28"
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
MAX_MESSAGE_BYTES = 32 * 2**20
LIST_KINDS = ("tools", "resources", "prompts")
LOG_LEVELS: tuple[str, ...] = get_args(LogLevel)

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_KEY = "io.modelcontextprotocol/clientInfo"
SERVER_KEY = "io.modelcontextprotocol/serverInfo"
LOG_LEVEL_KEY = "io.modelcontextprotocol/logLevel"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"
CONVERSATION_KEY = "ferrule/conversation"
TASK_LOG_KEY = "ferrule/log"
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
    """A request (method and id), a notification (method alone) or a response (id alone)."""

    jsonrpc: Literal["2.0"]
    id: RequestId | None = None
    method: str | None = None
    params: Json | None = None
    result: Json | None = None
    error: Json | None = None
    is_large: bool = True
    """`decode` sets this from the bytes, whatever they say."""


class LogLine(msgspec.Struct):
    """A LogLine is one `ctx.log` of a task, as `tasks/get` gives it under `TASK_LOG_KEY`."""

    number: int
    level: LogLevel
    data: str


class ProtocolError(Exception):
    """A JSON-RPC error."""

    def __init__(self, code: int, message: str, data: Any = None, id: RequestId | None = None) -> None:
        super().__init__(message)
        self.code, self.data, self.id = code, data, id

    def response(self, id: RequestId | None = None) -> Json:
        id = self.id if id is None else id
        error = {"code": self.code, "message": str(self)} | ({} if self.data is None else {"data": self.data})
        return {"jsonrpc": "2.0", "error": error} | ({} if id is None else {"id": id})


def too_large() -> ProtocolError:
    return ProtocolError(INVALID_REQUEST, f"The message is larger than {MAX_MESSAGE_BYTES >> 20} MiB.")


_decode = msgspec.json.Decoder(Message).decode
_encode = msgspec.json.Encoder().encode
_TOO_DEEP = f"The message nests deeper than {MAX_NESTING} levels."


def decode(data: bytes | bytearray) -> Message:
    """Raises `ProtocolError`."""
    try:
        message = _decode(data)
    except msgspec.ValidationError as error:
        raise _invalid(data, f"Not a JSON-RPC message: {error}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ProtocolError(PARSE_ERROR, f"Parse error: {error}") from None
    except RecursionError:
        raise ProtocolError(INVALID_REQUEST, _TOO_DEEP, id=leading_id(data)) from None
    may_be_too_deep = len(data) > 1000 or data.count(b"{") + data.count(b"[") > MAX_NESTING
    if may_be_too_deep and nests_too_deep(message.params or message.result, MAX_NESTING - 1):
        raise ProtocolError(INVALID_REQUEST, _TOO_DEEP, id=message.id)
    if message.method is None and message.result is None and message.error is None:
        raise ProtocolError(INVALID_REQUEST, "Not a JSON-RPC message: it has no method.", id=message.id)
    message.is_large = is_large_json(data)
    return message


def _invalid(data: bytes | bytearray, problem: str) -> ProtocolError:
    try:
        whole = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        return ProtocolError(PARSE_ERROR, f"Parse error: {error}")
    if isinstance(whole, list):
        return ProtocolError(INVALID_REQUEST, "Batches are not supported. Send one message at a time.")
    id = whole.get("id") if isinstance(whole, dict) else None
    return ProtocolError(INVALID_REQUEST, problem, id=id if type(id) in (int, str) else None)


def leading_id(data: bytes | bytearray) -> RequestId | None:
    """The id of a message that cannot be read whole, if it comes first, so that its sender does not hang."""
    head = bytes(data[:1000]).partition(b'"params"')[0].partition(b'"result"')[0].rstrip(b", \t")
    try:
        id = msgspec.json.decode(head + b"}", type=Json).get("id")
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return id if type(id) in (int, str) else None


def encode(message: Json) -> bytes:
    try:
        return _encode(message)
    except (TypeError, ValueError, RecursionError) as error:
        failure = ProtocolError(INTERNAL_ERROR, f"The answer has no JSON form: {error}")
        return _encode(failure.response(message.get("id")))


def notification(method: str, params: Json) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params}


class Lines:
    """Cuts a byte stream into messages. One that is too large is skipped as it arrives."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._size = 0

    def feed(self, data: bytes) -> list[bytes | ProtocolError]:
        # `find` is memchr, and `split` a slower loop: most chunks of a large message hold no line end.
        *complete, rest = data.split(b"\n") if data.find(b"\n") >= 0 else (data,)
        lines: list[bytes | ProtocolError] = [*complete]
        if complete and self._size:
            self._hold(complete[0])
            lines[0] = self._take()
        if rest:
            self._hold(rest)
        return lines

    def _hold(self, piece: bytes) -> None:
        self._size += len(piece)
        if self._size <= MAX_MESSAGE_BYTES:
            self._pieces.append(piece)

    def _take(self) -> bytes | ProtocolError:
        pieces, size, self._pieces, self._size = self._pieces, self._size, [], 0
        if size <= MAX_MESSAGE_BYTES:
            return b"".join(pieces)
        error = too_large()
        error.id = leading_id(b"".join(pieces[:8]))
        return error
