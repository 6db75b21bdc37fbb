"""This module defines a connection, which sends requests to a server and handles what comes back."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

from msgspec import Struct

from ferrule.core.context import Context
from ferrule.core.data import Json, to_text
from ferrule.core.errors import ToolError
from ferrule.core.masking import log
from ferrule.mcp.client import questions
from ferrule.mcp.client.client import Client, modern_meta
from ferrule.mcp.client.errors import Disconnected, Undelivered
from ferrule.mcp.protocol import messages
from ferrule.mcp.protocol.messages import LOG_LEVELS, MODERN, Message, ProtocolError, RequestId, notification
from ferrule.mcp.protocol.trace import trace_meta
from ferrule.system.tasks import resolve_future

MAX_OPEN_QUESTIONS = 1000
MAX_UNSOLICITED, UNSOLICITED_SECONDS = 50_000, 10
"""A server may send MAX_UNSOLICITED unsolicited lines or messages within UNSOLICITED_SECONDS."""
_OPAQUE_FIELDS = ("nextCursor", "requestState", "taskId")
"""These fields are not masked: they only go back to the server, which needs them unchanged."""
Headers = Mapping[str, str]
Delivery = asyncio.Task[None] | None
"""A Delivery is the task that sends a message, or None if the message needed no task."""


class PendingRequest(Struct):
    """A PendingRequest is a request that waits for the server's response."""

    reply: asyncio.Future[Json | Exception]
    ctx: Context | None
    """The call that the request is made for."""
    sent_at: float
    questions: dict[RequestId, asyncio.Task[None]] = {}
    """The tasks that answer what the server has asked during this request."""

    def open_questions(self) -> int:
        return sum(not question.done() for question in self.questions.values())


