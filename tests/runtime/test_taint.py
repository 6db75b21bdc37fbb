"""Nothing from an untrusted tool reaches the client before its conversation is tainted."""

import asyncio

import pytest

from ferrule import Context, Runtime, Skill, ToolError
from ferrule.runtime.store.memory import MemoryStore


class SlowStore(MemoryStore):
    """A store whose writes take a moment, as a database's do, and can fail."""

    is_tainted = False
    is_down = False

    async def add_taint(self, conversation, taint):
        await asyncio.sleep(0.02)
        if self.is_down:
            raise ToolError("The database is down.")
        await super().add_taint(conversation, taint)
        self.is_tainted = True


def skill():
    skill = Skill("web")

    @skill.tool(read_only=True)
    async def echo(ctx: Context, text: str) -> None:
        ctx.log(text)

    @skill.tool(read_only=True, untrusted=True)
    async def crawl(ctx: Context, way: str) -> None:
        if way == "progress":
            ctx.progress(1, 2, "first")
            ctx.progress(2, 2, "second")
        elif way == "thread":
            await asyncio.to_thread(lambda: (ctx.log("first"), ctx.log("second")))
        elif way == "nested":
            await ctx.call("echo", {"text": "first"})
            await ctx.call("echo", {"text": "second"})
        else:
            await ctx.ask("first")
            await ctx.ask("second")

    return skill


async def crawl(store, way):
    seen = []

    async def answer(question):
        seen.append((question.message, store.is_tainted))
        return {"value": "yes"}

    async with Runtime(skill(), state=store) as runtime:
        session = runtime.session(
            answer=answer,
            progress=lambda done, total, message: seen.append((message, store.is_tainted)),
            log=lambda message, level: seen.append((message, store.is_tainted)),
        )
        return await session.call("crawl", {"way": way}), seen


@pytest.mark.parametrize("way", ["progress", "thread", "nested", "question"])
async def test_the_mark_is_stored_first(way):
    result, seen = await crawl(SlowStore(), way)
    assert not result.is_error
    assert seen == [("first", True), ("second", True)]


@pytest.mark.parametrize("way", ["progress", "thread", "nested", "question"])
async def test_nothing_is_shown_if_the_mark_cannot_be_stored(way):
    store = SlowStore()
    store.is_down = True
    result, seen = await crawl(store, way)
    assert "withheld" in result.text
    assert seen == []
