"""This module makes a `Call` from a name and arguments, and a `Result` from any outcome of the pipeline."""

from collections.abc import Awaitable, Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ferrule.core.context import Context
from ferrule.core.data import is_large, to_data
from ferrule.core.errors import Refused, ToolError
from ferrule.core.masking import mask_result
from ferrule.core.result import Result
from ferrule.core.transform import Route
from ferrule.core.verdict import Verdict, deny
from ferrule.runtime.call import ApprovedCall, Call, CallNext, CallRecord, Middleware
from ferrule.runtime.callbacks import ClientCallbacks
from ferrule.runtime.catalog import Catalog, placeholder_route
from ferrule.runtime.context import CallContext
from ferrule.runtime.conversation import Conversation
from ferrule.runtime.errors import error_result
from ferrule.runtime.handler import HandlerRunner
from ferrule.runtime.lifespans import OpenSkills
from ferrule.runtime.middleware import build_middleware_stack
from ferrule.runtime.pipeline import Pipeline, validate
from ferrule.system.loop import LoopHandle

MAX_DEPTH = 16
"""Tools can call each other to this depth."""


class Dispatcher:
    """A Dispatcher makes the calls of an open runtime, and takes them through the pipeline.

    Middleware has one shape and three places. From the outside in, they are:

    Args:
        build_observers: Returns the observers, which see every call, even an invalid or refused one.
        early_middleware: This runs before validation and authorization, which check what it passes on.
        middleware: This runs after authorization, and before the result's taint is recorded.
    """

    def __init__(
        self,
        catalog: Catalog,
        root: Path,
        open_skills: OpenSkills,
        build_observers: Callable[[], Sequence[Middleware]],
        early_middleware: Sequence[Middleware],
        middleware: Sequence[Middleware],
    ) -> None:
        self.catalog = catalog
        self.root = root
        self.open_skills = open_skills
        self.loop = LoopHandle()
        self._new_context = partial(CallContext, self)
        self.pipeline = Pipeline(catalog, HandlerRunner(self._new_context), middleware)
        self._build_observers = build_observers
        self._early_middleware = early_middleware

    @cached_property
    def _observers(self) -> list[Middleware]:
        # They are built at the first call, since a lifespan may configure tracing.
        return list(self._build_observers())

    def add_observer(self, observer: Middleware) -> None:
        """Show an observer the calls that start from now on."""
        self._observers.append(observer)

    def route(
        self,
        name: str,
        arguments: Any,
        conversation: Conversation,
        client: ClientCallbacks,
        parent: Call | None = None,
        large: bool | None = None,
    ) -> tuple[Call, ToolError | None]:
        """Return the call that a name and JSON arguments stand for, and the reason if it cannot be made.

        A transport that knows from their bytes whether the arguments are large passes that as `large`.
        """
        try:
            route = self.catalog.toolset.route(name, arguments, conversation.caller)
        except ToolError as error:
            call = self.new_call(placeholder_route(arguments), conversation, client, parent, name=name[:100])
            return call, error
        return self.new_call(route, conversation, client, parent, large=large), None

    def new_call(
        self,
        route: Route,
        conversation: Conversation,
        client: ClientCallbacks,
        parent: Call | None = None,
        *,
        uri: str | None = None,
        name: str = "",
        large: bool | None = None,
    ) -> Call:
        skill, tool, arguments = route
        needs_lock = conversation.is_ordered or skill.has_named_lock
        return Call(
            name or tool.name,
            arguments,
            skill,
            tool,
            conversation,
            client,
            lock=conversation.lock(skill.lock) if needs_lock else None,
            is_large=is_large(arguments) if large is None else large,
            record=CallRecord(arguments),
            new_context=self._new_context,
            parent=parent,
            slot=parent.slot if parent else None,
            uri=uri,
        )

    def submit(self, call: Call, steps: CallNext | None = None) -> Awaitable[Result]:
        """Take a new call through `call_tool`, or through other steps. Only cancellation raises."""
        steps = steps or self.pipeline.call_tool
        if self._early_middleware:
            steps = build_middleware_stack(self._early_middleware, steps)
        if call.is_large:
            steps = build_middleware_stack([self.pipeline.scheduler.keep_place], steps)
        return self.observe(call, steps)

    async def resume(self, call: Call, approved: ApprovedCall) -> Result:
        """Run a call that was approved earlier, perhaps by another process. Only cancellation raises."""

        async def steps(call: Call) -> Result:
            call = await validate(call)
            return await self.pipeline.execute(call, await self.pipeline.authorize(call, approved))

        return await self.observe(call, steps)

    def observe(self, call: Call, steps: CallNext) -> Awaitable[Result]:
        """Run some steps inside the observers, and turn their errors into a result."""
        if not self._observers:
            return _catch_errors(call, steps)
        return build_middleware_stack([*self._observers, _catch_errors], steps)(call)

    async def report(self, call: Call, error: ToolError) -> Result:
        """Show the observers a call that cannot run, and return its error result."""

        async def fail(call: Call) -> Result:
            raise error

        return await self.observe(call, fail)

    async def explain(self, call: Call) -> Verdict:
        """Return the verdict that a call would get, without running it. Raises `Invalid`."""

        async def judge_only(call: Call) -> Result:
            await self.pipeline.explain(await validate(call))
            return Result()

        try:
            await build_middleware_stack(self._early_middleware, judge_only)(call)
        except Refused as error:
            return call.record.verdict or deny(str(error))
        assert call.record.verdict
        return call.record.verdict

    async def call_nested(self, parent: Call, name: str, arguments: Any) -> Result:
        """Make a call for `ctx.call`, through every step."""
        try:
            arguments = as_json_arguments(arguments)
        except ToolError as invalid:
            return error_result(invalid)
        conversation = parent.conversation.for_nested_calls()
        call, error = self.route(name, arguments, conversation, parent.client, parent)
        if call.depth > MAX_DEPTH:
            error = ToolError(f"{call.name} was not called: tools can call each other {MAX_DEPTH} deep.")
        if error:
            return await self.report(call, error)
        return await self.submit(call)

    async def authorize_nested(self, parent: Call, name: str | None, arguments: Any) -> None:
        """Judge other arguments for `ctx.authorize`. Only a refusal is shown to the observers."""
        arguments = as_json_arguments(arguments)
        route: Route = parent.skill, parent.tool, arguments
        if name:
            route = self.catalog.toolset.route(name, arguments, parent.caller)
        call = self.new_call(route, parent.conversation.for_authorizing(route), parent.client, parent)
        try:
            await self.pipeline.authorize(await validate(call))
        except Refused as error:
            await self.report(call, error)
            raise


def running_call(ctx: Context) -> tuple[Dispatcher, Call]:
    """Return the dispatcher and call behind a context, for an extension that makes nested calls itself."""
    assert isinstance(ctx, CallContext)
    dispatcher, call = ctx.unwrap()
    assert isinstance(dispatcher, Dispatcher)
    return dispatcher, call


def as_json_arguments(arguments: Any) -> Any:
    """Return a copy of a Python caller's arguments as JSON data. Raises `ToolError`."""
    try:
        return to_data(arguments or {})
    except (TypeError, ValueError, RecursionError) as error:
        raise ToolError(f"Invalid arguments: they have no JSON form: {error}") from None


async def _catch_errors(call: Call, steps: CallNext) -> Result:
    try:
        result = await steps(call)
    except (Exception, SystemExit) as error:
        return error_result(error, call.name)
    return mask_result(result) if result.is_error else result
