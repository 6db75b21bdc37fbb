"""Each real framework, driven by a scripted model. `resume` takes what another process could be handed."""

import json
import os
from base64 import b64decode
from dataclasses import dataclass, field

os.environ["LANGSMITH_TRACING"] = "false"
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"

import ferrule


@dataclass
class Outcome:
    texts: dict = field(default_factory=dict)
    """What the model was given for each call, by its id."""
    images: list = field(default_factory=list)
    waiting: list = field(default_factory=list)
    """The ids of the calls that the run has paused for."""
    saved: str = ""


def numbered(turns):
    """Give each call of each turn an id, such as `c1_0` for the first call of the second turn."""
    return [[(f"c{n}_{m}", *call) for m, call in enumerate(turn)] for n, turn in enumerate(turns)]


class PydanticAi:
    def __init__(self, session, turns, folder, stream=False):
        from pydantic_ai import Agent, DeferredToolRequests
        from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
        from pydantic_ai.models.function import DeltaToolCall, FunctionModel

        def next_turn(messages, info):
            self.offered = [tool.name for tool in info.function_tools]
            return [*numbered(turns), []][sum(message.kind == "response" for message in messages)]

        def reply(messages, info):
            calls = [ToolCallPart(name, args, id) for id, name, args in next_turn(messages, info)]
            return ModelResponse(calls or [TextPart("Done.")])

        async def reply_in_pieces(messages, info):
            calls = next_turn(messages, info)
            for index, (id, name, args) in enumerate(calls):
                yield {index: DeltaToolCall(name, json.dumps(args)[:1], tool_call_id=id)}
                yield {index: DeltaToolCall(json_args=json.dumps(args)[1:])}
            if not calls:
                yield "Done."

        self.stream = stream
        self.agent = Agent(
            FunctionModel(reply, stream_function=reply_in_pieces),
            toolsets=[ferrule.pydantic_ai.toolset(session)],
            output_type=[str, DeferredToolRequests],
        )

    async def start(self):
        return await self._run("Work.")

    async def resume(self, paused, yes):
        from pydantic_ai import DeferredToolResults, ModelMessagesTypeAdapter

        history = ModelMessagesTypeAdapter.validate_json(paused.saved)
        results = DeferredToolResults(approvals=dict.fromkeys(paused.waiting, yes))
        return await self._run(None, message_history=history, deferred_tool_results=results)

    async def _run(self, prompt, **options):
        async def drain(ctx, events):
            async for _ in events:
                pass

        result = await self.agent.run(prompt, event_stream_handler=drain if self.stream else None, **options)
        outcome = Outcome(saved=result.all_messages_json().decode())
        outcome.waiting = [call.tool_call_id for call in getattr(result.output, "approvals", ())]
        for part in (part for message in result.all_messages() for part in message.parts):
            if part.part_kind == "tool-return":
                text, *files = part.content if isinstance(part.content, list) else [part.content]
                outcome.texts[part.tool_call_id] = text
                outcome.images += [file.data for file in files]
        return outcome


def scripted_chat_model(turns, on_bind=lambda tools: None):
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult
    from langchain_core.utils.function_calling import convert_to_openai_tool

    class Scripted(BaseChatModel):
        @property
        def _llm_type(self):
            return "scripted"

        def bind_tools(self, tools, **options):
            on_bind([convert_to_openai_tool(tool)["function"]["name"] for tool in tools])
            return self

        def _generate(self, messages, *arguments, **options):
            turn = [*numbered(turns), []][sum(message.type == "ai" for message in messages)]
            calls = [{"id": id, "name": name, "args": args} for id, name, args in turn]
            return ChatResult(generations=[ChatGeneration(message=AIMessage("Done.", tool_calls=calls))])

    return Scripted()


class LangChain:
    def __init__(self, session, turns, folder, stream=False):
        self.model = scripted_chat_model(turns, lambda names: setattr(self, "offered", names))
        self.tools = ferrule.langchain.tools(session)
        self.file = str(folder / "graph.db")
        self.stream = stream

    async def start(self):
        return await self._run({"messages": ["Work."]})

    async def resume(self, paused, yes):
        from langgraph.types import Command

        return await self._run(Command(resume=dict.fromkeys(paused.waiting, yes)))

    async def _run(self, given):
        from langchain.agents import create_agent
        from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

        config = {"configurable": {"thread_id": "1"}}
        async with AsyncSqliteSaver.from_conn_string(self.file) as saver:
            agent = create_agent(self.model, self.tools, checkpointer=saver)
            if self.stream:
                async for _ in agent.astream(given, config, stream_mode="messages"):
                    pass
            else:
                await agent.ainvoke(given, config)
            state = await agent.aget_state(config)
        outcome = Outcome(waiting=[interrupt.id for interrupt in state.interrupts])
        for message in state.values["messages"]:
            if message.type == "tool":
                outcome.texts[message.tool_call_id] = message.text
                blocks = message.content_blocks
                outcome.images += [b64decode(block["base64"]) for block in blocks if block["type"] == "image"]
        return outcome


class OpenAiAgents:
    def __init__(self, session, turns, folder, stream=False):
        from agents import Agent

        self.agent = Agent("worker", tools=ferrule.openai_agents.tools(session))
        self.offered = [tool.name for tool in self.agent.tools]
        self.turns = numbered(turns)
        self.stream = stream

    async def start(self):
        return await self._run("Work.", 0)

    async def resume(self, paused, yes, **options):
        from agents import RunState

        state = await RunState.from_string(self.agent, paused.saved)
        for item in state.get_interruptions():
            (state.approve if yes else state.reject)(item, **options)
        return await self._run(state, int(paused.waiting[0][1]) + 1)

    async def _run(self, given, first_turn):
        from agents import Runner
        from agents.testing.model import ScriptedModel, assistant_message, function_call

        steps = [[function_call(name, args, call_id=id) for id, name, args in turn] for turn in self.turns]
        self.agent.model = ScriptedModel([*steps[first_turn:], [assistant_message("Done.")]])
        if self.stream:
            result = Runner.run_streamed(self.agent, given)
            async for _ in result.stream_events():
                pass
        else:
            result = await Runner.run(self.agent, given)
        outcome = Outcome(waiting=[item.call_id for item in result.interruptions])
        if outcome.waiting:
            outcome.saved = result.to_state().to_string()
        for item in result.to_input_list():
            if item.get("type") == "function_call_output":
                output = item["output"]
                first, *files = [{"text": output}] if isinstance(output, str) else output
                outcome.texts[item["call_id"]] = first["text"]
                outcome.images += [b64decode(file["image_url"].partition(",")[2]) for file in files]
        return outcome


DRIVERS = [PydanticAi, LangChain, OpenAiAgents]
