"""A session as a toolset of Pydantic AI."""

from typing import Any

from pydantic_ai import ApprovalRequired, BinaryContent, RunContext, ToolDefinition
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

from ferrule.adapters.bridge import FILES, Bridge, Pause, described
from ferrule.core.data import Json
from ferrule.core.result import Result
from ferrule.providers.attachments import NO_FILES, unpack
from ferrule.runtime.session import Session

_ANY_ARGUMENTS = SchemaValidator(core_schema.any_schema())
"""The runtime validates and repairs them."""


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

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        session = self._bridge.session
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
            raise ApprovalRequired({"approval": described(result.approval)})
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
            result = await self._bridge.call(name, arguments, pause.approval, answer)
        else:
            result = await self._bridge.call(name, arguments)
        if result.approval:
            await self._bridge.note_pause(call_id, Pause(call_id, result.approval))
        return result
