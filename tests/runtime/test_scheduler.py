import asyncio
import threading

from hypothesis import given
from hypothesis import strategies as st

from ferrule import Context, Skill, allow, ask, deny
from ferrule.runtime.locks import FairLock
from ferrule.runtime.scheduler import batches
from ferrule.runtime.session import MAX_CONCURRENT_CALLS
from ferrule.testing import Client


def traced():
    skill, events = Skill("s"), []

    @skill.tool(read_only=lambda args: args["name"][0] == "r")
    async def step(name: str) -> str:
        events.append(f"+{name}")
        await asyncio.sleep(0.01)
        events.append(f"-{name}")
        return name

    return skill, events


def test_batches():
    assert [*batches(range(5), [True, True, False, False, True].__getitem__)] == [[0, 1], [2], [3], [4]]


@given(st.lists(st.booleans()))
def test_batches_keep_order_and_leave_writes_alone(shared):
    groups = [*batches(range(len(shared)), shared.__getitem__)]
    assert [position for group in groups for position in group] == [*range(len(shared))]
    assert all(len(group) == 1 or all(shared[position] for position in group) for group in groups)


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3), st.none() | st.integers(0, 6)), max_size=8))
def test_the_lock_is_fair_and_exclusive_whoever_is_cancelled(plans):
    lock, inside, entered = FairLock(), [], []

    async def hold(number, shared, steps):
        await lock.acquire(shared)
        inside.append(shared)
        try:
            assert all(inside) or len(inside) == 1
            entered.append(number)
            for _ in range(steps):
                await asyncio.sleep(0)
        finally:
            inside.remove(shared)
            lock.release()

    async def main():
        tasks = [asyncio.create_task(hold(number, *plan[:2])) for number, plan in enumerate(plans)]
        for moment in range(7):
            await asyncio.sleep(0)
            for task, plan in zip(tasks, plans, strict=True):
                if plan[2] == moment:
                    task.cancel()
        return await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 5)

    assert not any(isinstance(each, AssertionError) for each in asyncio.run(main()))
    writes = [number for number in entered if not plans[number][0]]
    assert all(
        (entered.index(each) < entered.index(write)) == (each < write) for write in writes for each in entered
    )
    assert lock.acquire_nowait(False)


async def test_a_turn_and_single_calls_keep_the_same_order():
    skill, events = traced()
    calls = [("step", {"name": name}) for name in ("r1", "r2", "w", "r3")]
    async with Client(skill) as client:
        assert [each.text for each in await client.session.run(calls)] == ["r1", "r2", "w", "r3"]
        await asyncio.gather(*(client.call(*call) for call in calls))
    assert events == ["+r1", "+r2", "-r1", "-r2", "+w", "-w", "+r3", "-r3"] * 2


async def test_reads_run_together_up_to_the_cap():
    skill, events = traced()
    async with Client(skill) as client:
        await client.session.run([("step", {"name": "r"})] * 100)
    assert events.index("-r") == MAX_CONCURRENT_CALLS


async def test_a_cancelled_writer_keeps_its_turn_while_it_winds_down():
    skill, counter, started, go = Skill("s"), [0], threading.Event(), threading.Event()

    @skill.tool
    def increment():
        number = counter[0]
        started.set()
        go.wait()
        counter[0] = number + 1

    async with Client(skill) as client:
        first = asyncio.create_task(client.call("increment"))
        await asyncio.to_thread(started.wait)
        first.cancel()
        asyncio.get_running_loop().call_later(0.05, go.set)
        await client.call("increment")
    assert counter == [2]


async def test_a_call_that_waited_is_judged_again():
    skill, balance = Skill("s"), [100]

    @skill.tool(permission=lambda args, _: allow() if balance[0] >= args["amount"] else deny("too much"))
    def spend(amount: int):
        balance[0] -= amount

    async def slow():
        await asyncio.sleep(0)

    skill.tool(slow)
    async with Client(skill) as client:
        await asyncio.gather(client.call("slow"), *(client.call("spend", amount=100) for _ in range(3)))
    assert balance == [0]


async def test_a_removed_skill_finishes_what_runs_and_starts_nothing_more():
    skill, events = traced()
    async with Client(skill) as client:
        calls = asyncio.gather(client.call("step", name="w1"), client.call("step", name="w2"))
        await asyncio.sleep(0)
        await client.runtime.remove(skill)
        assert events == ["+w1", "-w1"]
        assert [each.refused for each in await calls] == [False, True]


async def test_no_lock_is_held_while_a_person_decides():
    skill, _ = traced()
    skill.tool(lambda: "done", name="guarded", permission=lambda *_: ask("why"))

    @skill.tool
    async def outer(ctx: Context):
        return [await ctx.ask("Name?"), (await ctx.call("guarded")).text]

    async def meanwhile(_):
        return {"value": (await session.call("step", {"name": "w"})).text}

    async def approve(approval):
        return bool(await meanwhile(approval))

    async with Client(skill) as client:
        session = client.runtime.session(approve=approve, answer=meanwhile)
        assert (await session.call("guarded")).text == "done"
        assert (await session.call("outer")).value == ["w", "done"]


async def test_nested_calls_stay_under_their_callers_lock_and_take_turns():
    skill, events = traced()

    @skill.tool
    async def outer(ctx: Context):
        await asyncio.gather(ctx.call("step", {"name": "w1"}), ctx.call("step", {"name": "w2"}))

    async with Client(skill) as client:
        await asyncio.gather(client.call("outer"), client.call("step", name="w3"))
    assert events == ["+w1", "-w1", "+w2", "-w2", "+w3", "-w3"]


async def test_skills_that_call_each_other_do_not_deadlock():
    def crossing(name, other):
        skill = Skill(name)
        skill.tool(lambda: name, name=f"leaf_{name}")

        @skill.tool(name=name, timeout=5)
        async def cross(ctx: Context):
            await asyncio.sleep(0.01)
            return (await ctx.call(f"leaf_{other}")).text

        return skill

    async with Client([crossing("a", "b"), crossing("b", "a")]) as client:
        assert [each.text for each in await asyncio.gather(client.call("a"), client.call("b"))] == ["b", "a"]
