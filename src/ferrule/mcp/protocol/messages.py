"""JSON-RPC messages and the protocol's constants, for the server and the client."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, get_args

import msgspec

from ferrule.core.context import LogLevel
from ferrule.core.data import MAX_NESTING, Json, as_table, is_large_json, nests_too_deep, without_surrogates

MODERN = "2026-07-28"
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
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
_ID_BYTES = 1000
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
        raise _invalid(data, error) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        # JavaScript writes half an emoji, as cutting a string leaves it. That is JSON, but not Unicode.
        well_formed = re.sub(_SURROGATE_ESCAPE, lambda match: rb"\ufffd" if match[1] else match[0], data)
        if well_formed != data:
            return decode(well_formed)
        raise ProtocolError(PARSE_ERROR, f"Parse error: {error}", id=find_id(data)) from None
    except RecursionError:
        raise ProtocolError(INVALID_REQUEST, _TOO_DEEP, id=find_id(data)) from None
    may_be_too_deep = len(data) > 1000 or data.count(b"{") + data.count(b"[") > MAX_NESTING
    if may_be_too_deep and nests_too_deep(message.params or message.result, MAX_NESTING - 1):
        raise ProtocolError(INVALID_REQUEST, _TOO_DEEP, id=message.id)
    if message.method is None and message.result is None and message.error is None:
        raise ProtocolError(INVALID_REQUEST, "Not a JSON-RPC message: it has no method.", id=message.id)
    message.is_large = is_large_json(data)
    return message


def _invalid(data: bytes | bytearray, error: Exception) -> ProtocolError:
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as syntax_error:
        return ProtocolError(PARSE_ERROR, f"Parse error: {syntax_error}", id=find_id(data))
    if data.lstrip().startswith(b"["):
        return ProtocolError(INVALID_REQUEST, "Batches are not supported. Send one message at a time.")
    return ProtocolError(INVALID_REQUEST, f"Not a JSON-RPC message: {error}", id=find_id(data))


def find_id(data: bytes | bytearray) -> RequestId | None:
    """Return the id of a message that cannot be read whole, so that its sender does not hang."""
    candidates = _id_of(data), leading_id(data), _trailing_id(data)
    return next((id for id in candidates if id is not None), None)


def leading_id(data: bytes | bytearray) -> RequestId | None:
    """Return the id in the start of a message, if it comes before the parameters or the result."""
    head = bytes(data[:_ID_BYTES]).partition(b'"params"')[0].partition(b'"result"')[0]
    return _id_of(head.rstrip(b", \t") + b"}")


def _trailing_id(data: bytes | bytearray) -> RequestId | None:
    """The official TypeScript SDK writes the id last."""
    match = re.search(_TRAILING_ID, bytes(data[-_ID_BYTES:]))
    return _id_of(b"{%b}" % match[1]) if match else None


def _id_of(data: bytes | bytearray) -> RequestId | None:
    with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        id: RequestId = msgspec.json.decode(data, type=_OnlyId).id
        if type(id) in (int, float, str):  # MCP has no fractional ids, but their senders wait too.
            return id
    return None


def encode(message: Json) -> bytes:
    """Write a message. One that has no JSON form becomes an error response with its id."""
    try:
        try:
            return _encode(message)
        except UnicodeEncodeError:
            return _encode(_well_formed(msgspec.to_builtins(message)))
    except (TypeError, ValueError, RecursionError) as error:
        failure = ProtocolError(INTERNAL_ERROR, without_surrogates(f"The answer has no JSON form: {error}"))
        return _encode(failure.response(message.get("id")))


def _well_formed(data: Any) -> Any:
    if isinstance(data, str):
        return without_surrogates(data)
    if isinstance(data, dict):
        return {_well_formed(key): _well_formed(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_well_formed(item) for item in data]
    return data


def client_name(client_info: Any) -> str:
    return str(as_table(client_info).get("name", ""))[:100]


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
        self._pieces.append(piece)
        if self._size > MAX_MESSAGE_BYTES:  # Only its two ends are still of use, since the id is in one.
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
