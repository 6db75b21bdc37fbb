"""This module implements the `before` and `after` hooks as middleware."""

from collections.abc import Awaitable, Callable
from typing import Any

from ferrule.core.data import Json, to_data
from ferrule.core.errors import ToolError
from ferrule.core.render import to_result
from ferrule.core.result import Result
from ferrule.core.verdict import Verdict, deny
from ferrule.runtime.approvals import refusal
from ferrule.runtime.call import Call, CallNext, Middleware
from ferrule.runtime.pipeline import validate
from ferrule.system.tasks import maybe_await


class HookCall:
    """A hook gets a HookCall: a call's `name`, `arguments`, `tool` and `skill`, and all of its `Context`."""

    def __init__(self, call: Call) -> None:
        self.name = call.name
        self.arguments: Json = to_data(call.arguments)
        self.tool = call.tool
        self.skill = call.skill
        self._context = call.context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


BeforeHook = Callable[[HookCall], Json | Verdict | Awaitable[Json | Verdict | None] | None]
AfterHook = Callable[[HookCall, Result], Result | Verdict | Awaitable[Result | Verdict | None] | None]


def before_hook(hook: BeforeHook) -> Middleware:
    """Return early middleware that lets a hook refuse a valid call, or change its arguments."""

    async def run(call: Call, call_next: CallNext) -> Result:
        view = HookCall(await validate(call))
        try:
            answer = await maybe_await(hook(view))
        except ToolError as error:
            answer = deny(str(error))
        except Exception as error:
            answer = deny(f"a hook failed with {error!r}")
        if isinstance(answer, Verdict):
            if answer.effect != "allow":
                raise refusal(call, deny(answer.reason))
        elif answer is not None:
            view.arguments = answer
        return await call_next(call.replace(arguments=view.arguments))

    return run


def after_hook(hook: AfterHook) -> Middleware:
    """Return middleware that lets a hook see a result, and replace it."""

    async def run(call: Call, call_next: CallNext) -> Result:
        result = await call_next(call)
        if result.refused:
            return result
        answer = await maybe_await(hook(HookCall(call), result))
        if answer is None:
            return result
        if isinstance(answer, Verdict):
            if answer.effect == "allow":
                return result
            raise refusal(call, answer)
        if isinstance(answer, Result):
            return answer
        return to_result(call.tool, answer)

    return run
