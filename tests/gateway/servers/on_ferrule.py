"""A modern server that asks, changes and runs tasks."""

import asyncio
from pathlib import Path

from ferrule import Context, Skill, Tool, ToolError

skill = Skill("sample")


@skill.tool(read_only=True)
async def interview(ctx: Context) -> str:
    ctx.log("about to ask")
    return f"{await ctx.ask('Name?')} is {await ctx.ask('Age?', int)}"


@skill.tool(read_only=True)
async def grow() -> None:
    skill.add(Tool("grown", "", lambda arguments, ctx: "new"))


@skill.tool(read_only=True)
async def numbers(count: int) -> list[int]:
    return list(range(count))


@skill.tool(read_only=True)
async def repeat(text: str, count: int) -> str:
    return text * count


@skill.resource("notes://{title}")
async def note(title: str) -> str:
    """Reading a note counts as a change to it."""
    skill.updated(f"notes://{title}")
    return title


async def _hang(ctx: Context, folder: str) -> None:
    ctx.progress(1, 2, "hanging")
    Path(folder, "hung").touch()
    try:
        await asyncio.sleep(100)
    finally:
        Path(folder, "cancelled").touch()


skill.tool(_hang, name="hang", read_only=True)

jobs = Skill("jobs")
jobs.tool(_hang, name="hang", read_only=True, task="required")


@jobs.tool(read_only=True, task="required")
async def slow(ctx: Context, gate: str = "") -> str:
    if not gate:
        return "done"
    ctx.progress(1, 2, "halfway")
    while not Path(gate).exists():
        await asyncio.sleep(0.02)
    return f"done for {await ctx.ask('Name?')}"


@jobs.tool(read_only=True, task="required")
async def crash() -> None:
    raise ToolError("the disk is full")
