"""Define `Request`, which follows one of a client's requests from its arrival to its response."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from typing import Protocol, TypeVar

from ferrule.core.content import Audio, Link, Part, Text
from ferrule.core.context import LogLevel
from ferrule.core.data import Json, as_table
from ferrule.core.errors import Invalid, NotFound, Refused, ToolError, Unanswered
from ferrule.core.masking import mask
from ferrule.core.result import Result, copy_result
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller
from ferrule.mcp.protocol import messages
from ferrule.mcp.protocol.messages import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    LOG_LEVELS,
    Message,
    ProtocolError,
    RequestId,
    notification,
)
from ferrule.mcp.protocol.objects import result_object
from ferrule.mcp.server.batch import Batch
from ferrule.mcp.server.callbacks import McpCallbacks
from ferrule.mcp.server.connection import Connection, ResponseStream
from ferrule.mcp.server.metrics import Counts
from ferrule.mcp.server.structured import has_app, result_for_program, structured_for_model
from ferrule.runtime.errors import error_result
from ferrule.runtime.session import Session

T = TypeVar("T")
QUESTION_SECONDS = 15 * 60
Method = Callable[["Request"], Awaitable[Json]]
"""A Method handles one kind of request, and returns its result."""


class RequestOwner(Protocol):
    """A RequestOwner is the part of the server that a request needs."""

    info: Json
    result_meta: Json
    stopping: asyncio.Future[None]
    counts: Counts | None

    def description(self) -> Json: ...

    async def require_input(self, request: "Request", key: str | None, question: Json) -> Json: ...


class Request(McpCallbacks):
    """A Request is one MCP request that the server is working on.

    It also serves as its call's client callbacks, so a tool's progress, logs and questions go through it.
    """

    task: asyncio.Task[None] | None = None
    """This task works on the request. It is None if the request ended without waiting, or was cancelled."""
    _last_progress = float("-inf")

    def __init__(
        self,
        server: RequestOwner,
        id: RequestId,
        message: Message,
        connection: Connection,
        session: Session,
        stream: ResponseStream,
        batch: Batch | None,
    ) -> None:
        self.server = server
        self.id = id
        self.method = message.method or ""
        self.params = message.params or {}
        self.is_large = message.is_large
        self.connection = connection
        self.session = session
        self.stream: ResponseStream | None = stream
        """The response goes to this stream. It is None once the client has had a response."""
        self._batch = batch
        self._raw_headers = stream.headers
        meta = self.params.get("_meta")
        self.meta: Json = meta if isinstance(meta, dict) else {}
        self.modern = messages.VERSION_KEY in self.meta
        connection.running[id] = self

    @property
    def capabilities(self) -> Json:
        return self.meta[messages.CAPABILITIES_KEY] if self.modern else self.connection.capabilities

    @property
    def headers(self) -> Mapping[str, str]:
        headers = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in self._raw_headers.items()
        }
        headers.pop("authorization", None)  # The caller's token is for this server alone.
        return headers

    def param(self, name: str, kind: type[T], default: T | None = None) -> T:
        """Return a parameter or its default. Raises `ProtocolError` unless that is of this type."""
        value = self.params.get(name)
        if value is None:
            value = default
        if not isinstance(value, kind):
            raise ProtocolError(INVALID_PARAMS, f"{self.method} needs `{name}`, of type {kind.__name__}.")
        return value

    def input_responses(self) -> Json:
        """Return the client's answers to the server's questions, by their keys."""
        responses = self.param("inputResponses", dict, {})
        if not all(isinstance(response, dict) for response in responses.values()):
            raise ProtocolError(INVALID_PARAMS, "Each of `inputResponses` must be an object.")
        return responses

    def has_extension(self, id: str) -> bool:
        return id in as_table(self.capabilities.get("extensions"))

    def wants_data(self, tool: Tool) -> bool:
        """Return whether this tool's structured content goes to a program, rather than to a model."""
        if self.meta.get(messages.STRUCTURED_KEY) is True:
            return True
        return tool.extra is not None and has_app(tool) and self.has_extension(messages.APPS)

    def tool_result(self, tool: Tool, result: Result) -> Json:
        """Return a call's result in the form that this client's revision of the protocol has."""
        if result.is_error and self.missing_capability and self.modern:
            raise ToolError(result.text)  # The modern era has an error code for this.
        if self.meta.get(messages.STRUCTURED_KEY) is True:
            result = result_for_program(tool, result)
        elif tool.extra and self.wants_data(tool):
            result = copy_result(result, structured=result.whole.structured)
        else:
            structured = structured_for_model(tool, result)
            if structured is not result.structured:
                result = copy_result(result, structured=structured)
        if not self.modern:
            result = _for_legacy_version(result, self.connection.version or "")
        return result_object(result)

    def respond(self, result: Json) -> None:
        if self.modern:
            result.setdefault("resultType", "complete")
            if "_meta" in result:
                result["_meta"] = result["_meta"] | self.server.result_meta
            else:
                result["_meta"] = self.server.result_meta
        self.finish({"jsonrpc": "2.0", "id": self.id, "result": result})

    def fail(self, error: BaseException) -> None:
        self.finish(self.protocol_error(error).response(self.id))

    def cancel(self) -> None:
        self.finish(None)
        if self.task:
            self.task.cancel()
            # The task's traceback will refer to this request, and a cycle would wait long for the collector.
            self.task = None

    def finish(self, response: Json | None) -> None:
        """Send the response, unless the client has had one."""
        stream = self.stream
        if stream is None:
            return
        self.stream = None
        if self.connection.running.get(self.id) is self:
            del self.connection.running[self.id]
        if self._batch:
            self._batch.add(response)
        else:
            stream.finish(response)

    def take_over(self, retry: "Request") -> None:
        """Send this request's next response to a retry, which the client sent after `input_required`."""
        self.id = retry.id
        self.meta = retry.meta
        self.connection = retry.connection
        self.stream = retry.stream
        retry.stream = None
        self.connection.running[self.id] = self

    def protocol_error(self, error: BaseException) -> ProtocolError:
        """Return the JSON-RPC error that tells the client of an exception."""
        if self.missing_capability and self.modern:
            required: Json = {"requiredCapabilities": {self.missing_capability: {}}}
            return ProtocolError(messages.MISSING_CAPABILITY, mask(str(error)), required)
        if isinstance(error, ProtocolError):
            return error
        if isinstance(error, Invalid | NotFound | Refused):
            return ProtocolError(INVALID_PARAMS, mask(str(error)))
        if isinstance(error, ToolError):
            return ProtocolError(INTERNAL_ERROR, mask(str(error)))
        return ProtocolError(INTERNAL_ERROR, error_result(error, self.method).text)

    def notify(self, method: str, params: Json) -> None:
        if self.stream:
            self.stream.send(notification(method, params))

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        token = self.meta.get("progressToken")
        if token is None or done <= self._last_progress:  # MCP requires progress to increase.
            return
        self._last_progress = done
        fields = {"progressToken": token, "progress": done, "total": total, "message": message}
        params = {name: value for name, value in fields.items() if value is not None}
        self.notify("notifications/progress", params)

    def log(self, message: str, level: LogLevel) -> None:
        lowest_level = self.meta.get(messages.LOG_LEVEL_KEY) if self.modern else self.connection.log_level
        if lowest_level and LOG_LEVELS.index(level) >= LOG_LEVELS.index(lowest_level):
            self.notify("notifications/message", {"level": level, "data": message})

    async def send_request(self, method: str, params: Json, key: str | None) -> Json:
        if self.modern:
            return await self.server.require_input(self, key, {"method": method, "params": params})
        return await self._send_legacy_request(method, params)

    async def _send_legacy_request(self, method: str, params: Json) -> Json:
        if self.stream is None:
            raise Unanswered("The request has ended, so its client cannot be asked.")
        id = os.urandom(8).hex()
        response: asyncio.Future[tuple[Message, Caller]] = asyncio.get_running_loop().create_future()
        self.connection.asked[id] = response
        self.stream.send({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        try:
            message, sender = await asyncio.wait_for(response, QUESTION_SECONDS)
        except TimeoutError:
            raise Unanswered("The question was not answered in time.") from None
        finally:
            del self.connection.asked[id]
            if response.cancelled():
                self.notify("notifications/cancelled", {"requestId": id})
        # The call goes on with the roles that its caller had, so the answer's token must have the same.
        if sender.identities != self.session.caller.identities:
            raise Unanswered("The caller's roles or scopes changed while the question was open.")
        if message.result is None:
            raise Unanswered(f"The client could not answer: {(message.error or {}).get('message')}")
        return message.result


def _for_legacy_version(result: Result, version: str) -> Result:
    """Return a result with only the kinds of content that a revision has. Its clients reject others."""
    if not isinstance(result.structured, dict | None):
        result = copy_result(result, structured=None)
    if version >= "2025-06-18":
        return result
    return copy_result(result, content=[_part_for_version(part, version) for part in result.content])


def _part_for_version(part: Part, version: str) -> Part:
    if isinstance(part, Link):
        return Text(f"{part.name}: {part.uri}")
    if isinstance(part, Audio) and version < "2025-03-26":
        return Text("[audio left out]")
    return part
