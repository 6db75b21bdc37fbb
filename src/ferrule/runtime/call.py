"""This module defines the values that pass through the pipeline."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from ferrule.core.context import Context
from ferrule.core.data import Json, is_large, to_data
from ferrule.core.result import Result
from ferrule.core.skill import Skill
from ferrule.core.taint import Taint
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller, Verdict
from ferrule.runtime.callbacks import ClientCallbacks
from ferrule.runtime.conversation import Conversation
from ferrule.runtime.locks import Lock
from ferrule.runtime.slot import Slot
from ferrule.system.threads import in_thread

T = TypeVar("T")


class CallRecord(Struct):
    """A CallRecord records what has happened to a call. The audit and tracing read it when the call ends."""

    arguments: Any
    """These are the arguments as last validated, or as they arrived if they were never valid."""
    verdict: Verdict | None = None
    taint: Taint = ()
    """This is the taint that the conversation had when the call was last judged."""
    approval: str | None = None
    """This is the person's answer, or `grant` if an earlier answer covered the call."""
    grant: str | None = None
    """This describes the grants that covered the call."""
    is_unreviewed: bool = False
    """This is true if a function approved the call with a bare True."""
    is_approved: bool = False
    """This is true if a person saw this exact call and approved it. A rule, mode or grant does not count."""
    has_started: bool = False
    """This is true once the call has passed every check, and has gone on to its middleware and handler."""
    stored_taint: Taint = ()
    """These are the taint labels that this call has already added to its conversation."""
    nested_taint: Taint = ()
    """These are the taint labels on the results of the tools that this call has called."""
    notes: Json = field(default_factory=dict)
    """These are the fields that extensions add to the call's audit line."""


class Call(Struct, frozen=True, eq=False):
    """A Call is one request to run a tool. Middleware gets one, and passes it or a `replace`d copy on."""

    name: str
    arguments: Any
    """The arguments are JSON data, and are an object once the call is validated."""
    skill: Skill
    tool: Tool
    conversation: Conversation
    client: ClientCallbacks
    lock: Lock | None
    """The call must hold this lock to run. It is None if the call waits for no other."""
    is_large: bool
    """If this is true, the arguments are checked in a thread, so that they hold up no other call."""
    record: CallRecord
    new_context: Callable[["Call"], Context]
    parent: "Call | None" = None
    """This is the call whose tool made this one."""
    slot: Slot | None = None
    """This is the innermost slot that this call or one above it has entered."""
    uri: str | None = None
    """This is the URI of the resource that the call reads."""

    @property
    def caller(self) -> Caller:
        return self.conversation.caller

    @property
    def context(self) -> Context:
        """Return a context like the one that the tool gets, with which to log, ask or call other tools."""
        return self.new_context(self)

    @property
    def depth(self) -> int:
        """Return how many calls lie above this one."""
        return self.parent.depth + 1 if self.parent else 0

    def replace(self, *, arguments: Any) -> "Call":
        """Return the same call with other arguments, which are validated and judged before they run."""
        arguments = to_data(arguments)
        return replace(self, arguments=arguments, is_large=is_large(arguments))

    def in_slot(self, slot: Slot) -> "Call":
        return replace(self, slot=slot)

    def is_concurrency_safe(self) -> bool:
        return self.tool.flag_value(self.skill.concurrency_flag(self.tool), self.arguments)

    def paused(self) -> AbstractAsyncContextManager[None]:
        """Hold no lock, and stop the timeout's clock, during a long wait for someone else."""
        return self.slot.paused() if self.slot else nullcontext()

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a function whose cost grows with the call's arguments, in a thread if those are large."""
        if self.is_large:
            return await in_thread(function, *arguments)
        return function(*arguments)


class ApprovedCall(Struct, frozen=True):
    """An ApprovedCall is the plain data that says a call may run. It can be stored and resumed elsewhere."""

    tool: str
    arguments: Json
    caller: Caller
    conversation: str
    verdict: Verdict
    """A verdict of `ask` means that a person or a grant approved the call."""
    taint: Taint = field(name="marks")  # Queued tasks are stored with this key.
    """This is the taint that the conversation had when the call was approved."""
    by_person: bool = False
    """This is true if a person saw this exact call, and false if a grant covered it."""


CallNext = Callable[[Call], Awaitable[Result]]
Middleware = Callable[[Call, CallNext], Awaitable[Result]]
