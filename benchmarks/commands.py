"""Measure what a command tool adds to spawning its program, on both event loops.

    python benchmarks/commands.py

The baseline is `subprocess.run` with captured output. The peer is a FastMCP tool that makes that same call,
reached through FastMCP's in-process `call_tool`. The three alternate, and each figure is a median.
"""

import asyncio
import shutil
import statistics
import subprocess
import time

from fastmcp import FastMCP

import ferrule
from ferrule.system import loop

ROUNDS = 1000
ECHO = shutil.which("echo")


def spawn(text: str) -> str:
    return subprocess.run([ECHO, text], capture_output=True, text=True, check=True).stdout


async def measure(label: str) -> None:
    tool = ferrule.command_tool("echo", ["echo", "{{text}}"], parameters={"text": ferrule.Parameter()})
    peer = FastMCP("peer")
    peer.tool(spawn)
    async with ferrule.Runtime(ferrule.Skill("bench", items=[tool])) as runtime:
        session = runtime.session()

        async def bare(text: str) -> str:
            return spawn(text)

        async def ours(text: str) -> str:
            return (await session.call("echo", {"text": text})).text

        async def theirs(text: str) -> str:
            return (await peer.call_tool("spawn", {"text": text})).content[0].text

        samples = {run: [] for run in (bare, ours, theirs)}
        for number in range(ROUNDS):
            for run, times in samples.items():
                start = time.perf_counter()
                answer = await run(f"call {number}")
                times.append((time.perf_counter() - start) * 1000)
                assert answer == f"call {number}\n", answer
    base, own, other = map(statistics.median, samples.values())
    print(
        f"{label}: spawning takes {base:.2f} ms. Ferrule adds {own - base:.2f} ms (target: under 1 ms), "
        f"FastMCP {other - base:.2f} ms. FastMCP's call takes {other / own:.2f}x Ferrule's."
    )


if __name__ == "__main__":
    loop.run(measure("Ferrule's loop"))
    asyncio.run(measure("asyncio's loop"))