class Connection(ABC):
    """A Connection talks to one process or session of a server, and masks credentials in what it receives."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self.version = ""
        self.capabilities: Json = {}
        self.declared_capabilities: Json | None = None
        """The capabilities that a legacy server was told of, which hold for its whole session."""
        self.instructions = ""
        self.response_count = 0
        self.lost: ToolError | None = None
        """The reason why the connection has ended, or None while it works."""
        self.lists_changed = asyncio.Event()
        """This event is set when the server's lists may have changed, and when the connection is lost."""
        self._was_lost = asyncio.Event()
        self.on_resource_updated: Callable[[str], None] | None = None
        """A callback that receives the URI of a resource whose contents have changed."""
        self._loop = asyncio.get_running_loop()
        self._ids = count(1)
        self._pending: dict[RequestId, PendingRequest] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._open_questions = 0
        self._recent_answers: deque[tuple[RequestId | None, Json | None]] = deque(maxlen=16)
        self._unsolicited = 0
        self._unsolicited_since = self._loop.time()

    @abstractmethod
    def send(self, message: Json, headers: Headers | None = None) -> Delivery:
        """Send a message. If sending takes time, return the task that sends it and reads the response."""

    def send_cancellation(self, id: RequestId) -> None:
        self.send(notification("notifications/cancelled", {"requestId": id}))

    def open_session_stream(self) -> None:  # noqa: B027 (most transports have one channel for everything)
        """Start to receive the messages of a legacy session that belong to no request."""

    def recent_output(self) -> str:
        """Return the server's output outside the protocol, such as its stderr, to append to an error."""
        return ""

    async def close(self) -> None:
        self.lose(Disconnected("has been shut down."))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Run a coroutine in a task that is cancelled when the connection closes."""
        task = self._loop.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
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
        meta: Json = {"progressToken": id, **trace_meta()} if ctx else {}
        if self.version == MODERN:
            meta |= modern_meta(ctx, self.capabilities)
        if meta:
            params = {**params, "_meta": meta}
        pending = PendingRequest(self._loop.create_future(), ctx, self._loop.time())
        self._pending[id] = pending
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

    def is_waiting(self, id: RequestId | None) -> bool:
        return id in self._pending and not self._pending[id].reply.done()

    def pending_call_times(self) -> list[float]:
        """Return the time at which each pending call was sent."""
        return [pending.sent_at for pending in self._pending.values() if pending.ctx]

    def finish_request(self, id: RequestId | None, outcome: Json | Exception) -> None:
        if id in self._pending:
            resolve_future(self._pending[id].reply, outcome)

    def fail_all(self, error: ToolError) -> None:
        for id in self._pending:
            self.finish_request(id, type(error)(str(error)))

    def lose(self, error: ToolError) -> None:
        """Record that the connection is lost, and fail all pending requests."""
        self.fail_all(self.refuse_new_requests(error))

    def refuse_new_requests(self, error: ToolError) -> ToolError:
        """Refuse new requests from now on. Return the first reason that was given for that."""
        self.lost = self.lost or error
        self.lists_changed.set()
        self._was_lost.set()
        return self.lost

    async def wait_unless_lost(self, seconds: float) -> None:
        if seconds:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._was_lost.wait(), seconds)

    def count_unsolicited(self, amount: int = 1) -> None:
        """Count unsolicited output, and disconnect a server that sends too much while no call is pending."""
        now = self._loop.time()
        if now - self._unsolicited_since > UNSOLICITED_SECONDS:
            self._unsolicited, self._unsolicited_since = 0, now
        self._unsolicited += amount
        if self._unsolicited > MAX_UNSOLICITED:
            self._unsolicited = 0
            if not self.pending_call_times():
                self.lose(Disconnected(f"floods Ferrule with output.{self.recent_output()}"))

    def is_echo(self, message: Message) -> bool:
        """Return whether a message found in a server's log is one that Ferrule sent to it."""
        if message.method is None:
            body = message.result or message.error or {}
            return (message.id, body) in self._recent_answers
        return message.id is not None and message.method not in questions.METHODS

    def receive(self, message: Message, stream: RequestId | None = None) -> None:
        """Handle a message from the server. `stream` is the request whose response carried it, if known."""
        if message.method is None:
            response_id = stream if message.id is None else message.id
            self._handle_response(message, response_id)
            return
        self.count_unsolicited()
        params = self.client.credentials.mask(message.params or {})
        if message.id is None:
            try:
                self._handle_notification(message.method, params, stream)
            except Exception:  # A failure in a host's callback must not drop the messages that follow.
                log.exception("Passing on %s failed", message.method)
        elif self._open_questions >= MAX_OPEN_QUESTIONS:
            self.lose(Disconnected(f"asked more than {MAX_OPEN_QUESTIONS} questions at once."))
        else:
            self._handle_question(message.id, message.method, params, self._owning_request(stream))

    def _handle_response(self, message: Message, id: RequestId | None) -> None:
        mask = self.client.credentials.mask
        if id not in self._pending:
            self.count_unsolicited()
            return
        self.response_count += 1
        if message.error is not None:
            self.finish_request(id, protocol_error(mask(message.error)))
            return
        result = message.result or {}
        masked = mask(result)
        if masked is not result:
            masked |= {field: result[field] for field in _OPAQUE_FIELDS if field in result}
        self.finish_request(id, masked)

    def _handle_question(
        self, id: RequestId, method: str, params: Json, owner: PendingRequest | None
    ) -> None:
        def forget(task: asyncio.Task[None]) -> None:
            self._open_questions -= 1
            if owner:
                owner.questions.pop(id, None)

        self._open_questions += 1
        ctx = owner.ctx if owner else None
        task = self.spawn(self._answer(id, method, params, ctx))
        task.add_done_callback(forget)
        if owner:
            owner.questions[id] = task

    def _handle_notification(self, method: str, params: Json, stream: RequestId | None) -> None:
        if method == "notifications/progress":
            self._relay_progress(params)
        elif method == "notifications/message":
            self._relay_log(params, self._owning_request(stream))
        elif method == "notifications/resources/updated" and self.on_resource_updated:
            self.on_resource_updated(str(params.get("uri")))
        elif method == "notifications/cancelled":
            for pending in self._pending.values():
                for id, question in pending.questions.items():
                    if id == params.get("requestId"):
                        question.cancel()
        # A list may have changed before the stream of changes was acknowledged.
        elif method.endswith(("/list_changed", "/subscriptions/acknowledged")):
            self.lists_changed.set()

    def _relay_progress(self, params: Json) -> None:
        token, progress = params.get("progressToken"), params.get("progress")
        pending = self._pending.get(token) if isinstance(token, int) else None
        if pending and pending.ctx and isinstance(progress, int | float):
            message = to_text(params.get("message") or "")
            pending.ctx.progress(progress, params.get("total"), message or None)

    def _relay_log(self, params: Json, owner: PendingRequest | None) -> None:
        if owner and owner.ctx:
            level: Any = params["level"] if params.get("level") in LOG_LEVELS else "info"
            owner.ctx.log(to_text(params.get("data")), level)

    def _owning_request(self, stream: RequestId | None) -> PendingRequest | None:
        """Return the call that a server's request or log message belongs to, or None if that is unknown.

        Without a `stream` this guesses, but only if all pending calls belong to one conversation.
        """
        if stream is not None:
            return self._pending.get(stream)
        calls = [call for call in self._pending.values() if call.ctx and not call.reply.done()]
        conversations = {(call.ctx.caller.id, call.ctx.conversation) for call in calls if call.ctx}
        if len(conversations) != 1:
            return None
        # The best guess is the newest of the calls that have the fewest open questions.
        return min(reversed(calls), key=PendingRequest.open_questions)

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
        delivery = self.send(response)
        if delivery:
            await delivery


def protocol_error(error: Json) -> ProtocolError:
    return ProtocolError(error.get("code", 0), str(error.get("message", "")), error.get("data"))
