"""One request from a client, and the way back to that client while it runs."""

import asyncio
import os
from typing import TYPE_CHECKING, TypeVar, get_args

from ferrule.core.content import Audio, Link, Text
from ferrule.core.context import LogLevel
from ferrule.core.data import Json
from ferrule.core.errors import Invalid, NotFound, Refused, ToolError, Unanswered
from ferrule.core.masking import log, mask
from ferrule.core.result import Result
from ferrule.mcp.protocol import messages
from ferrule.mcp.protocol.messages import (
    INVALID_PARAMS,
    Message,
    ProtocolError,
    RequestId,
    Send,
    notification,
)
from ferrule.mcp.protocol.objects import result_object
from ferrule.runtime.callbacks import RemoteHost
from ferrule.runtime.session import Session

if TYPE_CHECKING:
    from ferrule.mcp.server.server import Server
    from ferrule.mcp.server.subscriptions import Subscription

T = TypeVar("T")
LOG_LEVELS: tuple[str, ...] = get_args(LogLevel)
QUESTION_SECONDS = 15 * 60


class Peer:
    """What lasts between one client's requests: the stdio process, or a legacy HTTP session."""

    version: str | None = None
    """Set by the legacy handshake."""
    log_level: str | None = "info"
    subscription: "Subscription | None" = None

    def __init__(self, send: Send) -> None:
        self.send = send
        self.capabilities: Json = {}
        self.running: dict[RequestId, asyncio.Future[Json]] = {}
        self.asked: dict[RequestId, asyncio.Future[Message]] = {}

    def close(self) -> None:
        for reply in [*self.running.values()]:
            reply.cancel()
        if self.subscription:
            self.subscription.close()


class Request(RemoteHost):
    has_span = True
    task: asyncio.Future[Json]
    reply: asyncio.Future[Json] | None = None
    """The response to the wire request that the client now waits on, if it could not be given at once."""
    _progress = float("-inf")

    def __init__(self, server: "Server", message: Message, peer: Peer, session: Session, send: Send) -> None:
        self.server, self.peer, self.session, self.send = server, peer, session, send
        self.id, self.method = message.id, message.method or ""
        self.params = params = message.params or {}
        meta = params.get("_meta")
        self.meta: Json = meta if isinstance(meta, dict) else {}
        self.modern = messages.VERSION_KEY in self.meta

    def param(self, name: str, kind: type[T], default: T | None = None) -> T:
        value = self.params.get(name)
        value = default if value is None else value
        if not isinstance(value, kind):
            raise ProtocolError(INVALID_PARAMS, f"{self.method} needs `{name}`, of type {kind.__name__}.")
        return value

    def answers(self) -> Json:
        answers = self.param("inputResponses", dict, {})
        if not all(isinstance(each, dict) for each in answers.values()):
            raise ProtocolError(INVALID_PARAMS, "Each of `inputResponses` must be an object.")
        return answers

    @property
    def capabilities(self) -> Json:
        return self.meta[messages.CAPABILITIES_KEY] if self.modern else self.peer.capabilities

    def tool_result(self, result: Result) -> Json:
        if not self.modern:
            return result_object(_for_version(result, self.peer.version or ""))
        if result.is_error and self.missing_capability:
            raise ToolError(result.text)  # The modern era has an error code for this.
        return result_object(result)

    def response(self, result: Json) -> Json:
        if self.modern:
            result.setdefault("resultType", "complete")
            own = self.server.result_meta
            result["_meta"] = result["_meta"] | own if "_meta" in result else own
        return {"jsonrpc": "2.0", "id": self.id, "result": result}

    def error_response(self, error: BaseException) -> Json:
        return self.protocol_error(error).response(self.id)

    def protocol_error(self, error: BaseException) -> ProtocolError:
        if self.missing_capability and self.modern:
            required: Json = {"requiredCapabilities": {self.missing_capability: {}}}
            return ProtocolError(messages.MISSING_CAPABILITY, mask(str(error)), required)
        if isinstance(error, ProtocolError):
            return error
        if isinstance(error, ToolError):
            is_clients = isinstance(error, Invalid | NotFound | Refused)
            return ProtocolError(INVALID_PARAMS if is_clients else messages.INTERNAL_ERROR, mask(str(error)))
        log.error("%s failed", self.method, exc_info=error)
        return ProtocolError(messages.INTERNAL_ERROR, mask(f"{type(error).__name__}: {error}"))

    def follow(self) -> asyncio.Future[Json]:
        """The response to come. Cancelling it cancels the work."""
        self.reply = reply = self.task.get_loop().create_future()
        reply.add_done_callback(lambda _: reply.cancelled() and self.task.cancel())
        self.task.add_done_callback(self._deliver)
        return reply

    def _deliver(self, task: asyncio.Future[Json]) -> None:
        error = None if task.cancelled() else task.exception()
        if self.reply is None or self.reply.done():
            return
        if task.cancelled():
            self.reply.cancel()
        else:
            self.reply.set_result(self.error_response(error) if error else self.response(task.result()))

    def notify(self, method: str, params: Json) -> None:
        if self.reply is None or not self.reply.done():
            self.send(notification(method, params))

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        token = self.meta.get("progressToken")
        if token is not None and done > self._progress:  # The protocol wants it to rise every time.
            self._progress = done
            fields = {"progressToken": token, "progress": done, "total": total, "message": message}
            self.notify(
                "notifications/progress", {key: each for key, each in fields.items() if each is not None}
            )

    def log(self, message: str, level: LogLevel) -> None:
        wanted = self.meta.get(messages.LOG_LEVEL_KEY) if self.modern else self.peer.log_level
        if wanted and LOG_LEVELS.index(level) >= LOG_LEVELS.index(wanted):
            self.notify("notifications/message", {"level": level, "data": message})

    async def put(self, method: str, params: Json, key: str | None) -> Json:
        if self.modern:
            return await self.server.suspended.ask(self, key, {"method": method, "params": params})
        return await self._ask_live(method, params)

    async def _ask_live(self, method: str, params: Json) -> Json:
        id = os.urandom(8).hex()
        answer: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        self.peer.asked[id] = answer
        self.send({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        try:
            message = await asyncio.wait_for(answer, QUESTION_SECONDS)
        except TimeoutError:
            raise Unanswered("The question was not answered in time.") from None
        finally:
            del self.peer.asked[id]
            if answer.cancelled():
                self.notify("notifications/cancelled", {"requestId": id})
        if message.result is None:
            raise Unanswered(f"The client could not answer: {(message.error or {}).get('message')}")
        return message.result


def _for_version(result: Result, version: str) -> Result:
    """Older revisions know fewer kinds of content, and their clients reject the rest."""
    if not isinstance(result.structured, dict | None):
        result = result.replace(structured=None)
    if version >= "2025-06-18":
        return result
    content = [
        Text(f"{part.name}: {part.uri}") if isinstance(part, Link) else part for part in result.content
    ]
    if version < "2025-03-26":
        content = [Text("[audio left out]") if isinstance(part, Audio) else part for part in content]
    return result.replace(content=content)
