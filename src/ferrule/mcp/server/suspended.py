"""Ask a modern client a question: the server responds with `input_required`, and the client retries.

The call waits in memory meanwhile, so the code before a question runs once. The client sends back a
`requestState`, which holds a ticket for the waiting call. It is signed, is bound to the caller and the
request, and can be used once. With a shared store it also names the process, so that any replica can relay
the retry there.
"""

import asyncio
import os
from collections import Counter

from itsdangerous import BadData, URLSafeTimedSerializer

from ferrule.core.data import Json, digest
from ferrule.core.errors import Unanswered
from ferrule.mcp.protocol.messages import INVALID_PARAMS, ProtocolError, encode
from ferrule.mcp.server.relay import Receive, Relay
from ferrule.mcp.server.request import QUESTION_SECONDS, Request
from ferrule.runtime.runtime import BaseRuntime
from ferrule.runtime.store.sql import SqlStore
from ferrule.system.tasks import resolve_future

MAX_PER_CALLER = 1000
MAX_BYTES_PER_CALLER = 64 * 2**20


class _Suspension:
    """A _Suspension is a suspended request, together with its open questions."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.size = len(encode(request.params))
        self.questions: dict[str, tuple[Json, asyncio.Future[Json]]] = {}
        self.question_count = 0
        self.ticket = ""
        self.expiry: asyncio.TimerHandle | None = None


class SuspendedRequests:
    """SuspendedRequests are the requests whose calls have asked a question, until those calls end."""

    def __init__(self, runtime: BaseRuntime, receive: Receive) -> None:
        self._loop = asyncio.get_running_loop()
        self._signer = URLSafeTimedSerializer(os.urandom(32), salt="request-state")
        self._by_request: dict[Request, _Suspension] = {}
        self._by_ticket: dict[str, _Suspension] = {}
        self._count_by_caller: Counter[str] = Counter()
        self._bytes_by_caller: Counter[str] = Counter()
        self._relay: Relay | None = None
        self._prefix = ""
        if isinstance(runtime.store, SqlStore):
            self._relay = Relay(runtime, runtime.store, receive, is_waiting=lambda: bool(self._by_ticket))
            self._prefix = f"{self._relay.address}~"

    async def ask(self, request: Request, key: str | None, question: Json) -> Json:
        """Return the answer to a question, which the client may have sent ahead or sends in a retry."""
        sent_ahead = request.params.get("inputResponses")
        if isinstance(sent_ahead, dict) and isinstance(sent_ahead.get(key), dict):
            return sent_ahead.pop(key)  # type: ignore[no-any-return]
        waiting = self._by_request.get(request) or self._admit(request)
        waiting.question_count += 1
        if not key or key in waiting.questions:
            key = f"question-{waiting.question_count}"
        answer: asyncio.Future[Json] = self._loop.create_future()
        waiting.questions[key] = question, answer
        # The response is put off for a moment, so that concurrent questions go out together.
        self._loop.call_soon(self._suspend, waiting)
        try:
            return await answer
        finally:
            del waiting.questions[key]

    async def resume(self, retry: Request) -> None:
        """Hand a retry's answers to the call that waits for them, which then responds to the retry."""
        answers = retry.input_responses()
        state = retry.param("requestState", str)
        process = state.partition("~")[0]
        if self._relay and self._relay.is_elsewhere(process):
            await self._relay.forward(retry, process)
            return
        waiting = self._redeem(retry, state.removeprefix(self._prefix))
        waiting.request.take_over(retry)
        for key, (_, answer) in waiting.questions.items():
            if key in answers:
                resolve_future(answer, answers[key])
        self._loop.call_soon(self._suspend, waiting)

    def cancel_all(self) -> None:
        for request in list(self._by_request):
            request.cancel()

    def close(self) -> None:
        if self._relay:
            self._relay.close()

    def _admit(self, request: Request) -> _Suspension:
        """Start to track a request. Raises `Unanswered` if its caller has too many that wait."""
        caller = request.session.caller.id
        if self._count_by_caller[caller] >= MAX_PER_CALLER:
            raise Unanswered(f"{MAX_PER_CALLER} calls are already waiting for answers.")
        waiting = _Suspension(request)
        if self._bytes_by_caller[caller] + waiting.size > MAX_BYTES_PER_CALLER:
            raise Unanswered("Calls with too many bytes of arguments are already waiting for answers.")
        self._count_by_caller[caller] += 1
        self._bytes_by_caller[caller] += waiting.size
        self._by_request[request] = waiting
        # An eager task is assigned to `request.task` only after it first waits.
        self._loop.call_soon(self._remove_when_done, waiting)
        return waiting

    def _remove_when_done(self, waiting: _Suspension) -> None:
        if waiting.request.task:
            waiting.request.task.add_done_callback(lambda _: self._remove(waiting))
        else:
            self._remove(waiting)

    def _remove(self, waiting: _Suspension) -> None:
        del self._by_request[waiting.request]
        self._by_ticket.pop(waiting.ticket, None)
        if waiting.expiry:
            waiting.expiry.cancel()
        caller = waiting.request.session.caller.id
        self._count_by_caller -= Counter([caller])
        self._bytes_by_caller -= Counter({caller: waiting.size})

    def _suspend(self, waiting: _Suspension) -> None:
        """Respond with the questions that are still open, if the client is waiting for a response."""
        request = waiting.request
        questions = {
            key: question for key, (question, answer) in waiting.questions.items() if not answer.done()
        }
        if not questions or request.stream is None:
            return
        waiting.ticket = os.urandom(16).hex()
        waiting.expiry = self._loop.call_later(QUESTION_SECONDS, request.cancel)
        self._by_ticket[waiting.ticket] = waiting
        state = self._prefix + self._signer.dumps([waiting.ticket, _binding(request)])
        request.respond({"resultType": "input_required", "inputRequests": questions, "requestState": state})

    def _redeem(self, retry: Request, signed_state: str) -> _Suspension:
        """Use up the ticket in a retry's state, and return its request. Raises `ProtocolError`."""
        try:
            ticket, binding = self._signer.loads(signed_state, max_age=QUESTION_SECONDS)
        except BadData:
            raise ProtocolError(INVALID_PARAMS, "The request state is not valid, or has expired.") from None
        if binding != _binding(retry):
            problem = "The request state belongs to another request or caller, or to other roles or scopes."
            raise ProtocolError(INVALID_PARAMS, problem)
        waiting = self._by_ticket.pop(ticket, None)
        task = waiting.request.task if waiting else None
        if waiting is None or task is None or task.done():
            raise ProtocolError(INVALID_PARAMS, "The request state has been used, or has expired.")
        if waiting.expiry:
            waiting.expiry.cancel()
        return waiting


def _binding(request: Request) -> str:
    """Return a hash of everything that must be the same in a request and in its retry."""
    params = request.params
    target = params.get("name"), params.get("uri"), params.get("arguments") or {}
    # The waiting call is judged with the roles that its caller had, so they must still be the same.
    identities = sorted(request.session.caller.identities)
    return digest([request.session.conversation.key, identities, request.method, *target])
