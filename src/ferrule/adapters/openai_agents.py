"""Give a session's tools to the OpenAI Agents SDK."""

from typing import Any

from agents import FunctionTool, RunContextWrapper, ToolOutputFileContent, ToolOutputImage, ToolOutputText
from agents.tool_context import ToolContext

from ferrule.adapters.bridge import FILES, Bridge, Pause, must_wait, wrong_session
from ferrule.core.approval import Answer, Approval
from ferrule.core.data import Json
from ferrule.core.errors import ToolError
from ferrule.core.result import Result
from ferrule.providers import openai
from ferrule.providers.attachments import PDF, unpack
from ferrule.runtime.session import Session


def tools(session: Session, *, strict: bool = True) -> list[FunctionTool]:
    """Return tools whose calls are one conversation. A call that asks becomes one of a run's interruptions.

    Args:
        strict: False sends no strict schemas, for a model that has no strict mode.
    """
    bridge = Bridge(session, openai.STRICT)
    definitions = openai.tools(bridge.runtime, api="responses", strict=strict, caller=session.caller)
    return [_Calls(bridge, definition["name"]).as_tool(definition) for definition in definitions]


class _Calls:
    """_Calls makes the SDK's calls of one tool.

    The SDK asks whether a call needs approval before it makes the call, and cannot pause after that.
    """

    def __init__(self, bridge: Bridge, name: str) -> None:
        self._bridge = bridge
        self._name = name

    def as_tool(self, definition: Json) -> FunctionTool:
        tool = FunctionTool(
            self._name,
            definition["description"],
            definition["parameters"],
            self._invoke,
            strict_json_schema=False,
            needs_approval=self._needs_approval,
        )
        tool.strict_json_schema = definition["strict"]  # Given earlier, the SDK would rewrite the schema.
        return tool

    async def _needs_approval(self, context: RunContextWrapper[Any], arguments: Json, call_id: str) -> bool:
        if self._bridge.session.client.has_approver:
            return False
        return await self._bridge.on_loop(self._pause_if_it_asks(arguments, call_id))

    async def _pause_if_it_asks(self, arguments: Json, call_id: str) -> bool:
        question = await self._question(arguments)
        if question:
            await self._bridge.note_pause(call_id, Pause(call_id, question))
            await self._bridge.note_run(self._name)  # The SDK has no id for a run, and approves by tool.
        return question is not None

    async def _question(self, written: Any) -> Approval | None:
        """Return why a call would ask, without making it."""
        try:
            arguments = self._bridge.arguments(self._name, written)
            verdict = await self._bridge.session.explain(self._name, arguments)
        except ToolError:
            return None  # The call meets the same error, and reports it.
        return Approval(self._name, {}, "", verdict.reason) if verdict.effect == "ask" else None

    async def _invoke(self, context: ToolContext[Any], arguments: str) -> Any:
        result = await self._bridge.on_loop(self._call(context, arguments))
        text, files = await unpack(result, FILES)
        if result.is_error:
            text = f"Error: {text}"
        if not files:
            return text
        output: list[Any] = [ToolOutputText(text=text)]
        for file in files:
            if file.mime_type == PDF:
                output.append(ToolOutputFileContent(file_data=file.url, filename="result.pdf"))
            else:
                output.append(ToolOutputImage(image_url=file.url))
        return output

    async def _call(self, context: ToolContext[Any], arguments: str) -> Result:
        if not context.is_tool_approved(self._name, context.tool_call_id):
            return await self._call_and_answer(context, arguments, is_approved=False)
        if not await self._bridge.knows_run(self._name):
            raise wrong_session()
        async with self._bridge.lock_for(self._name, arguments):
            return await self._call_and_answer(context, arguments, is_approved=True)

    async def _call_and_answer(self, context: ToolContext[Any], arguments: str, is_approved: bool) -> Result:
        call_id = context.tool_call_id
        result = await self._bridge.call(self._name, arguments)
        if not result.approval:
            return result
        question = await self._question(arguments)
        if question is None:
            return result  # A call inside this one asks, which the SDK cannot be told in advance.
        if not is_approved:
            return must_wait(self._name)
        pause = await self._bridge.find_pause(call_id)
        if pause is None:
            return result  # This call is riskier than the one that was approved with `always_approve`.
        if pause.approval != question:
            return must_wait(self._name)
        # Only `always_approve` also covers a call id that the SDK has never seen.
        is_for_every_call = context.is_tool_approved(self._name, f"{call_id}-next")
        answer: Answer = "tool" if is_for_every_call else "once"
        return await self._bridge.call(self._name, arguments, result.approval, answer)
