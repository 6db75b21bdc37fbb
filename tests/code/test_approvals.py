import asyncio

import pytest

from ferrule import Runtime, ScriptLimits
from ferrule.ext.code import checkpoint
from ferrule.testing import ScriptedApprover

LOOP = "await ship(id=0)\nprint('begun')\n[await refund(id=n) for n in (1, 2)]"
GATHER = "import asyncio\nawait ship(id=0)\nawait asyncio.gather(*[refund(id=n) for n in (1, 2)])"
EVERYTHING = [("ship", 0), ("refund", 1), ("refund", 2)]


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


async def test_a_stopped_script_belongs_to_its_conversation(connect, office):
    client = await connect()
    await client.run(LOOP)
    await client.runtime.session().call("run_code", {"code": LOOP})
    assert office.done == [("ship", 0), ("ship", 0)]


async def test_a_stopped_script_goes_on_in_another_runtime_that_shares_the_state(office, tmp_path):
    options = {"code": True, "state": tmp_path / "state.db"}
    code = "page = await fetch(url='a')\nawait refund(id=1)\nawait send(to='ann', body=page)\npage"
    async with Runtime(office.skills, **options) as runtime:
        stopped = await runtime.session(id="chat").call("run_code", {"code": code})
    async with Runtime(office.skills, **options) as runtime:
        await runtime.answer(stopped.approval.id, "once")
        result = await runtime.session(id="chat").call("run_code", {"code": code})
    assert result.value == office.injection and result.untrusted
    assert office.done == [("refund", 1), ("send", "ann")]


async def test_a_script_that_cannot_be_kept_says_so_and_offers_no_approval(connect, monkeypatch):
    monkeypatch.setattr(checkpoint, "MAX_SIZE", 10)
    result = await (await connect()).run(LOOP)
    assert "would start again" in result.text and "ship(id=0)" in result.text
    assert result.approval is None
