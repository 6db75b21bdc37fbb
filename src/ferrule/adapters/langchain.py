"""Give a session's tools to LangChain and LangGraph."""

import asyncio
from contextlib import nullcontext, suppress
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool, ToolException

from ferrule.adapters.bridge import (
    FILES,
    Bridge,
    Pause,
    approval_as_data,
    choices_of,
    must_wait,
    wrong_session,
)
from ferrule.core.approval import Answer, Approval
from ferrule.core.content import Part
from ferrule.core.data import Json, digest
from ferrule.core.errors import ToolError
from ferrule.core.result import Result
from ferrule.providers.attachments import NO_FILES, PDF, unpack
from ferrule.runtime.session import Session

_STARTED = "started"


def tools(session: Session) -> list[BaseTool]:
    """Return tools whose calls are one conversation. In a graph, a call that asks becomes an interrupt."""
    calls = _Calls(Bridge(session))
    return [
        _Tool(
            name=definition["name"],
            description=definition["description"],
            args_schema=definition["input_schema"],
            handle_tool_error=True,
            calls=calls,
        )
        for definition in calls.bridge.definitions()
    ]


class _StoredResult(msgspec.Struct):
    content: list[Part]
    is_error: bool
    untrusted: bool


class _Calls:
    """_Calls makes the calls of one session's tools.

    LangGraph resumes a node by running it again, and `interrupt` then returns the answers in order.
    """

    def __init__(self, bridge: Bridge) -> None:
        self.bridge = bridge
        self._pausing = asyncio.Lock()
        self._running: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def content(self, name: str, arguments: Json, call_id: str, config: Json) -> str | list[Json]:
        node = config.get("checkpoint_ns")
        if node is None:
            result = await self.bridge.call(name, arguments)
        else:
            await self._join_thread(str(config.get("thread_id")))
            result = await self._call_in_graph(name, arguments, call_id, node)
        text, files = await unpack(result, NO_FILES if result.is_error else FILES)
        if result.is_error:
            raise ToolException(text)
        if not files:
            return text
        blocks: list[Json] = [{"type": "text", "text": text}]
        for file in files:
            kind = "file" if file.mime_type == PDF else "image"
            blocks.append({"type": kind, "base64": file.base64, "mime_type": file.mime_type})
        return blocks

    async def _join_thread(self, thread_id: str) -> None:
        """Record that a graph's thread uses this conversation. Refuse to resume one that did not."""
        from langgraph.errors import GraphInterrupt
        from langgraph.types import interrupt

        if await self.bridge.knows_run(thread_id):
            return
        # `interrupt` returns only in a resumed node. It raises KeyError if a node's config is used elsewhere.
        with suppress(GraphInterrupt, KeyError):
            interrupt(None)
            raise wrong_session()
        await self.bridge.note_run(thread_id)

    async def _call_in_graph(self, name: str, arguments: Json, call_id: str, node: str) -> Result:
        from langgraph.types import interrupt

        shown: Approval | None = None
        denial_note = ""
        answer: Any = "once"
        pauses = 0
        while True:
            key = _pause_key(node, pauses)
            pause = await self.bridge.find_pause(key)
            if pause is None or pause.call_id != call_id:
                if shown and (answer == "no" or answer not in choices_of(shown)):
                    await self.bridge.withdraw(shown)
                    denial = f"The user did not approve this call of {name}. {denial_note}"
                    return Result(denial.rstrip(), is_error=True)
                async with self.bridge.lock_for(name, arguments) if shown else nullcontext():
                    result = await self._call_once(name, arguments, call_id, node, shown, answer)
                if not result.approval:
                    return result
                pause = Pause.of(call_id, name, result)
                if not await self._claim(key, pause):
                    return must_wait(name)
            shown, denial_note = pause.approval, pause.denial_note
            resumed_with = interrupt(approval_as_data(shown))
            answer = "once" if resumed_with is True else str(resumed_with)
            pauses += 1

    async def _call_once(
        self, name: str, arguments: Json, call_id: str, node: str, shown: Approval | None, answer: Answer
    ) -> Result:
        """Make a call, unless its node made it before pausing. Then return the result that it had."""
        if not call_id or self._is_read_only(name):
            return await self.bridge.call(name, arguments, shown, answer)
        results = self.bridge.session.conversation.records("node result")
        key = digest([node, call_id, name, repr(arguments)])
        async with self._running.setdefault(key, asyncio.Lock()):  # The earlier call may still be running.
            has_paused = await self.bridge.find_pause(_pause_key(node, 0)) is not None
            stored = await results.get(key) if has_paused else None
            if stored == _STARTED:
                return Result(
                    f"This call of {name} was interrupted, and may have taken effect.", is_error=True
                )
            if stored:
                earlier = msgspec.json.decode(stored, type=_StoredResult)
                return Result(*earlier.content, is_error=earlier.is_error, untrusted=earlier.untrusted)
            await results.put(key, _STARTED)
            result = await self.bridge.call(name, arguments, shown, answer)
            if result.approval:
                await results.put(key, "")
                return result
            with suppress(ToolError):  # The model needs the result even if it cannot be stored.
                outcome = _StoredResult(result.content, result.is_error, result.untrusted)
                await results.put(key, msgspec.json.encode(outcome).decode())
            return result

    def _is_read_only(self, name: str) -> bool:
        entry = self.bridge.runtime.catalog.tools.get(name)
        return entry is not None and entry.item.read_only is True

    async def _claim(self, key: str, pause: Pause) -> bool:
        """Return whether this call may pause its node. With two, the answer could go to the wrong one."""
        async with self._pausing:
            if await self.bridge.find_pause(key):
                return False
            await self.bridge.note_pause(key, pause)
            return True


def _pause_key(node: str, earlier_pauses: int) -> str:
    return f"{node} {earlier_pauses}"


class _Tool(BaseTool):
    calls: Any

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> tuple[Any, Json]:
        # As keywords, an argument named `config` or `self` would meet LangChain's own.
        return (tool_input, tool_call_id or ""), {}

    def _run(self, arguments: Json, call_id: str) -> Any:
        return self.calls.bridge.runtime.wait(self._content(arguments, call_id))

    async def _arun(self, arguments: Json, call_id: str) -> Any:
        return await self.calls.bridge.on_loop(self._content(arguments, call_id))

    def _content(self, arguments: Json, call_id: str) -> Any:
        return self.calls.content(self.name, arguments, call_id, ensure_config().get("configurable", {}))
