import asyncio

import pytest

from ferrule import ScriptLimits
from ferrule.testing import ScriptedApprover

LOOP = "await ship(id=0)\nprint('begun')\n[await refund(id=n) for n in (1, 2)]"
GATHER = "import asyncio\nawait ship(id=0)\nawait asyncio.gather(*[refund(id=n) for n in (1, 2)])"
EVERYTHING = [("ship", 0), ("refund", 1), ("refund", 2)]


@pytest.mark.slow
async def test_a_prompt_pauses_the_script_and_its_clock(connect, office):
    async def approve(approval):
        await asyncio.sleep(1.1)
        return "once"

    client = await connect(approve=approve, code=ScriptLimits(seconds=2))
    assert (await client.run(LOOP)).value == ["refunded 1", "refunded 2"]
    assert office.done == EVERYTHING


@pytest.mark.parametrize("code", [LOOP, GATHER])
@pytest.mark.parametrize("answer", ["tool", "skill"])
async def test_one_answer_covers_a_loop(connect, office, code, answer):
    person = ScriptedApprover(answer)
    assert not (await (await connect(approve=person)).run(code)).is_error
    assert len(person.asked) == 1
    assert sorted(office.done) == sorted(EVERYTHING)


async def test_a_no_is_an_error_at_that_call(connect, office):
    result = await (await connect(approve=ScriptedApprover("once", "no"))).run(LOOP)
    assert "Line 3" in result.text and "PermissionError: refund: The user did not approve" in result.text
    assert office.done == EVERYTHING[:2]


async def test_with_nobody_to_ask_the_script_stops_though_it_catches_errors(connect, office):
    result = await (await connect()).run(
        "try:\n    await refund(id=1)\nexcept BaseException:\n    pass\nfinally:\n    await ship(id=1)"
    )
    assert result.refused and result.text.startswith("Line 2: refund needs approval")
    assert (result.approval.tool, result.approval.arguments) == ("refund", {"id": 1})
    assert office.done == []


@pytest.mark.parametrize("code", [LOOP, GATHER])
async def test_the_same_script_goes_on_after_each_answer_and_nothing_runs_twice(connect, office, code):
    client = await connect()
    first = await client.run(code)
    assert (await client.run(code)).approval.id == first.approval.id
    await client.runtime.answer(first.approval.id, "once")
    second = await client.run(code)
    assert "ship(id=0)" in second.text and len(office.done) == 2
    await client.runtime.answer(second.approval.id, "once")
    last = await client.run(code)
    assert last.value == ["refunded 1", "refunded 2"]
    assert last.text.count("begun") == code.count("begun")
    assert sorted(office.done) == sorted(EVERYTHING)
    assert (await client.run(code)).refused  # Now it is a new run.
    assert office.done[3:] == [("ship", 0)]


async def test_new_conversation_is_not_offered_for_what_the_script_has_read_itself(connect, office):
    code = "await note(title=await fetch(url='a'))"
    client = await connect()
    approval = (await client.run(code)).approval
    [stored] = await client.runtime.approvals.waiting()
    person = ScriptedApprover("once")
    await (await connect(approve=person)).run(code)
    for asked in (approval, stored.approval, person.asked[0]):
        assert asked.tainted and "once" in asked.choices and "new_conversation" not in asked.choices


async def test_a_direct_call_is_offered_new_conversation_while_the_same_call_of_a_script_waits(
    connect, office
):
    client = await connect()
    await client.run("await note(title=await fetch(url='a'))")
    direct = await client.call("note", title=office.injection)
    await client.runtime.answer(direct.approval.id, "new_conversation")
    assert not (await client.call("note", title=office.injection)).is_error


async def test_new_conversation_releases_a_script_from_what_the_model_had_read(connect, office):
    code = "await refund(id=1)\nawait ship(id=1)"
    client = await connect()
    await client.runtime.answer((await client.run(code)).approval.id, "once")
    await client.call("fetch", url="a")
    await client.runtime.answer((await client.run(code)).approval.id, "once")
    await client.runtime.answer((await client.run(code)).approval.id, "new_conversation")
    assert not (await client.run(code)).is_error
    assert office.done == [("refund", 1), ("ship", 1)]
