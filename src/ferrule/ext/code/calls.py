"""Run a script's tool calls. Each goes through the whole pipeline, nested in the `run_code` call."""

import asyncio
import os
from collections import defaultdict, deque
from collections.abc import Callable

from msgspec.structs import replace

from ferrule.core.content import Part, text_of
from ferrule.core.context import Context
from ferrule.core.data import preview
from ferrule.core.errors import Invalid, NotFound
from ferrule.core.masking import mask
from ferrule.core.result import Result
from ferrule.core.transform import Route
from ferrule.ext.code.functions import Function
from ferrule.ext.code.interpreter import SLEEP, Outcome, Request
from ferrule.ext.code.report import Write, WriteState
from ferrule.ext.code.source import Source
from ferrule.ext.code.taint import LiteralCallConversation, ScriptClient, ScriptConversation
from ferrule.ext.code.values import value_of
from ferrule.policy.taint import has_label
from ferrule.runtime.call import Call
from ferrule.runtime.dispatcher import running_call
from ferrule.runtime.locks import FairLock
from ferrule.runtime.session import MAX_CONCURRENT_CALLS
from ferrule.system.tasks import start_task

MAX_MEDIA = 4


class Calls:
    """Calls runs what one script requests, and keeps the outcomes until the script takes them.

    Args:
        find: Returns the function that has a given name in the script.
        route: Returns the route for a tool's name and its arguments.
    """

    def __init__(
        self,
        ctx: Context,
        source: Source,
        find: Callable[[str], Function | None],
        route: Callable[[str, object], Route],
    ) -> None:
        self._dispatcher, self._parent = running_call(ctx)
        self._id = os.urandom(8).hex()
        self._parent.record.notes["script"] = self._id
        self.source = source
        self._find = find
        self._route = route
        self.conversation = ScriptConversation(self._parent.conversation)
        self._client = ScriptClient(self._parent.client, self.conversation)
        # A tool that calls `run_code` may have built the script from anything that it has read.
        self.predates_untrusted_input = self._parent.parent is None and not ctx.tainted
        self.outcomes: dict[int, Outcome] = {}
        self.writes: list[Write] = []
        self.media: deque[Part] = deque(maxlen=MAX_MEDIA)
        self.unanswered: list[tuple[Request, Result]] = []
        """These calls need approval, but nobody could be asked. No call starts after one is added."""
        self.queued: deque[Request] = deque()
        self.running: dict[int, Request] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._locks: defaultdict[str, FairLock] = defaultdict(FairLock)
        self._has_changed = asyncio.Event()

    async def wait_for_any(self) -> None:
        """Run the queued calls until there is an outcome, or until nothing more can run."""
        is_idle = not (self._tasks or self.outcomes or self.unanswered)
        if is_idle and len(self.queued) == 1:
            await self._run(self.queued.popleft())  # The usual case needs no task of its own.
        else:
            await self._run_queued(until_first_outcome=True)

    def take_outcomes(self) -> dict[int, Outcome]:
        outcomes = self.outcomes
        self.outcomes = {}
        return outcomes

    async def wait_for_all(self) -> None:
        await self._run_queued(until_first_outcome=False)

    def cancel(self) -> None:
        self.queued.clear()
        for task in self._tasks:
            task.cancel()

    async def wait_cancelled(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _run_queued(self, until_first_outcome: bool) -> None:
        loop = asyncio.get_running_loop()
        while True:
            while self.queued and len(self._tasks) < MAX_CONCURRENT_CALLS and not self.unanswered:
                task = start_task(self._run(self.queued.popleft()), loop)
                if not task.done():
                    self._tasks.add(task)
                    task.add_done_callback(self._on_task_done)
            if not self._tasks:
                return
            # A script that has to stop first lets its running calls finish, so that it can be saved.
            if until_first_outcome and self.outcomes and not self.unanswered:
                return
            self._has_changed.clear()
            await self._has_changed.wait()

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        self._has_changed.set()

    async def _run(self, request: Request) -> None:
        self.running[request.id] = request
        try:
            if request.name == SLEEP:
                await asyncio.sleep(request.keywords["delay"])
                self.outcomes[request.id] = Outcome()
            else:
                await self._call_tool(request)
        except Exception as error:
            self.outcomes[request.id] = Outcome(mask(f"{request.name}: {error}"), "RuntimeError")
        finally:
            del self.running[request.id]

    async def _call_tool(self, request: Request) -> None:
        call = self._new_call(request)
        state: WriteState = "interrupted"
        try:
            result = await self._dispatcher.submit(call)
            state = "failed" if result.is_error else "done"
        finally:
            if call.record.has_started and _may_write(call):
                line = self.source.line(request.span)
                self.writes.append(Write(_summary(request), line, state))
        if result.approval or (result.refused and self._client.found_nobody_to_ask):
            self.unanswered.append((request, result))
            # Sorting makes every run report the same call first.
            self.unanswered.sort(key=lambda pair: pair[0].id)
        elif result.is_error:
            self.outcomes[request.id] = Outcome(_error_text(request, result), _exception_for(result))
        else:
            for part in result.content:
                if text_of(part) is None:
                    self.media.append(part)
            self.outcomes[request.id] = Outcome(value_of(result, call.tool))

    def _new_call(self, request: Request) -> Call:
        function = self._find(request.name)
        if function is None:
            raise NotFound("The tool has been withdrawn.")
        route = self._route(function.tool.name, function.arguments(request.keywords))
        call = self._dispatcher.new_call(route, self.conversation, self._client, self._parent)
        call.record.notes["script"] = self._id
        if call.lock is None:  # A script's calls share locks even if the conversation's calls do not.
            call = replace(call, lock=self._locks[call.skill.lock])
        seen = self.conversation.seen
        literals_may_help = self.predates_untrusted_input and has_label(seen, "untrusted")
        if not literals_may_help or self.source.runs_other_code:
            return call
        literals = self.source.literals(request.span, request.name, request.keywords)
        if literals is None:
            return call
        # This makes `ctx.tainted` true, so that what the tool stores is tainted.
        call.record.nested_taint = seen
        view = LiteralCallConversation(self.conversation, call, function.arguments(literals))
        return replace(call, conversation=view)


def _may_write(call: Call) -> bool:
    try:
        return not call.tool.flag_value(call.tool.read_only, call.record.arguments)
    except Exception:
        return True


def _summary(request: Request) -> str:
    arguments = [f"{name}={preview(value, 60)}" for name, value in request.keywords.items()]
    return f"{request.name}({', '.join(arguments)[:200]})"


def _error_text(request: Request, result: Result) -> str:
    if result.text.startswith(request.name):
        return result.text
    return f"{request.name}: {result.text}"


def _exception_for(result: Result) -> str:
    if result.refused:
        return "PermissionError"
    if isinstance(result.error, Invalid):
        return "ValueError"
    return "RuntimeError"
