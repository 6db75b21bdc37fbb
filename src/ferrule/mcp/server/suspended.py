"""Questions in the modern era, where the server answers `input_required` and the client retries.

The call waits in memory meanwhile, so the code before a question runs once. The state that the client
carries names the waiting call. It is sealed, bound to the caller and the request, and good once.
With a shared state it also names the process, so that any replica can relay the retry there.
"""

import asyncio
import os
from collections import Counter
from typing import TYPE_CHECKING

from itsdangerous import BadData, URLSafeTimedSerializer

from ferrule.core.data import Json, digest
from ferrule.core.errors import Unanswered
from ferrule.mcp.protocol.messages import INVALID_PARAMS, ProtocolError
from ferrule.mcp.server.request import QUESTION_SECONDS, Request
from ferrule.system.threads import settle

if TYPE_CHECKING:
    from ferrule.mcp.server.relay import Relay
    from ferrule.mcp.server.server import Server

MAX_PER_CALLER = 1000


class _Waiting:
    """A call and its open questions."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.questions: dict[str, tuple[Json, asyncio.Future[Json]]] = {}
        self.asked = 0
        self.ticket = ""
        self.expiry: asyncio.TimerHandle | None = None


class Suspended:
    def __init__(self, server: "Server") -> None:
        self._relay: Relay | None = None
        if server.runtime.state.database:
            from ferrule.mcp.server import relay

            self._relay = relay.Relay(server)
        self._prefix = f"{self._relay.address}~" if self._relay else ""
        self._seal = URLSafeTimedSerializer(os.urandom(32), salt="request-state")
        self._calls: dict[Request, _Waiting] = {}
        self._tickets: dict[str, _Waiting] = {}
        self._per_caller: Counter[str] = Counter()

    @property
    def is_waiting(self) -> bool:
        return bool(self._tickets)

    async def ask(self, request: Request, key: str | None, question: Json) -> Json:
        sent_ahead = request.params.get("inputResponses")
        if isinstance(sent_ahead, dict) and isinstance(sent_ahead.get(key), dict):
            return sent_ahead.pop(key)  # type: ignore[no-any-return]
        waiting = self._calls.get(request) or self._admit(request)
        waiting.asked += 1
        key = key if key and key not in waiting.questions else f"question-{waiting.asked}"
        answer = asyncio.get_running_loop().create_future()
        waiting.questions[key] = question, answer
        # On the loop's next turn, so that questions asked side by side go out together.
        answer.get_loop().call_soon(self._suspend, waiting)
        try:
            return await answer  # type: ignore[no-any-return]
        finally:
            del waiting.questions[key]

    def resume(self, retry: Request) -> asyncio.Future[Json]:
        """Hand a retry's answers to the call that waits for them, and return its next response."""
        answers = retry.answers()
        state = retry.param("requestState", str)
        owner = state.partition("~")[0]
        if self._relay and self._relay.is_elsewhere(owner):
            return asyncio.ensure_future(self._relay.forward(retry, owner))
        waiting = self._redeem(retry, state.removeprefix(self._prefix))
        request = waiting.request
        request.id, request.meta, request.send = retry.id, retry.meta, retry.send
        for key, (_, answer) in waiting.questions.items():
            if key in answers:
                settle(answer, answers[key])
        request.task.get_loop().call_soon(self._suspend, waiting)
        return request.follow()

    def close(self) -> None:
        for request in self._calls:
            request.task.cancel()

    def _admit(self, request: Request) -> _Waiting:
        caller = request.session.caller.id
        if self._per_caller[caller] >= MAX_PER_CALLER:
            raise Unanswered(f"{MAX_PER_CALLER} calls are already waiting for answers.")
        self._per_caller[caller] += 1
        self._calls[request] = waiting = _Waiting(request)
        # The request has its task only once its first step is over.
        asyncio.get_running_loop().call_soon(
            lambda: request.task.add_done_callback(lambda _: self._leave(request))
        )
        return waiting

    def _leave(self, request: Request) -> None:
        del self._calls[request]
        self._per_caller -= Counter([request.session.caller.id])

    def _suspend(self, waiting: _Waiting) -> None:
        request = waiting.request
        unanswered = {
            key: question for key, (question, answer) in waiting.questions.items() if not answer.done()
        }
        if not unanswered or request.reply is None or request.reply.done():
            return
        waiting.ticket = os.urandom(16).hex()
        waiting.expiry = request.task.get_loop().call_later(QUESTION_SECONDS, self._expire, waiting)
        self._tickets[waiting.ticket] = waiting
        state = self._prefix + self._seal.dumps([waiting.ticket, _binding(request)])
        result = {"resultType": "input_required", "inputRequests": unanswered, "requestState": state}
        request.reply.set_result(request.response(result))

    def _expire(self, waiting: _Waiting) -> None:
        del self._tickets[waiting.ticket]
        waiting.request.task.cancel()

    def _redeem(self, retry: Request, sealed: str) -> _Waiting:
        try:
            ticket, binding = self._seal.loads(sealed, max_age=QUESTION_SECONDS)
        except BadData:
            raise ProtocolError(INVALID_PARAMS, "The request state is not valid, or has expired.") from None
        if binding != _binding(retry):
            raise ProtocolError(INVALID_PARAMS, "The request state belongs to another request or caller.")
        waiting = self._tickets.pop(ticket, None)
        if waiting is None or waiting.expiry is None or waiting.request.task.cancelled():
            raise ProtocolError(INVALID_PARAMS, "The request state has been used, or has expired.")
        waiting.expiry.cancel()
        return waiting


def _binding(request: Request) -> str:
    params = request.params
    target = params.get("name"), params.get("uri"), params.get("arguments") or {}
    return digest([request.session.key, request.method, *target])
