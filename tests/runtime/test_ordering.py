"""Which calls overlap, and what happens to those that wait."""

import asyncio
import random

import httpx2
import pytest
from mcp_server.web import call as http_call
from mcp_server.web import text

import ferrule
from ferrule import Context, Runtime, Skill, ask
from ferrule.runtime import scheduler
from ferrule.runtime.store.sql import SqlStore
from ferrule.runtime.store.sqlite import Sqlite
from ferrule.testing import Client, ScriptedApprover


def gauge(skill, **options):
    """Add a tool named `work`, and return a list that holds the most calls that ran at once."""
    running, peak = set(), [0]

    @skill.tool(**options)
    async def work() -> str:
        running.add(asyncio.current_task())
        peak[0] = max(peak[0], len(running))
        await asyncio.sleep(0.01)
        running.remove(asyncio.current_task())
        return "done"

    return peak


@pytest.mark.parametrize(
    ("for_skill", "for_tool", "singly", "in_a_turn"),
    [
        (None, {}, 1, 1),
        (None, {"read_only": True}, 3, 3),
        (None, {"read_only": True, "concurrency_safe": False}, 1, 1),
        (None, {"concurrency_safe": True}, 3, 1),
        (True, {}, 3, 1),
        (True, {"concurrency_safe": False}, 1, 1),
        (False, {"read_only": True}, 1, 1),
    ],
)
async def test_the_table_of_orders(for_skill, for_tool, singly, in_a_turn):
    skill = Skill("s", concurrency_safe=for_skill)
    peak = gauge(skill, **for_tool)
    async with Client(skill) as client:
        await client.session.run([("work", {})] * 3)
        assert peak == [in_a_turn]
        await asyncio.gather(*(client.call("work") for _ in range(3)))
        assert peak == [singly]


async def test_a_config_table_lets_a_whole_skill_overlap(tmp_path):
    (tmp_path / "meeting.py").write_text(
        "import asyncio, ferrule\nskill, pair = ferrule.Skill('m'), asyncio.Barrier(2)\n"
        "@skill.tool(timeout=5)\nasync def meet() -> int:\n    return await pair.wait()\n"
    )
    (tmp_path / "ferrule.toml").write_text('[skills.m]\nsource = "meeting.py"\nconcurrency_safe = true\n')
    async with Client(ferrule.load(tmp_path / "ferrule.toml")) as client:
        results = await asyncio.gather(client.call("meet"), client.call("meet"))
    assert {result.value for result in results} == {0, 1}


async def over_http(skill, calls):
    app = ferrule.asgi(skill)
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost")
    async with app.lifespan(), client:
        return [text(response) for response in await asyncio.gather(*calls(client))]


async def test_http_requests_that_name_no_conversation_all_overlap():
    skill, everyone = Skill("s"), asyncio.Barrier(200)

    @skill.tool(timeout=20)
    async def meet() -> str:
        await everyone.wait()
        return "met"

    assert (
        await over_http(skill, lambda client: [http_call(client, "meet") for _ in range(200)])
        == ["met"] * 200
    )


@pytest.mark.parametrize(("lock", "meta"), [(None, {"ferrule/conversation": "one"}), ("named", {})])
async def test_http_requests_take_turns_in_a_conversation_or_under_a_named_lock(lock, meta):
    skill = Skill("s", lock=lock)
    peak = gauge(skill)
    await over_http(skill, lambda client: [http_call(client, "work", meta=meta) for _ in range(5)])
    assert peak == [1]


async def test_a_long_wait_is_logged_once_while_it_lasts(caplog, monkeypatch):
    monkeypatch.setattr(scheduler, "SLOW_WAIT_SECONDS", 0.005)
    skill = Skill("s")

    @skill.tool(timeout=30)
    async def work() -> None:
        while not caplog.records:
            await asyncio.sleep(0.005)

    async with Client(skill) as client:
        results = await asyncio.gather(*(client.call("work") for _ in range(4)))
    assert not any(result.is_error for result in results)
    [record] = caplog.records
    assert "A call of work has waited" in record.message and "concurrency_safe=True" in record.message


@pytest.mark.parametrize(("answers", "is_sent"), [(["once"], False), (["once", "once"], True)])
async def test_an_approved_call_that_became_riskier_while_it_waited_asks_again(answers, is_sent):
    mail, web, is_approved = Skill("mail"), Skill("web"), asyncio.Event()
    web.tool(lambda: "injected", name="fetch", read_only=True, untrusted=True)
    mail.tool(lambda: "sent", name="send", permission=lambda *_: ask("it sends mail"))

    @mail.tool
    async def slow() -> None:
        await is_approved.wait()
        await asyncio.sleep(0.05)
        await client.call("fetch")

    person = ScriptedApprover(*answers)

    async def approve(approval):
        is_approved.set()
        return person(approval)

    async with Client([mail, web], approve=approve) as client:
        _, sent = await asyncio.gather(client.call("slow"), client.call("send"))
    assert (sent.text == "sent") == is_sent
    assert "untrusted input" in person.asked[1].reason


async def test_a_large_call_keeps_its_place():
    skill, shelf = Skill("s"), []

    @skill.tool
    async def store(numbers: list[int]) -> None:
        shelf.extend(numbers)

    skill.tool(lambda: len(shelf), name="count", read_only=True)
    async with Client(skill) as client:
        _, count = await asyncio.gather(client.call("store", numbers=["1"] * 5000), client.call("count"))
    assert count.value == 5000


async def test_each_call_has_a_task_of_its_own():
    skill, tasks = Skill("s"), []

    @skill.tool
    async def note_task() -> None:
        tasks.append(asyncio.current_task())

    async with Client(skill) as client:
        for _ in range(3):
            await client.call("note_task")
    assert len({*tasks, asyncio.current_task()}) == 4


def relaying_skills():
    skills = []
    for name in "abc":

        async def relay(ctx: Context, route: list[str]) -> str:
            await asyncio.sleep(0.002)
            if not route:
                return "end"
            return (await ctx.call(route[0], {"route": route[1:]})).text

        skills.append(Skill(name))
        skills[-1].tool(relay, name=f"{name}_write", timeout=30)
        skills[-1].tool(relay, name=f"{name}_read", timeout=30, read_only=True)
    return skills


@pytest.mark.parametrize("is_shared", [False, True], ids=["memory", "sqlite"])
@pytest.mark.parametrize("seed", range(4))
async def test_no_pattern_of_nested_calls_deadlocks(seed, is_shared, tmp_path, monkeypatch):
    monkeypatch.setattr("ferrule.runtime.slot.SECOND_LOCK_SECONDS", 0.01)
    chance = random.Random(seed)
    async with Runtime(relaying_skills(), state=SqlStore(Sqlite(tmp_path)) if is_shared else None) as runtime:
        session, names = runtime.session(), [tool.name for tool in runtime.tools()]
        routes = [chance.choices(names, k=4) for _ in range(12)]
        results = await asyncio.gather(*(session.call(route[0], {"route": route[1:]}) for route in routes))
    assert [result.text for result in results] == ["end"] * 12


async def test_a_skill_learns_that_a_legacy_session_has_ended():
    skill, ended = Skill("s"), []
    skill.on_conversation_end.append(lambda caller, id: ended.append((caller.id, id)))
    app = ferrule.asgi(skill)
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost")
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": "2025-11-25"}}
    async with app.lifespan(), client:
        id = (await client.post("/mcp", json=hello)).headers["mcp-session-id"]
        assert ended == []
        await client.delete("/mcp", headers={"mcp-session-id": id})
        assert ended == [("local", f"session:{id}")]
