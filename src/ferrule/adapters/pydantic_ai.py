"""Give a session's tools to Pydantic AI as a toolset."""

from typing import Any

from pydantic_ai import ApprovalRequired, BinaryContent, RunContext, ToolDefinition
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolReturnPart
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

from ferrule.adapters.bridge import FILES, Bridge, Pause, approval_as_data, wrong_session
from ferrule.core.data import Json
from ferrule.core.result import Result
from ferrule.providers.attachments import NO_FILES, unpack
from ferrule.runtime.session import Session

_ANY_ARGUMENTS = SchemaValidator(core_schema.any_schema())
"""Pydantic AI accepts any arguments, since the runtime validates and repairs them."""


def toolset(session: Session, *, id: str | None = None) -> AbstractToolset[Any]:
    """Return a toolset whose calls are one conversation. A call that asks becomes a deferred approval."""
    return _Toolset(Bridge(session), id)


class _Toolset(AbstractToolset[Any]):
    def __init__(self, bridge: Bridge, id: str | None) -> None:
        self._bridge = bridge
        self._id = id

    @property
    def id(self) -> str | None:
        return self._id

    async def for_run(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        await self._bridge.on_loop(self._start_run(ctx))
        return self

    async def _start_run(self, ctx: RunContext[Any]) -> None:
        response, returns = _last_model_turn(ctx.messages)
        answered = {part.tool_call_id for part in returns}
        if response and any(call.tool_call_id not in answered for call in response.tool_calls):
            is_known = await self._bridge.knows_run(str(response.run_id))
            if not is_known:
                raise wrong_session()
        await self._bridge.note_run(str(ctx.run_id))

    async def _on_denial(self, part: ToolReturnPart) -> None:
        """Withdraw a denied call's approval, and tell the model if part of the call had already run."""
        pause = await self._bridge.find_pause(part.tool_call_id)
        if pause is None:
            return
        await self._bridge.withdraw(pause.approval)
        if pause.denial_note not in str(part.content):
            part.content = f"{part.content} {pause.denial_note}"

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        # A toolset is not told of a denial, which shows only in the messages of the next step.
        _, returns = _last_model_turn(ctx.messages)
        for part in returns:
            if part.outcome == "denied":
                await self._bridge.on_loop(self._on_denial(part))
        session = self._bridge.session
        await self._bridge.refresh_tools()
        writers = {tool.name for tool in session.runtime.tools(session.caller) if tool.read_only is not True}
        tools = {}
        for definition in self._bridge.definitions():
            name = definition["name"]
            tool_def = ToolDefinition(
                name=name,
                description=definition["description"],
                parameters_json_schema=definition["input_schema"],
                sequential=name in writers,
            )
            tools[name] = ToolsetTool(
                toolset=self, tool_def=tool_def, max_retries=ctx.max_retries, args_validator=_ANY_ARGUMENTS
            )
        return tools

    async def call_tool(
        self, name: str, tool_args: Json, ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        result = await self._bridge.on_loop(self._call(name, tool_args, ctx))
        if result.approval:
            raise ApprovalRequired({"approval": approval_as_data(result.approval)})
        text, files = await unpack(result, NO_FILES if result.is_error else FILES)
        if result.is_error:
            raise ToolFailed(text)
        if not files:
            return text
        return [text, *(BinaryContent(file.data, media_type=file.mime_type) for file in files)]

    async def _call(self, name: str, arguments: Json, ctx: RunContext[Any]) -> Result:
        call_id = ctx.tool_call_id or ""
        pause = await self._bridge.find_pause(call_id) if ctx.tool_call_approved else None
        if pause:
            answer = (ctx.tool_call_metadata or {}).get("answer", "once")
            async with self._bridge.lock_for(name, arguments):
                result = await self._bridge.call(name, arguments, pause.approval, answer)
        else:
            result = await self._bridge.call(name, arguments)
        if result.approval:
            await self._bridge.note_pause(call_id, Pause.of(call_id, name, result))
        return result


def _last_model_turn(messages: list[ModelMessage]) -> tuple[ModelResponse | None, list[ToolReturnPart]]:
    """Return the model's last response, and the results that its calls have so far."""
    returns: list[ToolReturnPart] = []
    for message in reversed(messages):
        if isinstance(message, ModelResponse):
            return message, returns
        returns += [part for part in message.parts if isinstance(part, ToolReturnPart)]
    return None, returns
