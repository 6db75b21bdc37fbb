"""What Ferrule adds to one call in each agent framework, beside the framework's own tool for the function.

Run it with: python benchmarks/adapters.py
"""

import asyncio
import os
import time
from statistics import median

os.environ["LANGSMITH_TRACING"] = "false"
os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"

import agents
import pydantic_ai
from agents.tool_context import ToolContext
from langchain_core.tools import tool as langchain_tool
from pydantic_ai.models.test import TestModel

import ferrule

ARGUMENTS = {"a": 1, "b": 2}
TEXT = '{"a": 1, "b": 2}'


async def add(a: int, b: int) -> int:
    """Add two integers."""
    return a + b


async def in_pydantic_ai(toolset):
    ctx = pydantic_ai.RunContext(deps=None, model=TestModel(), usage=pydantic_ai.RunUsage(), tool_call_id="1")
    tool = (await toolset.get_tools(ctx))["add"]
    return lambda: toolset.call_tool("add", tool.args_validator.validate_json(TEXT), ctx, tool)


async def in_langchain(tool):
    config = {"configurable": {"checkpoint_ns": "tools:1"}}  # As in a graph.
    return lambda: tool.ainvoke({"type": "tool_call", "id": "1", "name": "add", "args": ARGUMENTS}, config)


async def in_openai_agents(tool):
    ctx = ToolContext(None, tool_name="add", tool_call_id="1", tool_arguments=TEXT)

    async def call():
        if callable(tool.needs_approval):
            await tool.needs_approval(ctx, ARGUMENTS, "1")
        return await tool.on_invoke_tool(ctx, TEXT)

    return call


async def milliseconds(call):
    answer = await call()
    assert str(getattr(answer, "content", answer)) == "3", answer
    times = []
    for _ in range(1000):
        start = time.perf_counter()
        await call()
        times.append(time.perf_counter() - start)
    return median(times) * 1000


async def main():
    skill = ferrule.Skill("sums")
    skill.tool(add, read_only=True)
    async with ferrule.Runtime(skill) as runtime:
        session = runtime.session()
        cases = [
            (in_pydantic_ai, pydantic_ai.FunctionToolset([add]), ferrule.pydantic_ai.toolset(session)),
            (in_langchain, langchain_tool(add), ferrule.langchain.tools(session)[0]),
            (in_openai_agents, agents.function_tool(add), ferrule.openai_agents.tools(session)[0]),
        ]
        for prepare, own, adapted in cases:
            before = await milliseconds(await prepare(own))
            after = await milliseconds(await prepare(adapted))
            name = prepare.__name__.removeprefix("in_")
            print(f"{name:14} own {before:.3f} ms   Ferrule {after:.3f} ms   added {after - before:+.3f} ms")


asyncio.run(main())
