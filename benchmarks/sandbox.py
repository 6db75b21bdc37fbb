"""Measure what confinement adds to a server's start, to each of its calls, and to a command.

    python benchmarks/sandbox.py

It needs bubblewrap. Confined and unconfined runs alternate, and each figure is a median. A command is timed
in three ways, because a sandbox is prepared in advance only if commands have needed the same kind before.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import cycle
from pathlib import Path

import ferrule

SERVER = """
import ferrule
skill = ferrule.Skill("echo")
skill.tool(lambda: "hello", name="echo", description="Say hello.", read_only=True)
ferrule.serve(skill)
"""
TABLE = {"write": ["notes"], "hosts": ["localhost:8000"]}
Timed = Callable[[], Awaitable[float]]


async def compare(label: str, target: str, rounds: int, plain: Timed, confined: Timed) -> None:
    samples = [(await plain(), await confined()) for _ in range(rounds)]
    base, own = (statistics.median(times) * 1000 for times in zip(*samples, strict=True))
    print(f"{label}: {base:.2f} ms unconfined, and {own - base:+.2f} ms confined (target: {target})")


async def call(session: ferrule.Session, tool: str, **arguments: str) -> float:
    started = time.perf_counter()
    result = await session.call(tool, arguments)
    seconds = time.perf_counter() - started
    assert "hello" in result.text and not result.is_error, result.text
    return seconds


def server(sandbox: dict[str, list[str]] | None) -> ferrule.Runtime:
    command = [sys.executable, "server.py"]
    return ferrule.Runtime(ferrule.mcp_server("a", command=command, sandbox=sandbox, wait=60))


async def first_answer(sandbox: dict[str, list[str]] | None) -> float:
    started = time.perf_counter()
    async with server(sandbox) as runtime:
        await call(runtime.session(), "a__echo")
        return time.perf_counter() - started


async def bare_bash() -> float:
    started = time.perf_counter()
    subprocess.run(["bash", "-c", "echo hello"], capture_output=True, check=True)
    return time.perf_counter() - started


async def after_a_pause(timed: Timed) -> float:
    """Wait first, as between a model's calls, though for far less time."""
    await asyncio.sleep(0.05)
    return await timed()


async def main() -> None:
    Path("server.py").write_text(SERVER)
    await compare(
        "a server's start", "under 50 ms more", 7, partial(first_answer, None), partial(first_answer, TABLE)
    )
    async with server(None) as plain, server(TABLE) as confined:
        calls = [partial(call, runtime.session(), "a__echo") for runtime in (plain, confined)]
        await compare("a server's call", "no more", 500, *calls)
    tool = ferrule.command_tool("greet", ["bash", "-c", "echo hello"], sandbox=TABLE, read_only=True)
    async with ferrule.Runtime([*ferrule.load("shell"), ferrule.Skill("commands", items=[tool])]) as runtime:
        session = runtime.session()
        shell = partial(call, session, "bash", command="echo hello")
        target = "under 15 ms more"
        for label, timed in [("a shell command", shell), ("a command tool", partial(call, session, "greet"))]:
            await compare(f"{label}, back to back", target, 50, bare_bash, timed)
            await compare(f"{label}, after a pause", target, 50, bare_bash, partial(after_a_pause, timed))
        folders = cycle(tempfile.mkdtemp(dir=".") for _ in range(10))
        await compare(
            "a shell command in a kind of sandbox that is new",
            target,
            50,
            bare_bash,
            lambda: shell(cwd=next(folders)),
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(XDG_STATE_HOME=f"{folder}/state", XDG_CACHE_HOME=f"{folder}/cache")
        os.mkdir(f"{folder}/workspace")
        os.chdir(f"{folder}/workspace")
        asyncio.run(main())
