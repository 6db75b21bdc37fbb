"""One conversation."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from itertools import starmap
from typing import TYPE_CHECKING, Any

from ferrule.core.content import Document, Message
from ferrule.core.data import Json, to_data
from ferrule.core.errors import Invalid, NotFound, Refused, ToolError
from ferrule.core.result import Result
from ferrule.core.skill import Skill
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller, Verdict
from ferrule.policy.rules import Rule
from ferrule.policy.taint import Marks
from ferrule.runtime.approvals import judge
from ferrule.runtime.bounds import fence
from ferrule.runtime.call import Call
from ferrule.runtime.callbacks import Host
from ferrule.runtime.catalog import Entry
from ferrule.runtime.handler import failure
from ferrule.runtime.pipeline import execute, for_model, prepare
from ferrule.runtime.scheduler import MAX_TOGETHER, batches
from ferrule.runtime.store.memory import Records

if TYPE_CHECKING:
    from ferrule.runtime.runtime import Runtime

Arguments = Mapping[str, Any] | str | None
"""By name, or as the JSON text that a model wrote."""

_PROSE = (None, "text/plain", "text/markdown")


class Session:
    """A conversation's way to call tools. It has its own marks, grants, stored results and locks."""

    def __init__(self, runtime: "Runtime", host: Host, caller: Caller, id: str) -> None:
        self.runtime = runtime
        self.host = host
        self.caller = caller
        self.id = id
        self.key = f"{len(caller.id)}:{caller.id}:{id}"
        """Its name in the state. No choice of id reaches another caller's."""
        self.locks = runtime.locks(self.key)
        self._rules: dict[str, tuple[Rule, ...]] = {}

    async def call(self, name: str, arguments: Arguments = None) -> Result:
        """Call a tool. A failure or a refusal is a result with `is_error`, not an exception."""
        return await self._finish(self._begin(name, arguments))

    async def run(self, calls: Iterable[tuple[str, Arguments]]) -> list[Result]:
        """Run the calls of one model turn, together where that is safe. Results keep their order."""
        room = asyncio.Semaphore(MAX_TOGETHER)

        async def finish(call: Call | Result) -> Result:
            async with room:
                return await self._finish(call)

        results: list[Result] = []
        # Each call is begun only when its batch is due, since an earlier one may disable its tool.
        for batch in batches(starmap(self._begin, [*calls]), _runs_alongside):
            results += await asyncio.gather(*map(finish, batch)) if batch[1:] else [await finish(*batch)]
        return results

    def call_sync(self, name: str, arguments: Arguments = None) -> Result:
        return self.runtime.wait(self.call(name, arguments))

    def run_sync(self, calls: Iterable[tuple[str, Arguments]]) -> list[Result]:
        return self.runtime.wait(self.run(calls))

    async def explain(self, name: str, arguments: Arguments = None) -> Verdict:
        """The verdict that a call would get, without running it. Raises `ToolError` if it is not valid."""
        call = self.begin(name, _as_data(arguments), self.host)
        try:
            await prepare(call)
        except Refused:
            return call.verdict
        return await judge(call)

    async def read(self, uri: str, host: Host | None = None) -> list[Document]:
        """Read a resource. Raises `ToolError`."""
        entry, arguments = self.runtime.catalog.addresses.find(uri)
        result = await self._fetch(entry.skill, entry.item.tool, arguments, host, uri)
        documents = [entry.item.document(uri, part) for part in result.content]
        for each in documents if result.untrusted else ():
            # A fence would break JSON or HTML for the program that reads it.
            each.text = fence(each.text) if each.text and each.mime_type in _PROSE else each.text
        return documents

    async def follow(self, uri: str, changed: Callable[[], None]) -> Callable[[], None] | None:
        """Have a resource's server report its updates, until the function that this returns is called.

        That tells the server the URI, so it is done only where a read would be allowed unasked.
        """
        try:
            entry, arguments = self.runtime.catalog.addresses.find(uri)
        except ToolError:
            return None
        resource = entry.item
        if resource.follow:
            verdict = await judge(Call(self, entry.skill, resource.tool, arguments, self.host, None))
            if verdict.effect == "allow":
                return resource.follow(arguments["uri"], changed)
        return None

    async def prompt(self, name: str, arguments: Arguments = None, host: Host | None = None) -> list[Message]:
        """Render a prompt. Raises `ToolError`."""
        entry = self.runtime.catalog.prompt(name, self.caller)
        return entry.item.messages(await self._fetch(entry.skill, entry.item.tool, arguments, host))

    async def complete(self, entry: Entry[Any], argument: str, typed: str, others: Json) -> list[str]:
        """Values for an argument of a prompt or of a resource template. Raises `ToolError`."""
        arguments = {"typed": typed, "others": others}
        result = await self._fetch(entry.skill, entry.item.completer(argument), arguments, None)
        return [str(each) for each in result.value or ()]

    async def marks(self) -> Marks:
        return await self.runtime.state.marks(self.key)

    async def reset(self) -> None:
        """Forget the marks and grants, because the model's context has been emptied."""
        await self.runtime.state.forget(self.key)

    def records(self, kind: str) -> Records:
        return Records(self.runtime.state, self.key, kind)

    def rules(self, tool: str) -> tuple[Rule, ...]:
        rules = self._rules.get(tool)
        if rules is None:
            catalog = self.runtime.catalog
            name = tool if tool in catalog.tools else catalog.new_names.get(tool, tool)
            entry = catalog.tools.get(name)
            rules = self.runtime.policy.rules_for(name, self.caller, entry.item.former_name if entry else "")
            if entry:
                self._rules[tool] = rules
        return rules

    def begin(self, name: str, arguments: Any, host: Host, parent: Call | None = None) -> Call:
        """A call, ready for the pipeline. Raises `NotFound`."""
        try:
            skill, tool, arguments = self.runtime.catalog.route(name, arguments, self.caller)
        except ToolError:
            if self.runtime.audit:
                self.runtime.audit.record_unknown(self, name, arguments)
            raise
        return Call(self, skill, tool, arguments, host, parent)

    async def call_within(self, parent: Call, name: str, arguments: Arguments) -> Result:
        call = self._begin(name, arguments, parent)
        return call if isinstance(call, Result) else await execute(call)

    def _begin(self, name: str, arguments: Arguments, parent: Call | None = None) -> Call | Result:
        if not self.runtime.starter.is_here():
            raise RuntimeError(
                "The runtime runs on another loop. Use `async with Runtime(...)`, or call_sync."
            )
        try:
            return self.begin(name, _as_data(arguments), parent.host if parent else self.host, parent)
        except ToolError as error:
            return failure(error)

    async def _finish(self, call: Call | Result) -> Result:
        return call if isinstance(call, Result) else await for_model(call)

    async def _fetch(
        self, skill: Skill, tool: Tool, arguments: Arguments, host: Host | None, uri: str | None = None
    ) -> Result:
        call = Call(self, skill, tool, _as_data(arguments), host or self.host, None)
        call.uri = uri
        result = await execute(call)
        if result.is_error:
            kinds = (kind for kind in (Invalid, NotFound, Refused) if isinstance(result.error, kind))
            raise next(kinds, ToolError)(result.text)
        return result


def _as_data(arguments: Arguments) -> Any:
    try:
        return to_data(arguments or {})
    except (TypeError, ValueError, RecursionError) as error:
        raise ToolError(f"Invalid arguments: they have no JSON form: {error}") from None


def _runs_alongside(call: Call | Result) -> bool:
    if isinstance(call, Result):
        return True
    try:
        call.arguments = call.tool.validator.accept(call.arguments)
        return call.tool.runs_alongside(call.arguments)
    except Exception:
        return False  # The pipeline meets the same error, and reports it.
