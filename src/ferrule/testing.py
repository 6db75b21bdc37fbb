"""Test your own tools through the whole pipeline, in memory, with scripted approvals and answers."""

from collections.abc import Iterable
from typing import Any, Self

from ferrule.assembly import Runtime
from ferrule.core.content import Document, Message
from ferrule.core.data import Json, to_data
from ferrule.core.result import Result
from ferrule.core.skill import Skill
from ferrule.core.verdict import Caller
from ferrule.mcp.protocol.objects import tool_object
from ferrule.runtime.callbacks import Answer, Approval, Approver, Question
from ferrule.runtime.session import Arguments


class ScriptedApprover:
    """A ScriptedApprover gives the listed answers in order, then says no. `asked` lists the approvals."""

    def __init__(self, *answers: Answer | bool) -> None:
        self._answers = iter(answers)
        self.asked: list[Approval] = []

    def __call__(self, approval: Approval) -> Answer | bool:
        self.asked.append(approval)
        return next(self._answers, "no")


class Client:
    """A Client is one conversation with some skills. Use it with `async with`.

    It records the progress reports, log lines and questions that it receives.

    Args:
        answers: The answers to the tools' questions, in order: a value, a dict of fields or None to decline.
        caller: The caller's id, or a `Caller` with scopes and claims.
        options: Keyword arguments for the `Runtime`, such as `policy` and `root`.
    """

    def __init__(
        self,
        skills: Skill | Iterable[Skill],
        *,
        approve: Approver | None = None,
        answers: Iterable[Any] = (),
        caller: Caller | str | None = None,
        **options: Any,
    ) -> None:
        self.progress: list[tuple[float, float | None, str | None]] = []
        self.logs: list[str] = []
        self.questions: list[Question] = []
        self._answers = iter(answers)
        self.runtime = Runtime(skills, **options)
        self.session = self.runtime.session(
            approve=approve,
            caller=caller,
            answer=self._answer,
            progress=lambda *report: self.progress.append(report),
            log=lambda message, _: self.logs.append(message),
        )

    async def __aenter__(self) -> Self:
        await self.runtime.open()
        await self.runtime.refresh_tools(self.session.caller)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.runtime.close()

    def tools(self) -> dict[str, Json]:
        """Return the MCP tool objects that a host would get, by name."""
        return {tool.name: to_data(tool_object(tool)) for tool in self.runtime.tools(self.session.caller)}

    async def call(self, name: str, arguments: Arguments = None, /, **keywords: Any) -> Result:
        return await self.session.call(name, arguments or keywords)

    async def read(self, uri: str) -> list[Document]:
        return await self.session.read(uri)

    async def prompt(self, name: str, /, **arguments: Any) -> list[Message]:
        return await self.session.prompt(name, arguments)

    def _answer(self, question: Question) -> Json | None:
        self.questions.append(question)
        answer = next(self._answers, None)
        return answer if isinstance(answer, dict | None) else {"value": answer}
