"""Tool search beside FastMCP's: nDCG@5 on the retrieval data sets, and the time with 5,000 tools."""

import asyncio
import json
import math
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path

from fastmcp import FastMCP
from fastmcp.server.transforms.search import BM25SearchTransform
from fastmcp.tools import Tool as PeerTool

from ferrule import Runtime, Skill, Tool
from ferrule.core.names import distinct_name, legal_name

DATA = Path(__file__).parent.parent.parent / "shared" / "data"


async def ferrule_searches(tools, queries, ranking):
    names, skill = {}, Skill("tools")
    for tool in tools:
        name = legal_name(tool["name"])
        if name in names:
            name = distinct_name(name, tool["name"])
        names[name] = tool["name"]
        skill.add(Tool(name, tool.get("description") or "", print, tool["inputSchema"]))
    async with Runtime(skill, search=ranking) as runtime:
        session = runtime.session()
        for query in queries:
            result = await session.call("search_tools", {"query": query})
            yield [names[tool["name"]] for tool in result.structured["tools"]]


async def fastmcp_searches(tools, queries, _):
    server = FastMCP("tools", transforms=[BM25SearchTransform()])
    for tool in tools:
        server.add_tool(
            PeerTool(name=tool["name"], description=tool.get("description"), parameters=tool["inputSchema"])
        )
    for query in queries:
        result = await server.call_tool("search_tools", {"query": query})
        yield [tool["name"] for tool in result.structured_content["result"]]


ENGINES = {"lexical": ferrule_searches, "semantic": ferrule_searches, "FastMCP": fastmcp_searches}


def ndcg(found, relevant):
    gain = sum(1 / math.log2(rank + 2) for rank, name in enumerate(found) if name in relevant)
    return gain / sum(1 / math.log2(rank + 2) for rank in range(min(len(relevant), 5)))


async def main(engines):
    for folder in sorted((DATA / "retrieval").iterdir()):
        tools = json.loads((folder / "tools.json").read_text())["tools"]
        cases = [json.loads(line) for line in (folder / "queries.jsonl").read_text().splitlines()]
        for engine in engines:
            searches = ENGINES[engine](tools, [case["query"] for case in cases], engine)
            rankings = [found async for found in searches]
            score = statistics.mean(map(ndcg, rankings, [case["relevant"] for case in cases]))
            print(f"{folder.name}, {engine}: nDCG@5 {score:.3f}")
    real = [
        tool
        for path in sorted((DATA / "mcp-tools").iterdir())
        for tool in json.loads(path.read_text())["tools"]
    ]
    tools = [real[n % len(real)] | {"name": f"{real[n % len(real)]['name']}_{n}"} for n in range(5000)]
    queries = [" ".join((tool.get("description") or tool["name"]).split()[:12]) for tool in real[::10]]
    for engine in engines:
        ends = [time.perf_counter() async for found in ENGINES[engine](tools, queries, engine) if found]
        gaps = [later - earlier for earlier, later in pairwise(ends)]
        print(f"5,000 tools, {engine}: {statistics.median(gaps) * 1e3:.2f} ms a search")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or ENGINES))
