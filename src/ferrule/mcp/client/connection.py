"""This module defines a connection, which sends requests to a server and handles what comes back."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import count
from typing import Any

from msgspec import Struct

import ferrule
from ferrule.core.context import Context
from ferrule.core.data import Json, digest, to_text
from ferrule.core.errors import ToolError
from ferrule.core.masking import log
from ferrule.core.verdict import Caller
from ferrule.mcp.client import questions
from ferrule.mcp.client.capabilities import ANY_HOST, relayed
from ferrule.mcp.client.client import Client
from ferrule.mcp.client.errors import Disconnected, Undelivered
from ferrule.mcp.protocol import messages
from ferrule.mcp.protocol.messages import LOG_LEVELS, MODERN, Message, ProtocolError, RequestId, notification
from ferrule.mcp.protocol.trace import trace_meta
from ferrule.system.tasks import settle

CLIENT = {"name": "ferrule", "version": ferrule.__version__}
MAX_OPEN_QUESTIONS = 1000
MAX_NOISE, NOISE_SECONDS = 50_000, 10
"""A server may send MAX_NOISE unsolicited lines or messages within NOISE_SECONDS."""
_OPAQUE_FIELDS = ("nextCursor", "requestState", "taskId")
"""These fields are not masked: they only go back to the server, which needs them unchanged."""
_LOCAL = Caller()
Headers = Mapping[str, str]
Delivery = asyncio.Task[None] | None


class Pending(Struct):
    reply: asyncio.Future[Json | Exception]
    ctx: Context | None
    """The call that the request is made for."""
    sent_at: float
    questions: dict[RequestId, asyncio.Task[None]] = {}


class Connection(ABC):
    """A Connection talks to one process or session of a server, and masks credentials in what it receives."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.version = ""
        self.capabilities: Json = {}
        self.offered: Json | None = None
        """The capabilities that a legacy server was told of, which hold for its whole session."""
        self.instructions = ""
        self.answers = 0
        """The number of requests that the server has answered."""
        self.lost: ToolError | None = None
        self.changed = asyncio.Event()
        """This event is set when the server's lists may have changed, and when the connection is lost."""
        self._was_lost = asyncio.Event()
        self.updated: Callable[[str], None] | None = None
        """A callback that receives the URI of a resource whose contents have changed."""
        self._loop = asyncio.get_running_loop()
        self._ids = count(1)
        self._pending: dict[RequestId, Pending] = {}
        self._background: set[asyncio.Task[Any]] = set()
        self._open_questions = 0
        self._recent_answers: deque[tuple[RequestId | None, Json | None]] = deque(maxlen=16)
        self._noise = 0
        self._noise_since = self._loop.time()

    @abstractmethod
    def send(self, message: Json, headers: Headers | None = None) -> Delivery:
        """Send a message. If sending takes time, return the task that sends it and reads the response."""

    def send_cancellation(self, id: RequestId) -> None:
        self.send(notification("notifications/cancelled", {"requestId": id}))

    def watch_session(self) -> None:  # noqa: B027 (most transports have one channel for everything)
        """Start to receive the messages of a legacy session that belong to no request."""

    def last_words(self) -> str:
        """Return the server's output outside the protocol, such as its stderr, to append to an error."""
        return ""

    async def close(self) -> None:
        self.lose(Disconnected("has been shut down."))
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run a coroutine in a task that is cancelled when the connection closes."""
        task = self._loop.create_task(coroutine)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    async def request(
        self, method: str, params: Json, ctx: Context | None = None, headers: Headers | None = None
    ) -> Json:
        """Send a request and return the server's result.

        Raises `ProtocolError` if the server returns an error, or `ToolError` if no valid response arrives.
        """
        if self.lost:
            raise Undelivered(str(self.lost))
        id = next(self._ids)
        if meta := self._meta(id, ctx):
            params = {**params, "_meta": meta}
        self._pending[id] = pending = Pending(self._loop.create_future(), ctx, self._loop.time())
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
            offered: Json = relayed(ctx.capabilities) if ctx else ANY_HOST
            extensions = offered.get("extensions", {}) | {messages.TASKS: {}}
            meta[messages.VERSION_KEY] = MODERN
            meta[messages.CLIENT_KEY] = CLIENT
            meta[messages.CAPABILITIES_KEY] = offered | {"extensions": extensions}
            if ctx and (ctx.conversation or ctx.caller != _LOCAL):
                # Otherwise an upstream Ferrule would treat all the calls as one conversation.
                meta[messages.CONVERSATION_KEY] = _pseudonym(ctx.caller.id, ctx.conversation)
            if ctx:
                meta[messages.STRUCTURED_KEY] = (
                    True  # This Ferrule decides which form of a result the model sees.
                )
            if ctx and "logging" in self.capabilities:
                meta[messages.LOG_LEVEL_KEY] = "info"
        return meta

    def is_waiting(self, id: RequestId | None) -> bool:
        return id in self._pending and not self._pending[id].reply.done()

    def calls_since(self) -> list[float]:
        """Return the time at which each pending call was sent."""
        return [pending.sent_at for pending in self._pending.values() if pending.ctx]

    def settle(self, id: RequestId | None, outcome: Json | Exception) -> None:
        if id in self._pending:
            settle(self._pending[id].reply, outcome)

    def fail_all(self, error: ToolError) -> None:
        for id in self._pending:
            self.settle(id, type(error)(str(error)))

    def lose(self, error: ToolError) -> None:
        """Mark the connection as lost, and fail all pending requests."""
        self.fail_all(self.take_no_more(error))

    def take_no_more(self, error: ToolError) -> ToolError:
        """Refuse new requests from now on. Return the first reason that was given for that."""
        self.lost = self.lost or error
        self.changed.set()
        self._was_lost.set()
        return self.lost

    async def wait_unless_lost(self, seconds: float) -> None:
        if seconds:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._was_lost.wait(), seconds)

    def count_noise(self, amount: int = 1) -> None:
        """Count unsolicited output, and disconnect a server that sends too much while no call is pending."""
        now = self._loop.time()
        if now - self._noise_since > NOISE_SECONDS:
            self._noise, self._noise_since = 0, now
        self._noise += amount
        if self._noise > MAX_NOISE:
            self._noise = 0
            if not self.calls_since():
                self.lose(Disconnected(f"floods Ferrule with output.{self.last_words()}"))

    def is_echo(self, message: Message) -> bool:
        """Return whether a message found in a server's log is one that Ferrule sent to it."""
        if message.method is None:
            return (message.id, message.result or message.error or {}) in self._recent_answers
        return message.id is not None and message.method not in questions.METHODS

    def receive(self, message: Message, stream: RequestId | None = None) -> None:
        """Handle a message from the server. `stream` is the request whose response carried it, if known."""
        if message.method is None:
            self._take_response(message, stream if message.id is None else message.id)
            return
        self.count_noise()
        params = self.client.credentials.mask(message.params or {})
        if message.id is None:
            try:
                self._note(message.method, params, stream)
            except Exception:  # A failure in a host's callback must not drop the messages that follow.
                log.exception("Passing on %s failed", message.method)
        elif self._open_questions >= MAX_OPEN_QUESTIONS:
            self.lose(Disconnected(f"asked more than {MAX_OPEN_QUESTIONS} questions at once."))
        else:
            self._take_question(message.id, message.method, params, self._owner(stream))

    def _take_response(self, message: Message, id: RequestId | None) -> None:
        hide = self.client.credentials.mask
        if id not in self._pending:
            self.count_noise()
            return
        self.answers += 1
        if message.error is not None:
            self.settle(id, error_from(hide(message.error)))
            return
        result = message.result or {}
        masked = hide(result)
        if masked is not result:
            masked |= {field: result[field] for field in _OPAQUE_FIELDS if field in result}
        self.settle(id, masked)

    def _take_question(self, id: RequestId, method: str, params: Json, owner: Pending | None) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            self._open_questions -= 1
            if owner:
                owner.questions.pop(id, None)

        self._open_questions += 1
        task = self.spawn(self._answer(id, method, params, owner.ctx if owner else None))
        task.add_done_callback(forget)
        if owner:
            owner.questions[id] = task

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
        """Return the call that a server's request or log message belongs to, or None if that is unknown.

        Without a `stream` this guesses, but only if all pending calls belong to one conversation.
        """
        if stream is not None:
            return self._pending.get(stream)
        calls = [each for each in self._pending.values() if each.ctx and not each.reply.done()]
        if len({(each.ctx.caller.id, each.ctx.conversation) for each in calls if each.ctx}) != 1:
            return None
        return min(reversed(calls), key=lambda each: sum(not it.done() for it in each.questions.values()))

    async def _answer(self, id: RequestId, method: str, params: Json, ctx: Context | None) -> None:
        response: Json
        try:
            response = {"jsonrpc": "2.0", "id": id, "result": await questions.answer(method, params, ctx)}
        except ProtocolError as error:
            response = error.response(id)
        except Exception as error:
            log.debug("A server's question went unanswered: %s", error)
            problem = str(error) if isinstance(error, ToolError) else "The host failed to answer."
            response = ProtocolError(messages.INTERNAL_ERROR, problem).response(id)
        self._recent_answers.append((id, response.get("result", response.get("error"))))
        if delivery := self.send(response):
            await delivery


@lru_cache(maxsize=1024)
def _pseudonym(caller_id: str, conversation: str) -> str:
    """Return a name for a conversation that gives away neither its id nor its caller."""
    return digest(["conversation", caller_id, conversation])[:32]


def error_from(error: Json) -> ProtocolError:
    return ProtocolError(error.get("code", 0), str(error.get("message", "")), error.get("data"))
