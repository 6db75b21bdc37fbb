"""One connection to a server: requests out; answers, progress and questions back."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Mapping
from itertools import count
from typing import Any

from msgspec import Struct

import ferrule
from ferrule.core.context import Context
from ferrule.core.data import Json, to_text
from ferrule.core.errors import ToolError
from ferrule.core.masking import log
from ferrule.mcp.client import questions
from ferrule.mcp.client.errors import Disconnected, Undelivered
from ferrule.mcp.protocol import messages
from ferrule.mcp.protocol.messages import LOG_LEVELS, MODERN, Message, ProtocolError, RequestId, notification
from ferrule.mcp.protocol.trace import trace_meta
from ferrule.system.tasks import settle

CLIENT = {"name": "ferrule", "version": ferrule.__version__}
Headers = Mapping[str, str]
Delivery = asyncio.Task[None] | None


class Pending(Struct):
    reply: asyncio.Future[Json | Exception]
    ctx: Context | None
    """The call that the request is made for."""
    questions: dict[RequestId, asyncio.Task[None]] = {}


class Connection(ABC):
    def __init__(self) -> None:
        self.version = ""
        self.capabilities: Json = {}
        self.lost: ToolError | None = None
        self.changed = asyncio.Event()
        """Set when what the server offers may have changed, and when the connection is lost."""
        self.updated: Callable[[str], None] | None = None
        """Told the URI of a resource whose contents have changed."""
        self._loop = asyncio.get_running_loop()
        self._ids = count(1)
        self._pending: dict[RequestId, Pending] = {}
        self._background: set[asyncio.Task[Any]] = set()

    @abstractmethod
    def send(self, message: Json, headers: Headers | None = None) -> Delivery:
        """Send a message. Where that takes time, give the task that does it and reads the response."""

    def send_cancellation(self, id: RequestId) -> None:
        self.send(notification("notifications/cancelled", {"requestId": id}))

    def watch_session(self) -> None:  # noqa: B027 (most transports have one channel for everything)
        """Take the messages of a legacy session that belong to no request."""

    def last_words(self) -> str:
        """What the server said outside the protocol, to end an error message with."""
        return ""

    async def close(self) -> None:
        self.lose(Disconnected("has been shut down."))
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run something for no longer than the connection lasts."""
        task = self._loop.create_task(coroutine)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    async def request(
        self, method: str, params: Json, ctx: Context | None = None, headers: Headers | None = None
    ) -> Json:
        """The server's result. Raises `ProtocolError` with its error, or `ToolError` if there is neither."""
        if self.lost:
            raise Undelivered(str(self.lost))
        id = next(self._ids)
        if meta := self._meta(id, ctx):
            params = {**params, "_meta": meta}
        self._pending[id] = pending = Pending(self._loop.create_future(), ctx)
        delivery = self.send({"jsonrpc": "2.0", "id": id, "method": method, "params": params}, headers)
        try:
            outcome = await pending.reply
        except asyncio.CancelledError:
            if delivery:
                delivery.cancel()
            if not self.lost and method not in ("initialize", "server/discover"):
                self.send_cancellation(id)
            raise
        finally:
            del self._pending[id]
            for question in pending.questions.values():
                question.cancel()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _meta(self, id: int, ctx: Context | None) -> Json:
        meta: Json = {"progressToken": id, **trace_meta()} if ctx else {}
        if self.version == MODERN:
            offered: Json = {kind: {} for kind in questions.KINDS if ctx is None or ctx.can_ask(kind)}
            meta[messages.VERSION_KEY] = MODERN
            meta[messages.CLIENT_KEY] = CLIENT
            meta[messages.CAPABILITIES_KEY] = offered | {"extensions": {messages.TASKS: {}}}
            if ctx and "logging" in self.capabilities:
                meta[messages.LOG_LEVEL_KEY] = "info"
        return meta

    def is_waiting(self, id: RequestId | None) -> bool:
        return id in self._pending and not self._pending[id].reply.done()

    def settle(self, id: RequestId | None, outcome: Json | Exception) -> None:
        if id in self._pending:
            settle(self._pending[id].reply, outcome)

    def fail_all(self, error: ToolError) -> None:
        for id in self._pending:
            self.settle(id, type(error)(str(error)))

    def lose(self, error: ToolError) -> None:
        self.lost = self.lost or error
        self.changed.set()
        self.fail_all(self.lost)

    def receive(self, message: Message, stream: RequestId | None = None) -> None:
        """Take a message from the server. `stream` is the request whose response carried it, if known."""
        if message.method is None:
            outcome = message.result if message.error is None else error_from(message.error)
            self.settle(stream if message.id is None else message.id, outcome or {})
        elif message.id is None:
            try:
                self._note(message.method, message.params or {}, stream)
            except Exception:  # A host's callback must not cost the messages that follow.
                log.exception("Passing on %s failed", message.method)
        else:
            owner = self._owner(stream)
            task = self.spawn(self._answer(message, owner.ctx if owner else None))
            if owner:
                owner.questions[message.id] = task

    def _note(self, method: str, params: Json, stream: RequestId | None) -> None:
        if method == "notifications/progress":
            token, done = params.get("progressToken"), params.get("progress")
            pending = self._pending.get(token) if isinstance(token, int) else None
            if pending and pending.ctx and isinstance(done, int | float):
                pending.ctx.progress(done, params.get("total"), to_text(params.get("message") or "") or None)
        elif method == "notifications/message":
            owner, level = self._owner(stream), params.get("level")
            if owner and owner.ctx:
                owner.ctx.log(to_text(params.get("data")), level if level in LOG_LEVELS else "info")
        elif method == "notifications/resources/updated" and self.updated:
            self.updated(str(params.get("uri")))
        elif method == "notifications/cancelled":
            for pending in self._pending.values():
                for id, question in pending.questions.items():
                    if id == params.get("requestId"):
                        question.cancel()
        # A list may have changed before the stream of changes was acknowledged.
        elif method.endswith(("/list_changed", "/subscriptions/acknowledged")):
            self.changed.set()

    def _owner(self, stream: RequestId | None) -> Pending | None:
        """The call that a question or a log line is for. A guess must never reach another conversation."""
        if stream is not None:
            return self._pending.get(stream)
        calls = [each for each in self._pending.values() if each.ctx and not each.reply.done()]
        if len({(each.ctx.caller.id, each.ctx.conversation) for each in calls if each.ctx}) != 1:
            return None
        return min(reversed(calls), key=lambda each: sum(not it.done() for it in each.questions.values()))

    async def _answer(self, question: Message, ctx: Context | None) -> None:
        try:
            result = await questions.answer(question.method or "", question.params or {}, ctx)
            self.send({"jsonrpc": "2.0", "id": question.id, "result": result})
        except ProtocolError as error:
            self.send(error.response(question.id))
        except Exception as error:
            log.debug("A server's question went unanswered: %s", error)
            problem = str(error) if isinstance(error, ToolError) else "The host failed to answer."
            self.send(ProtocolError(messages.INTERNAL_ERROR, problem).response(question.id))


def error_from(error: Json) -> ProtocolError:
    return ProtocolError(error.get("code", 0), str(error.get("message", "")), error.get("data"))
