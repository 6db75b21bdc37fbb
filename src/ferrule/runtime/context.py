"""This module implements the `Context` that a tool gets while it runs."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar, get_args

from ferrule.core.context import Context, LogLevel, Record
from ferrule.core.data import Json
from ferrule.core.errors import ToolError
from ferrule.core.masking import log, mask
from ferrule.core.result import Result
from ferrule.core.verdict import Caller, Mode
from ferrule.policy.rules import Rule
from ferrule.policy.taint import has_label, merge_taint
from ferrule.runtime.call import Call
from ferrule.runtime.catalog import Catalog
from ferrule.runtime.conversation import ONE_SHOT
from ferrule.runtime.lifespans import OpenSkills
from ferrule.runtime.taint import record_taint_early
from ferrule.system.loop import LoopHandle
from ferrule.system.tasks import start_task

T = TypeVar("T")
MAX_HELD_NOTIFICATIONS = 1000


class ContextOwner(Protocol):
    """A ContextOwner is the part of the dispatcher that a context needs."""

    root: Path
    catalog: Catalog
    loop: LoopHandle
    open_skills: OpenSkills

    async def call_nested(self, parent: Call, name: str, arguments: Any) -> Result: ...

    async def authorize_nested(self, parent: Call, name: str | None, arguments: Any) -> None: ...


class CallContext(Context):
    """A CallContext is the runtime's `Context` for one run of a handler. `Context` documents its members."""

    _held: deque[Callable[[], None]]

    def __init__(self, owner: ContextOwner, call: Call) -> None:
        self.name = call.name
        self.cancelled = False
        self.held_notifications_task: asyncio.Task[None] | None = None
        """This task records the call's taint, and then sends the notifications that were held back."""
        self._owner = owner
        self._call = call

    def unwrap(self) -> tuple[ContextOwner, Call]:
        return self._owner, self._call

    @property
    def root(self) -> Path:
        return self._owner.root

    @property
    def mode(self) -> Mode:
        return self._owner.catalog.policy.mode

    @property
    def caller(self) -> Caller:
        return self._call.caller

    @property
    def headers(self) -> Mapping[str, str]:
        return self._call.client.headers

    @property
    def conversation(self) -> str:
        return self._call.conversation.id

    @property
    def is_one_shot(self) -> bool:
        return self._call.conversation.id == ONE_SHOT

    @property
    def in_script(self) -> bool:
        return "script" in self._call.record.notes

    @property
    def script_state(self) -> dict[str, str]:
        return self._call.conversation.script_state()

    @property
    def tainted(self) -> bool:
        record = self._call.record
        return has_label(record.taint + record.nested_taint, "untrusted")

    @property
    def approved(self) -> bool:
        record = self._call.record
        was_judged_untainted = not has_label(record.taint, "untrusted")
        return record.is_approved and not (was_judged_untainted and self.tainted)

    @property
    def reviewed(self) -> bool:
        return self.approved and not self._call.record.is_unreviewed

    @property
    def shared_folders(self) -> list[str]:
        return [folder for skill in self._owner.catalog.skills.values() for folder in skill.shared_folders]

    @property
    def state(self) -> Any:
        return self._owner.open_skills.state_of(self._call.skill)

    @property
    def database(self) -> str | None:
        return self._call.conversation.store.url

    @property
    def files_read(self) -> Record:
        return self.records("file")

    def records(self, kind: str) -> Record:
        return self._call.conversation.records(kind)

    def rules(self, tool: str | None = None) -> tuple[Rule, ...]:
        return self._owner.catalog.rules(tool or self.name, self.caller)

    def address(self, uri: str) -> str:
        return self._owner.catalog.addresses.address(self._call.skill, uri)

    def progress(
        self, done: float, total: float | None = None, message: str | None = None
    ) -> Awaitable[None]:
        if total is not None:
            total = _json_number(total)
        if message:
            message = mask(message)
        return self._notify(partial(self._call.client.progress, _json_number(done), total, message))

    def log(self, message: str, level: LogLevel = "info") -> Awaitable[None]:
        if level not in get_args(LogLevel):
            raise ValueError(f"A log level is one of {', '.join(get_args(LogLevel))}.")
        return self._notify(partial(self._call.client.log, mask(str(message)), level))

    @property
    def capabilities(self) -> Json:
        return self._call.client.capabilities

    def can_ask(self, capability: str = "elicitation") -> bool:
        return self._call.client.can_ask(capability)

    async def ask(self, message: str, answer: Any = str, *, key: str | None = None) -> Any:
        from ferrule.runtime.forms import Form

        form = Form(answer)
        params = {"message": message, "requestedSchema": form.schema}
        return form.read(await self.request("elicitation/create", params, key=key))

    async def request(self, method: str, params: Json | None = None, *, key: str | None = None) -> Json:
        await record_taint_early(self._call)
        async with self._call.paused():
            return await self._call.client.request(method, params or {}, key)

    async def call(self, tool: str, arguments: Mapping[str, Any] | None = None) -> Result:
        result = await self._owner.call_nested(self._call, tool, arguments)
        record = self._call.record
        record.nested_taint = merge_taint(record.nested_taint, result.taint)
        return result

    async def authorize(self, arguments: Mapping[str, Any], tool: str | None = None) -> None:
        await self._owner.authorize_nested(self._call, tool, arguments)

    def paused(self) -> AbstractAsyncContextManager[None]:
        return self._call.paused()

    aside = paused

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self.cancelled:
            coroutine.close()
            raise ToolError("The call was cancelled.")
        return self._owner.loop.run(coroutine)

    def _notify(self, send: Callable[[], None]) -> Awaitable[None]:
        if not self.cancelled:
            self._owner.loop.call(self._send_after_recording_taint, send)
        return _DONE

    def _send_after_recording_taint(self, send: Callable[[], None]) -> None:
        """Send a notification, but hold it back until the conversation has the call's taint."""
        task = self.held_notifications_task
        if task is None and _declares_taint(self._call):
            self._held = deque([send], MAX_HELD_NOTIFICATIONS)
            self.held_notifications_task = start_task(
                self._record_taint_and_send_held(), self._owner.loop.loop
            )
        elif task and (self._held or not task.done()):
            self._held.append(send)
        else:
            send()

    async def _record_taint_and_send_held(self) -> None:
        try:
            await record_taint_early(self._call)
            while self._held:
                self._held.popleft()()
        except Exception as error:
            log.warning("The progress and logs of a call of %s are dropped: %s", self.name, error)


def _declares_taint(call: Call | None) -> bool:
    """Return whether the tool of a call, or of one above it, is declared untrusted or private."""
    while call:
        if call.tool.untrusted or call.tool.private:
            return True
        call = call.parent
    return False


def _json_number(value: float) -> float:
    """Return a number that JSON can carry, which numpy's are not."""
    return value if type(value) is int else float(value)


class _Done:
    """A _Done is an awaitable that has already finished, so nobody has to await it."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


_DONE = _Done()
