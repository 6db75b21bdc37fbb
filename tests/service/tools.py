"""The tools that the service tests serve. Each run that matters leaves a line in a ledger under the root."""

import asyncio
import os
import time

from ferrule import Context, Skill, ToolError, ask

web, jobs = Skill("web"), Skill("jobs")


def note(ctx, line):
    with open(ctx.root / "ledger", "a") as ledger:
        ledger.write(f"{line}\n")


@web.tool(read_only=True, untrusted=True)
def fetch(size: int = 1) -> str:
    return "page\0é" * size


@web.tool(task=True, read_only=True, untrusted=True)
async def crawl(ctx: Context, size: int = 1, release: str = ""):
    await held(ctx, "crawl", release)
    return "page\0é" * size


@web.tool(task=True, read_only=True, untrusted=True)
async def gossip(ctx: Context) -> str:
    ctx.log("a rumour")
    return await ctx.ask("Is the rumour true?")


@jobs.tool(read_only=True, concurrency_safe=True)
def process() -> int:
    return os.getpid()


@jobs.tool
def write(ctx: Context, name: str) -> str:
    note(ctx, name)
    return "written"


@jobs.tool(permission=lambda args, ctx: ask("it pays"))
async def pay(ctx: Context, name: str) -> int:
    note(ctx, name)
    ctx.progress(1, 1, "paid")
    return os.getpid()


@jobs.tool
async def greet(ctx: Context, name: str) -> str:
    note(ctx, name)
    return f"{await ctx.ask('Greeting?')} {await ctx.ask('Whom?')}"


@jobs.tool
def increment(ctx: Context) -> int:
    counter = ctx.root / "counter"
    value = int(counter.read_text()) if counter.exists() else 0
    time.sleep(0.01)
    counter.write_text(str(value + 1))
    return os.getpid()


@jobs.tool
async def remember(ctx: Context, value: str | None = None) -> str | None:
    if value:
        await ctx.files_read.put("a\0.txt", value)
    return await ctx.files_read.get("a\0.txt")


async def held(ctx: Context, name: str, release: str = "") -> int:
    """Run until a file of the name `release` appears."""
    note(ctx, f"{name} {os.getpid()}")
    ctx.progress(1, 2, "waiting")
    try:
        while not (ctx.root / release).exists():
            await asyncio.sleep(0.05)
    except asyncio.CancelledError:
        note(ctx, f"stopped-{name}")
        raise
    return os.getpid()


jobs.tool(held, name="once", task=True, concurrency_safe=True)
jobs.tool(held, name="again", task=True, concurrency_safe=True, idempotent=True)
jobs.tool(held, name="alone", task=True)
jobs.tool(held, name="brief", task=True, task_ttl=3)
jobs.tool(held, name="look", read_only=True, concurrency_safe=True)
jobs.tool(held, name="guarded", task=True, permission=lambda args, ctx: ask("it is guarded"))


@jobs.tool(task=True)
async def interview(ctx: Context):
    name = await ctx.ask("Name?")
    return (await ctx.call("pay", {"name": name})).is_error


@jobs.tool(task=True)
def append(ctx: Context, to: str, word: str) -> None:
    words = ctx.root / to
    before = words.read_text() if words.exists() else ""
    time.sleep(0.02)
    words.write_text(f"{before} {word}")


@jobs.tool(task=True)
async def chatter(ctx: Context, release: str):
    ctx.log("postgres://app:hunter2@db/x is slow", "warning")
    await held(ctx, "chatter", release)
    for number in range(150):
        ctx.log(f"line {number} \udcff")


@jobs.tool(task=True)
def fail(how: str):
    raise (ToolError if how == "reported" else RuntimeError)("postgres://app:hunter2@db/x is away")


@jobs.tool(timeout=20)
async def jobs_then_web(ctx: Context) -> str:
    await asyncio.sleep(0.3)
    return (await ctx.call("web_name")).text


@web.tool(timeout=20)
async def web_then_jobs(ctx: Context) -> str:
    await asyncio.sleep(0.3)
    return (await ctx.call("jobs_name")).text


jobs.tool(lambda: "jobs", name="jobs_name", read_only=True)
web.tool(lambda: "web", name="web_name", read_only=True)
