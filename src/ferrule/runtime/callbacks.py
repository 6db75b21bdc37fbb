"""These callbacks reach the client of a call, which shows its progress and answers its questions."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal

from msgspec import Struct

from ferrule.core.approval import Answer as Answer
from ferrule.core.approval import Approval as Approval
from ferrule.core.context import LogLevel
from ferrule.core.data import Json
from ferrule.core.errors import Unanswered
from ferrule.core.masking import log
from ferrule.system.tasks import maybe_await
from ferrule.system.threads import in_thread


class Question(Struct, frozen=True):
    """A Question is what `ctx.ask` asks. The answer is an object that fits the schema."""

    message: str
    schema: Json


Approver = Callable[[Approval], Answer | bool | Awaitable[Answer | bool]]
Answerer = Callable[[Question], Json | Awaitable[Json | None] | None]
Reply = Answer | Literal[True] | None
"""A Reply is a client's response to an approval.

None means that nobody can be asked. True is a program's bare yes: it allows the call once, but does not
show that a person has read it.
"""


class ClientCallbacks:
    """ClientCallbacks reach the client of a call. With this base class there is nobody to ask."""

    reads_resources = False
    """This is true if the client reads a long result through a resource link, and not with `read_result`."""

    sets_policy = False
    """This is true if the client also chose the policy, so a refusal can name a rule that would allow it."""

    has_approver = False
    """This is true if a function of the program answers every approval, so that none is left waiting."""

    def can_forget_taint(self) -> bool:
        """Return whether the answer `new_conversation` would leave this client's calls untainted."""
        return True

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        pass

    def log(self, message: str, level: LogLevel) -> None:
        pass

    @property
    def headers(self) -> Mapping[str, str]:
        return {}

    @property
    def capabilities(self) -> Json:
        return {kind: {} for kind in ("elicitation", "sampling", "roots") if self.can_ask(kind)}

    def can_ask(self, capability: str) -> bool:
        return False

    async def request(self, method: str, params: Json, key: str | None) -> Json:
        raise Unanswered(f"This call needs to ask the host ({method}), and there is nobody to ask.")

    async def approve(self, approval: Approval) -> Reply:
        """Ask a person to approve a call."""
        return None


class FunctionCallbacks(ClientCallbacks):
    """FunctionCallbacks call a program's own functions. They ask one question at a time."""

    sets_policy = True

    def __init__(
        self,
        approve: Approver | None = None,
        answer: Answerer | None = None,
        progress: Callable[[float, float | None, str | None], object] | None = None,
        log: Callable[[str, LogLevel], object] | None = None,
    ) -> None:
        self._approve = approve
        self.has_approver = approve is not None
        self._answer = answer
        self._progress = progress
        self._log = log
        self._one_at_a_time = asyncio.Lock()

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        if self._progress:
            self._progress(done, total, message)

    def log(self, message: str, level: LogLevel) -> None:
        if self._log:
            self._log(message, level)

    def can_ask(self, capability: str) -> bool:
        return capability == "elicitation" and self._answer is not None

    async def request(self, method: str, params: Json, key: str | None) -> Json:
        if method != "elicitation/create" or self._answer is None:
            return await super().request(method, params, key)
        question = Question(params["message"], params.get("requestedSchema", {}))
        content = await self._ask(self._answer, question)
        if content is None:
            return {"action": "decline"}
        return {"action": "accept", "content": content}

    async def approve(self, approval: Approval) -> Reply:
        if self._approve is None:
            return None
        answer: Answer | bool = await self._ask(self._approve, approval)
        if answer is True:
            return True
        if answer and answer not in list(approval.choices):
            log.warning(
                "approve returned %r, which counts as no. Return a bool or one of %s.",
                answer,
                list(approval.choices),
            )
            return "no"
        return answer or "no"

    async def _ask(self, callback: Callable[[Any], Any], question: Approval | Question) -> Any:
        async with self._one_at_a_time:
            if inspect.iscoroutinefunction(callback):
                return await callback(question)
            return await maybe_await(await in_thread(callback, question))
