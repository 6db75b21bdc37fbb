"""This module defines `Session`, through which a conversation uses tools, resources and prompts."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import cached_property
from typing import Any, Protocol, TypeVar

from ferrule.core.content import Document, Message
from ferrule.core.data import Json
from ferrule.core.errors import Invalid, NotFound, Refused, ToolError
from ferrule.core.result import Result
from ferrule.core.skill import Entry, Skill
from ferrule.core.taint import Taint
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller, Verdict
from ferrule.runtime.bounds import fence, for_model, is_long
from ferrule.runtime.call import Call
from ferrule.runtime.callbacks import ClientCallbacks
from ferrule.runtime.catalog import Catalog
from ferrule.runtime.conversation import Conversation
from ferrule.runtime.dispatcher import Dispatcher, as_json_arguments
from ferrule.runtime.errors import error_result, withheld
from ferrule.runtime.scheduler import batches
from ferrule.runtime.store.protocol import Store

T = TypeVar("T")
Arguments = Mapping[str, Any] | str | None
"""Arguments are given by name, or as the JSON text that a model wrote."""

MAX_CONCURRENT_CALLS = 64
"""At most this many calls of one model turn run at once."""
_PROSE_TYPES = (None, "text/plain", "text/markdown")


class SessionOwner(Protocol):
    """A SessionOwner is the part of a runtime that a session needs."""

    catalog: Catalog

    @property
    def store(self) -> Store: ...

    @property
    def dispatcher(self) -> Dispatcher: ...

    def tools(self, caller: Caller | None = None) -> list[Tool]: ...

    def wait(self, coroutine: Coroutine[Any, Any, T]) -> T: ...


class Session:
    """A Session calls tools for one conversation, which has its own taint, grants and stored results."""

    def __init__(
        self, runtime: SessionOwner, client: ClientCallbacks, caller: Caller, id: str, is_ordered: bool
    ) -> None:
        self.runtime = runtime
        self.client = client
        self.caller = caller
        self.id = id
        self._is_ordered = is_ordered

    @cached_property
    def conversation(self) -> Conversation:
        # A session can be made before its runtime opens, and the store is settled only then.
        return Conversation(self.runtime.store, self.caller, self.id, self._is_ordered)

    async def call(self, name: str, arguments: Arguments = None) -> Result:
        """Call a tool. A failure or a refusal is a result with `is_error`, not an exception."""
        try:
            call, error = self._route(name, arguments)
        except ToolError as invalid:
            return error_result(invalid)
        return await self.submit(call, error)

    async def run(self, calls: Iterable[tuple[str, Arguments]]) -> list[Result]:
        """Run the calls of one model turn, together where that is safe. Results keep their order."""
        capacity = asyncio.Semaphore(MAX_CONCURRENT_CALLS)

        async def call_when_free(name: str, arguments: Arguments) -> Result:
            async with capacity:
                return await self.call(name, arguments)

        results: list[Result] = []
        for batch in batches(list(calls), self._runs_with_neighbours):
            if len(batch) == 1:
                results.append(await self.call(*batch[0]))
            else:
                results += await asyncio.gather(*(call_when_free(*call) for call in batch))
        return results

    def call_sync(self, name: str, arguments: Arguments = None) -> Result:
        return self.runtime.wait(self.call(name, arguments))

    def run_sync(self, calls: Iterable[tuple[str, Arguments]]) -> list[Result]:
        return self.runtime.wait(self.run(calls))

    async def submit(self, call: Call, error: ToolError | None = None) -> Result:
        """Make a call that `Dispatcher.route` gave, and return its result as a model should see it."""
        dispatcher = self.runtime.dispatcher
        if error:
            return await dispatcher.report(call, error)
        result = await dispatcher.submit(call)
        if not (result.untrusted or is_long(result)):
            return result
        stored_results = self.conversation.records("result")
        has_output_schema = bool(call.tool.output_schema)
        try:
            return await for_model(result, stored_results, has_output_schema, call.client.reads_resources)
        except ToolError as cause:
            return error_result(withheld(call.name, cause))

    async def explain(self, name: str, arguments: Arguments = None) -> Verdict:
        """Return the verdict that a call would get, without running it. Raises `ToolError`."""
        call, error = self._route(name, arguments)
        if error:
            raise error
        return await self.runtime.dispatcher.explain(call)

    async def read(self, uri: str, client: ClientCallbacks | None = None) -> list[Document]:
        """Read a resource. Raises `ToolError`."""
        entry, arguments = self.runtime.catalog.addresses.find(uri)
        result = await self._fetch(entry.skill, entry.item.tool, arguments, client, uri)
        documents = [entry.item.document(uri, part) for part in result.content]
        for document in documents:
            # A fence would break JSON or HTML for the program that reads it.
            if result.untrusted and document.text and document.mime_type in _PROSE_TYPES:
                document.text = fence(document.text)
        return documents

    async def follow(self, uri: str, on_update: Callable[[], None]) -> Callable[[], None] | None:
        """Subscribe to a resource's updates at its server, and return the function that unsubscribes.

        Subscribing tells the server the URI, so it is done only if a read would need no approval.
        """
        dispatcher = self.runtime.dispatcher
        try:
            entry, arguments = self.runtime.catalog.addresses.find(uri)
            resource = entry.item
            if resource.follow is None:
                return None
            route = entry.skill, resource.tool, arguments
            call = dispatcher.new_call(route, self.conversation, self.client, uri=uri)
            verdict = await dispatcher.explain(call)
        except ToolError:
            return None
        if verdict.effect != "allow":
            return None
        return resource.follow(arguments["uri"], on_update, self.caller)

    async def prompt(
        self, name: str, arguments: Arguments = None, client: ClientCallbacks | None = None
    ) -> list[Message]:
        """Render a prompt. Raises `ToolError`."""
        entry = self.runtime.catalog.prompt(name, self.caller)
        return entry.item.messages(await self._fetch(entry.skill, entry.item.tool, arguments, client))

    async def complete(self, entry: Entry[Any], argument: str, typed: str, others: Json) -> list[str]:
        """Return values for an argument of a prompt or of a resource template. Raises `ToolError`."""
        arguments = {"typed": typed, "others": others}
        result = await self._fetch(entry.skill, entry.item.completer(argument), arguments, None)
        return [str(value) for value in result.value or ()]

    async def taint(self) -> Taint:
        return await self.conversation.taint()

    async def reset(self) -> None:
        """Forget the taint and grants, because the model's context has been emptied."""
        await self.conversation.forget()

    def close(self) -> None:
        """Tell the skills that the conversation has ended, so that they can stop what they run for it."""
        for skill in self.runtime.catalog.skills.values():
            for callback in skill.on_conversation_end:
                self.runtime.dispatcher.loop.call(callback, self.caller, self.id)

    def _route(self, name: str, arguments: Arguments) -> tuple[Call, ToolError | None]:
        dispatcher = self.runtime.dispatcher
        if not dispatcher.loop.is_current():
            raise RuntimeError(
                "The runtime runs on another loop. Use `async with Runtime(...)`, or call_sync."
            )
        return dispatcher.route(name, as_json_arguments(arguments), self.conversation, self.client)

    def _runs_with_neighbours(self, request: tuple[str, Arguments]) -> bool:
        """Return whether a call of a model turn is both read-only and concurrency-safe."""
        try:
            call, error = self._route(*request)
            if error:
                return True
            flags = call.tool.read_only, call.skill.concurrency_flag(call.tool)
            if not any(callable(flag) for flag in flags):
                return all(flags)
            if call.is_large:  # Finding out would mean validating it on the loop.
                return False
            arguments = call.tool.validator.accept(call.arguments)
            return all(call.tool.flag_value(flag, arguments) for flag in flags)
        except Exception:
            return False  # The pipeline meets the same error, and reports it.

    async def _fetch(
        self,
        skill: Skill,
        tool: Tool,
        arguments: Arguments,
        client: ClientCallbacks | None,
        uri: str | None = None,
    ) -> Result:
        """Call the tool behind a resource or a prompt, and raise its error."""
        dispatcher = self.runtime.dispatcher
        route = skill, tool, as_json_arguments(arguments)
        call = dispatcher.new_call(route, self.conversation, client or self.client, uri=uri)
        result = await dispatcher.submit(call)
        if not result.is_error:
            return result
        for kind in (Invalid, NotFound, Refused):
            if isinstance(result.error, kind):
                raise kind(result.text)
        raise ToolError(result.text)
