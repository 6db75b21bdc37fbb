"""This module holds the steps of a call, in order. Every call from every interface takes these steps."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from ferrule.core.data import to_data
from ferrule.core.errors import Invalid, ToolError
from ferrule.core.result import Result
from ferrule.core.verdict import deny
from ferrule.policy.decide import outright_denial
from ferrule.policy.grants import approval_covers
from ferrule.runtime.approvals import Approvals, refusal
from ferrule.runtime.call import ApprovedCall, Call, Middleware
from ferrule.runtime.catalog import Catalog
from ferrule.runtime.errors import error_result
from ferrule.runtime.handler import HandlerRunner
from ferrule.runtime.judge import judge
from ferrule.runtime.middleware import (
    build_middleware_stack,
    checksum,
    prepare_for_middleware,
    with_result_checks,
)
from ferrule.runtime.scheduler import Scheduler
from ferrule.runtime.taint import record_taint, record_taint_early
from ferrule.system.tasks import resolve_future


class Pipeline:
    """A Pipeline validates, authorizes, schedules and runs a call, and records its result's taint.

    A step stops the call by raising `ToolError`.
    """

    def __init__(self, catalog: Catalog, handlers: HandlerRunner, middleware: Sequence[Middleware]) -> None:
        self.catalog = catalog
        self.scheduler = Scheduler()
        self.approvals = Approvals()
        self.handlers = handlers
        self._middleware = [with_result_checks(layer) for layer in middleware]

    async def call_tool(self, call: Call) -> Result:
        call = await validate(call)
        approved = await self.authorize(call)
        return await self.execute(call, approved)

    async def execute(self, call: Call, approved: ApprovedCall) -> Result:
        async with self.scheduler.slot(call) as slot:
            call = call.in_slot(slot)
            if slot.has_waited:
                approved = await self.authorize(call, approved)
            call.record.has_started = True
            if self._middleware:
                result = await self._run_middleware(call, approved)
            else:
                result = await self.handlers.run(call, slot)
        return await record_taint(call, result)

    async def authorize(self, call: Call, earlier: ApprovedCall | None = None) -> ApprovedCall:
        """Judge a valid call, and ask a person if the verdict is to ask. Raises `Refused`.

        A call that has waited is judged again, with its `earlier` approval, since the facts may differ.
        """
        if earlier and not self.catalog.is_available(call.skill, call.tool):
            raise refusal(call, deny("it was withdrawn while the call waited"))
        verdict = await judge(call, self.catalog)
        if verdict.effect == "deny":
            raise refusal(call, verdict)
        conversation, taint = call.conversation, call.record.taint
        approved = ApprovedCall(
            call.name, call.arguments, conversation.caller, conversation.id, verdict, taint
        )
        if verdict.effect == "allow":
            return approved
        if earlier and approval_covers(earlier.verdict, earlier.taint, verdict, taint):
            call.record.is_approved = earlier.by_person
            return earlier
        settlement = await self.approvals.recall(call, verdict)
        if settlement is None:
            if await record_taint_early(call):  # The prompt may show what an untrusted tool has read.
                return await self.authorize(call, earlier)
            settlement = await self.approvals.ask(call, verdict)
        if settlement == "new_conversation":
            return await self.authorize(call, earlier)
        return await self.authorize(call, replace(approved, by_person=settlement != "grant"))

    async def explain(self, call: Call) -> None:
        """Record the verdict on a valid call, with grants counted, and ask nobody."""
        call.record.verdict = await self.approvals.explain(call, await judge(call, self.catalog))

    async def _run_middleware(self, call: Call, approved: ApprovedCall) -> Result:
        """Run the handler inside the middleware, which may wait, change the arguments, or try again."""
        approved_arguments = checksum(call.arguments)
        loop = asyncio.get_running_loop()
        has_waited = loop.create_future()
        # This runs as soon as the call first waits for anything.
        loop.call_soon(resolve_future, has_waited, None)

        async def run_attempt(attempt: Call) -> Result:
            if attempt.tool is not call.tool:
                raise TypeError("middleware can change only the arguments of a call")
            try:
                if checksum(attempt.arguments) == approved_arguments:
                    return await self._run_attempt(attempt, approved, has_waited.done())
                attempt = await validate(call.replace(arguments=attempt.arguments))
                return await self._run_attempt(attempt, await self.authorize(attempt), has_waited=False)
            except ToolError as error:
                return error_result(error)

        return await build_middleware_stack(self._middleware, run_attempt)(call)

    async def _run_attempt(self, call: Call, approved: ApprovedCall, has_waited: bool) -> Result:
        call.record.is_approved = approved.by_person
        # A slot inside the call's own keeps a retry behind an attempt that is still stopping.
        async with self.scheduler.slot(call) as slot:
            call = call.in_slot(slot)
            if has_waited or slot.has_waited:
                await self.authorize(call, approved)
            result = await self.handlers.run(call, slot)
        return await call.compute(prepare_for_middleware, call, result)


async def validate(call: Call) -> Call:
    """Return the call with valid arguments, repaired if they have one valid reading. Raises `Invalid`."""
    tool = call.tool
    try:
        if call.is_large:
            arguments = await call.compute(tool.validator.accept, call.arguments)
        else:
            arguments = tool.validator.accept(call.arguments)
    except Invalid:
        # A caller from whom the tool is hidden must not learn its schema from the error.
        if verdict := outright_denial(call.context.rules()):
            call.record.verdict = verdict
            raise refusal(call, verdict) from None
        if tool.shown_now and not await tool.shown_now(call.context):
            raise ToolError(f"Unknown tool: {call.name!r}") from None
        raise
    if tool.parameters:  # A function fills in its own defaults, but a bare handler does not.
        arguments = to_data(tool.defaults) | arguments
    call.record.arguments = arguments
    return call if arguments is call.arguments else replace(call, arguments=arguments)
