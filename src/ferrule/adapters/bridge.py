"""What the adapters share: a session's tools and calls, from any loop, and approvals that outlast a pause."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import msgspec

from ferrule.core.approval import Answer, Approval
from ferrule.core.data import Json
from ferrule.core.errors import Invalid, NotFound
from ferrule.core.result import Result
from ferrule.providers import anthropic
from ferrule.providers.attachments import PDF, FileLimits
from ferrule.providers.schemas import Dialect
from ferrule.providers.turns import ModelCall, read_arguments
from ferrule.runtime.errors import error_result
from ferrule.runtime.session import Session

T = TypeVar("T")
FILES = FileLimits(("image/png", "image/jpeg", "image/webp", PDF), max_bytes=3_900_000, max_side=2000)
"""What every vendor takes, since a framework does not say which one it calls."""


class Pause(msgspec.Struct):
    """A Pause is a call that a framework has put to a person."""

    call_id: str
    approval: Approval


class Bridge:
    def __init__(self, session: Session, dialect: Dialect = anthropic.MESSAGES.non_strict) -> None:
        if not isinstance(session, Session):
            raise TypeError(f"An adapter takes runtime.session(), not a {type(session).__name__}.")
        self.session = session
        self.runtime: Any = session.runtime
        self._dialect = dialect

    def definitions(self) -> list[Json]:
        """Return each tool's `name`, `description` and `input_schema`, with no key that a vendor refuses."""
        return anthropic.tools(self.runtime, strict=False, caller=self.session.caller)

    async def on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        """Await on the runtime's loop, which under `with Runtime(...)` is not the framework's."""
        handle = self.session.runtime.dispatcher.loop
        if handle.is_current():
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, handle.loop))

    def arguments(self, name: str, written: Any) -> Any:
        """Return what a model wrote as the tool's own arguments. Raises `Invalid`."""
        return read_arguments(self.session, self._dialect, ModelCall(None, name, written))

    async def call(
        self, name: str, written: Any, shown: Approval | None = None, answer: Answer = "once"
    ) -> Result:
        """Make a call. The answer to a `shown` approval counts only if the call still asks the same."""
        try:
            arguments = self.arguments(name, written)
        except Invalid as error:
            return error_result(error)
        result = await self.session.call(name, arguments)
        asked = result.approval
        if not (shown and asked and _question(asked) == _question(shown)):
            return result
        with suppress(NotFound):  # Someone else has just answered it, and their answer stands.
            await self.runtime.answer(asked.id, answer if answer in asked.choices else "once")
        return await self.session.call(name, arguments)

    async def note_pause(self, key: str, pause: Pause) -> None:
        """Keep a pause with the conversation, where another process that shares the state finds it."""
        await self.session.conversation.records("pause").put(key, msgspec.json.encode(pause).decode())

    async def find_pause(self, key: str) -> Pause | None:
        text = await self.session.conversation.records("pause").get(key)
        return msgspec.json.decode(text, type=Pause) if text else None


def described(approval: Approval) -> Json:
    """Return an approval as the plain data that a framework stores and shows."""
    data: Json = msgspec.to_builtins(approval)
    return data | {"text": approval.text}


def must_wait(name: str) -> Result:
    """Return the result of a call that has to ask, at a point where its framework cannot pause."""
    return Result(f"{name} needs approval, and did not run. Make the same call again to ask.", is_error=True)


def _question(approval: Approval) -> object:
    return approval.tool, approval.arguments, approval.reason
