"""Define what the adapters share: calls from any event loop, and approvals that outlast a paused run."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

import msgspec

from ferrule.core.approval import Answer, Approval
from ferrule.core.data import Json
from ferrule.core.errors import Invalid, NotFound, SetupError
from ferrule.core.result import Result
from ferrule.providers import anthropic
from ferrule.providers.attachments import PDF, FileLimits
from ferrule.providers.schemas import Dialect
from ferrule.providers.turns import ModelCall, read_arguments
from ferrule.runtime.errors import error_result
from ferrule.runtime.session import Session

T = TypeVar("T")
FILES = FileLimits(("image/png", "image/jpeg", "image/webp", PDF), max_bytes=3_900_000, max_side=2000)
"""These are the files that every vendor takes, since a framework does not say which one it calls."""


class Pause(msgspec.Struct):
    """A Pause is a call that a framework has put to a person."""

    call_id: str
    approval: Approval
    denial_note: str = ""
    """If the call had begun before it paused, this tells the model so, in case the person says no."""

    @classmethod
    def of(cls, call_id: str, name: str, result: Result) -> Self:
        """Return the pause for a call whose result waits for an approval."""
        approval = result.approval
        assert approval
        if approval.tool == name:
            return cls(call_id, approval)
        note = (
            f"It had run as far as its call of {approval.tool}, and ends there. Do not repeat it. "
            f"This was its result when it paused:\n{result.text}"
        )
        return cls(call_id, approval, note)


class Bridge:
    """A Bridge makes a framework's calls in one session."""

    def __init__(self, session: Session, dialect: Dialect = anthropic.MESSAGES.non_strict) -> None:
        if not isinstance(session, Session):
            raise TypeError(f"An adapter takes runtime.session(), not a {type(session).__name__}.")
        self.session = session
        self.runtime: Any = session.runtime
        self._dialect = dialect
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def definitions(self) -> list[Json]:
        """Return each tool's `name`, `description` and `input_schema`, with no key that a vendor refuses."""
        return anthropic.tools(self.runtime, strict=False, caller=self.session.caller)

    async def refresh_tools(self) -> None:
        """Ask hosted servers what they show the caller. On another loop, `definitions` does that itself."""
        if self.runtime.dispatcher.loop.is_current():
            await self.runtime.refresh_tools(self.session.caller)

    async def on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        """Await on the runtime's loop, which under `with Runtime(...)` is not the framework's."""
        handle = self.session.runtime.dispatcher.loop
        if handle.is_current():
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, handle.loop))

    def arguments(self, name: str, written: Any) -> Any:
        """Return what a model wrote as the tool's own arguments. Raises `Invalid`."""
        return read_arguments(self.session, self._dialect, ModelCall(None, name, written))

    def lock_for(self, name: str, written: Any) -> asyncio.Lock:
        """Return the lock to hold while an approved call is made.

        Equal calls share one waiting approval, so each has to answer and use it before the next one asks.
        """
        return self._locks.setdefault(f"{name} {written!r}", asyncio.Lock())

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
        if shown is None or asked is None or _question(asked) != _question(shown):
            return result
        with suppress(NotFound):  # Someone else has just answered it, and their answer stands.
            await self.runtime.answer(asked.id, answer if answer in choices_of(asked) else "once")
        return await self.session.call(name, arguments)

    async def note_pause(self, key: str, pause: Pause) -> None:
        """Keep a pause with the conversation, where another process that shares the state finds it."""
        await self.session.conversation.records("pause").put(key, msgspec.json.encode(pause).decode())

    async def find_pause(self, key: str) -> Pause | None:
        text = await self.session.conversation.records("pause").get(key)
        return msgspec.json.decode(text, type=Pause) if text else None

    async def withdraw(self, approval: Approval) -> None:
        """Remove an approval that was denied in the framework, so that nobody can still grant it."""
        await self.runtime.approvals.take(approval.id)

    async def note_run(self, key: str) -> None:
        """Record that a framework's run belongs to this conversation."""
        await self.session.conversation.records("run").put(key, "started")

    async def knows_run(self, key: str) -> bool:
        return await self.session.conversation.records("run").get(key) is not None


def wrong_session() -> SetupError:
    """Return the error that stops a run which would go on without its conversation's taint."""
    return SetupError(
        "This run was paused in another session, or too long ago. Resume it in the same session: pass the "
        "same id to runtime.session(id=...), and in another process the same state to Runtime(state=...)."
    )


def choices_of(approval: Approval) -> dict[Answer, str]:
    """Return the answers that a framework offers.

    `new_conversation` is left out. A paused run goes on with its history, and needs its stored pauses.
    """
    return {answer: label for answer, label in approval.choices.items() if answer != "new_conversation"}


def approval_as_data(approval: Approval) -> Json:
    """Return an approval as the plain data that a framework stores and shows."""
    data: Json = msgspec.to_builtins(approval)
    return data | {"text": approval.text, "choices": choices_of(approval)}


def must_wait(name: str) -> Result:
    """Return the result of a call that has to ask, at a point where its framework cannot pause."""
    return Result(f"{name} needs approval, and did not run. Make the same call again to ask.", is_error=True)


def _question(approval: Approval) -> object:
    return approval.tool, approval.arguments, approval.reason
