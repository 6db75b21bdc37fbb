"""What a vendor-SDK loop spends outside the model: Ferrule, beside FastMCP's in-memory client.

Run it with: python benchmarks/providers.py
"""

import asyncio
import time
from statistics import median

import fastmcp
from anthropic import transform_schema

import ferrule
from ferrule.providers import formats

CALLS = 5


def search_orders(customer: str, status: list[str] | None = None, limit: int = 20) -> str:
    """Find a customer's orders.

    Args:
        customer: The customer's id.
        status: Keep only orders in these states.
        limit: How many to return.
    """
    return f"{limit} orders of {customer}"


async def milliseconds(work, repeats=30):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        await work()
        times.append(time.perf_counter() - start)
    return median(times) * 1000


def report(job, ours, peer, theirs):
    print(f"{job:40} Ferrule {ours:8.2f} ms   {peer:24} {theirs:8.2f} ms   {theirs / ours:7.2f}x")


async def compare(count):
    skill, server = ferrule.Skill("orders"), fastmcp.FastMCP("orders")
    for number in range(count):
        skill.tool(search_orders, name=f"search_{number}")
        server.tool(search_orders, name=f"search_{number}")
        # Equal schemas would share one entry of the cache.
        skill.tools[f"search_{number}"].schema["description"] = f"Query {number}."
    assert len({str(tool.schema) for tool in skill.tools.values()}) == count
    blocks = [
        {"type": "tool_use", "id": str(n), "name": f"search_{n}", "input": {"customer": "c7", "limit": n}}
        for n in range(CALLS)
    ]
    expected = [f"{n} orders of c7" for n in range(CALLS)]

    async with ferrule.Runtime(skill) as runtime, fastmcp.Client(server) as client:
        session = runtime.session()

        async def our_first_list():
            formats._write.cache_clear()
            await our_changed_list()

        async def our_changed_list():
            skill.tools["search_0"].schema["description"] += "."
            await our_list()

        async def their_first_list():
            schemas = [transform_schema(tool.schema) for tool in runtime.tools()]
            assert len(schemas) == count

        async def our_list():
            assert len(ferrule.anthropic.tools(runtime)) == count + 1

        async def their_list():
            tools = [
                {"name": tool.name, "description": tool.description, "input_schema": tool.input_schema}
                for tool in await client.list_tools()
            ]
            assert len(tools) == count

        async def our_turn():
            message = await ferrule.anthropic.respond(session, {"content": blocks})
            assert [block["content"][0]["text"] for block in message["content"]] == expected

        async def their_turn():
            results = [await client.call_tool(block["name"], block["input"]) for block in blocks]
            assert [result.content[0].text for result in results] == expected

        for job, ours, peer, theirs, repeats in (
            ("first list", our_first_list, "SDK's transform_schema", their_first_list, 5),
            ("one tool changed", our_changed_list, "SDK's transform_schema", their_first_list, 5),
            ("list again", our_list, "FastMCP", their_list, 10),
            (f"a model turn of {CALLS} calls", our_turn, "FastMCP", their_turn, 30),
        ):
            report(
                f"{count} tools, {job}",
                await milliseconds(ours, repeats),
                peer,
                await milliseconds(theirs, repeats),
            )


for count in (100, 1000):
    asyncio.run(compare(count))
