"""The other end of a call: whoever sees its progress and answers its questions."""

import asyncio
import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from msgspec import Struct

from ferrule.core.context import LogLevel
from ferrule.core.data import Json
from ferrule.core.errors import Unanswered
from ferrule.core.masking import log
from ferrule.system.threads import in_thread

Answer = Literal["no", "once", "conversation", "new_conversation"]


class Approval(Struct, frozen=True):
    """A call that waits for a person."""

    tool: str
    arguments: Json
    description: str
    reason: str
    tainted: bool = False
    """The taint gate is asking, so `new_conversation` is a sensible answer too."""

    @property
    def choices(self) -> dict[Answer, str]:
        choices: dict[Answer, str]
        choices = {"no": "No", "once": "Yes, once", "conversation": "Yes, for this conversation"}
        if self.tainted:
            choices["new_conversation"] = "This is a new conversation: forget what was read"
        return choices

    @property
    def text(self) -> str:
        what = self.description.rstrip("\n") if "\n" in self.description else f"{self.description}?"
        return f"Allow {what}\n\nWhy you are asked: {self.reason}"


class Question(Struct, frozen=True):
    """What `ctx.ask` wants to know. The answer is an object that fits the schema."""

    message: str
    schema: Json


Approver = Callable[[Approval], Answer | bool | Awaitable[Answer | bool]]
Answerer = Callable[[Question], Json | Awaitable[Json | None] | None]


class Host:
    """A host with nobody behind it. Transports and callbacks override what they can do."""

    reads_resources = False
    """It pages a long result through a resource link, and not through the `read_result` tool."""
    has_span = False
    """When tracing is on, it has already opened a span for its call."""

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        pass

    def log(self, message: str, level: LogLevel) -> None:
        pass

    def can_ask(self, capability: str) -> bool:
        return False

    async def request(self, method: str, params: Json, key: str | None) -> Json:
        raise Unanswered(f"This call needs to ask the host ({method}), and there is nobody to ask.")

    async def approve(self, approval: Approval) -> Answer | None:
        """The person's answer, or None if there is no way to ask."""
        return None


class RemoteHost(Host, ABC):
    """An MCP client. What it can be asked follows from its capabilities, and an approval is a form."""

    reads_resources = True
    missing_capability: str | None = None

    @property
    @abstractmethod
    def capabilities(self) -> Json: ...

    @abstractmethod
    async def put(self, method: str, params: Json, key: str | None) -> Json:
        """Get a request to the client, and its answer back."""

    def can_ask(self, capability: str) -> bool:
        settings = self.capabilities.get(capability)
        if not isinstance(settings, dict):
            return False
        # A client that lists modes of elicitation has only those.
        return capability != "elicitation" or "form" in settings or not settings

    async def request(self, method: str, params: Json, key: str | None) -> Json:
        capability = method.partition("/")[0]
        by_url = params.get("mode") == "url"
        if not ("url" in (self.capabilities.get(capability) or ()) if by_url else self.can_ask(capability)):
            self.missing_capability = capability
            raise Unanswered(f"This call needs {capability}, which the client does not offer.")
        return await self.put(method, params, key)

    async def approve(self, approval: Approval) -> Answer | None:
        if not self.can_ask("elicitation"):
            return None
        # Declining the form is the no.
        choices = {answer: label for answer, label in approval.choices.items() if answer != "no"}
        field = {"type": "string", "title": "Allow", "enum": [*choices], "enumNames": [*choices.values()]}
        schema = {"type": "object", "properties": {"allow": field | {"default": "once"}}}
        # A key that cannot be guessed, so that no answer can be sent ahead of the question.
        key = f"approval-{os.urandom(8).hex()}"
        try:
            response = await self.request(
                "elicitation/create", {"message": approval.text, "requestedSchema": schema}, key
            )
        except Unanswered:
            return None
        content: Any = response.get("content") or {}
        if response.get("action") != "accept" or not isinstance(content, dict):
            return "no"
        return next((answer for answer in choices if answer == content.get("allow", "once")), "no")


class Callbacks(Host):
    """A host made of a program's own functions. Questions are put one at a time."""

    def __init__(
        self,
        approve: Approver | None = None,
        answer: Answerer | None = None,
        progress: Callable[[float, float | None, str | None], object] | None = None,
        log: Callable[[str, LogLevel], object] | None = None,
    ) -> None:
        self._approve, self._answer, self._progress, self._log = approve, answer, progress, log
        self._floor = asyncio.Lock()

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
        content = await self._put(self._answer, question)
        return {"action": "decline"} if content is None else {"action": "accept", "content": content}

    async def approve(self, approval: Approval) -> Answer | None:
        if self._approve is None:
            return None
        answer = await self._put(self._approve, approval)
        if answer is True:
            return "once"
        if answer and answer not in [*approval.choices]:
            log.warning(
                "approve returned %r, which counts as no. Return a bool or one of %s.",
                answer,
                [*approval.choices],
            )
            return "no"
        return answer or "no"

    async def _put(self, callback: Callable[[Any], Any], question: Approval | Question) -> Any:
        async with self._floor:
            is_async = inspect.iscoroutinefunction(callback)
            return await resolved(callback(question) if is_async else await in_thread(callback, question))


async def resolved(value: Any) -> Any:
    """What a user's function gave, whether it is async or not."""
    return await value if inspect.isawaitable(value) else value
