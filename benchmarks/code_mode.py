"""Code mode: a script's time beside FastMCP's, and how much text passes through the model.

The last measure needs the OpenAPI files of the public data sets beside the checkout.
"""

import asyncio
import json
import random
import statistics
import tempfile
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from fastmcp import FastMCP
from fastmcp.experimental.transforms.code_mode import CodeMode

import ferrule
from ferrule import Policy, Runtime, Skill
from ferrule.ext.code.functions import Function
from ferrule.ext.code.signatures import signature
from ferrule.mcp.protocol.objects import tool_object

OPENAPI = Path(__file__).parent.parent.parent / "shared" / "data" / "openapi"
CALLS, ROUNDS = 100, 15
CSV_BYTES = 460_000
CHART_SCRIPT = """\
import csv
text = await web_fetch(url="URL")
rows = [row for row in csv.DictReader(text.splitlines()) if row["region"] == "North"]
await visualise(rows=rows, kind="bar", x="product", y="units", aggregate="sum")
"""


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def tool_names(count):
    return ["add", *(f"add_{number}" for number in range(1, count))]


def summing_script(call):
    return f"total = 0\nfor n in range({CALLS}):\n    total += {call}\ntotal"


async def script_times(tool_count):
    """Return the median milliseconds of Ferrule and of FastMCP, each called in its own process's memory."""
    skill, server = Skill("sums"), FastMCP("sums", transforms=[CodeMode(max_tool_calls=CALLS)])
    for name in tool_names(tool_count):
        skill.tool(add, name=name)
        server.tool(add, name=name)
    our_code = summing_script("await add(a=n, b=1)")
    their_code = summing_script("(await call_tool('add', {'a': n, 'b': 1}))['result']")
    async with Runtime(skill, code=True) as runtime:
        session = runtime.session()

        async def ours():
            return (await session.call("run_code", {"code": our_code})).text

        async def theirs():
            return (await server.call_tool("execute", {"code": their_code})).content[0].text

        times = {ours: [], theirs: []}
        for run in [ours, theirs] * (ROUNDS + 1):
            started = time.perf_counter()
            text = await run()
            times[run].append(1000 * (time.perf_counter() - started))
            assert text == str(sum(range(1, CALLS + 1))), text
    return [statistics.median(samples[1:]) for samples in times.values()]  # The first round warms up.


def sales_table():
    choose = random.Random(0)
    text = "date,region,product,units,price\n"
    while len(text) < CSV_BYTES:
        date = f"2025-{choose.randint(1, 12):02}-{choose.randint(1, 28):02}"
        region = choose.choice(["North", "South", "East", "West"])
        product = choose.choice(["Tea", "Coffee", "Cocoa", "Juice", "Water"])
        text += f"{date},{region},{product},{choose.randint(1, 90)},{choose.uniform(1, 9):.2f}\n"
    return text


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


async def chart_bytes():
    """Return the bytes that a model writes and reads to search, and to fetch, filter and chart a CSV."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sales.csv").write_text(sales_table())
        site = ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=folder))
        threading.Thread(target=site.serve_forever, daemon=True).start()
        code = CHART_SCRIPT.replace("URL", f"http://127.0.0.1:{site.server_port}/sales.csv")
        skills = [*ferrule.load("web"), *ferrule.load("visualiser")]
        policy = Policy(allow=["web_fetch(127.0.0.1)"])
        async with Runtime(skills, code=True, search="lexical", policy=policy, root=folder) as runtime:
            sizes = []
            for name, arguments in [
                ("search_tools", {"query": "fetch a URL, chart"}),
                ("run_code", {"code": code}),
            ]:
                result = await runtime.session().call(name, arguments)
                assert not result.is_error, result.text
                sizes.append(len(json.dumps(arguments)) + len(result.text.encode()))
        site.shutdown()
    assert isinstance(result.content[-1], ferrule.Image)
    return sizes


def definition_bytes(runtime):
    return len(json.dumps([tool_object(tool) for tool in runtime.tools()], separators=(",", ":")).encode())


def print_definition_sizes():
    files = sorted(file for file in OPENAPI.iterdir() if file.suffix in (".json", ".yaml"))
    skills = [ferrule.openapi(file) for file in files]
    plain = Runtime(skills)
    sizes = [len(signature(Function(tool.name, tool)).encode()) for tool in plain.tools()]
    print(
        f"Definitions for {len(sizes):,} operations: {definition_bytes(Runtime(skills, code=True)):,} bytes, "
        f"against {definition_bytes(plain):,} without code mode"
    )
    print(f"One search result: {statistics.mean(sizes):.0f} bytes on average, and {max(sizes):,} at most")


async def main():
    for tool_count in (1, 1000):
        ours, theirs = await script_times(tool_count)
        print(
            f"{CALLS} calls, {tool_count:,} tools loaded: Ferrule {ours:.1f} ms, FastMCP {theirs:.1f} ms "
            f"({theirs / ours:.1f}x)"
        )
    search, script = await chart_bytes()
    print(f"Chart a CSV of {CSV_BYTES:,} bytes: {script:,} bytes of text, and {search:,} to search first")
    if OPENAPI.is_dir():
        print_definition_sizes()


if __name__ == "__main__":
    asyncio.run(main())
