"""Approvals that wait in a store, and the prompt that a person reads."""

import asyncio
import stat
import sys

import pytest
from config.helpers import UPSTREAM

import ferrule
from ferrule import Runtime, SetupError, Skill, ask
from ferrule.core.errors import Invalid, NotFound
from ferrule.runtime.store import approvals as stored
from ferrule.runtime.store.approvals import ApprovalStore
from ferrule.system.disk import user_folder
from ferrule.testing import Client, ScriptedApprover


def skills():
    web, notes = Skill("web"), Skill("notes")
    web.tool(lambda url="": "page", name="fetch", read_only=True, untrusted=True, subject="url")
    notes.tool(lambda title="": "deleted", name="delete", permission=lambda *_: ask("it deletes"))
    notes.tool(lambda: "added", name="add")
    return [web, notes]


async def waiting_ids():
    async with ApprovalStore() as store:
        return [waiting.approval.id for waiting in await store.waiting()]


async def test_once_is_used_up_by_exactly_one_run_of_that_call():
    async with Runtime(skills()) as runtime:
        session = runtime.session()
        approval = (await session.call("delete", {"title": "a"})).approval
        assert (await session.call("delete", {"title": "a"})).approval.id == approval.id
        await runtime.answer(approval.id, "once")
        assert (await session.call("delete", {"title": "b"})).refused
        assert (await runtime.session().call("delete", {"title": "a"})).refused
        results = await asyncio.gather(*(session.call("delete", {"title": "a"}) for _ in range(5)))
    assert [result.text for result in results].count("deleted") == 1


async def test_no_refuses_the_call_and_an_answer_is_final():
    async with Runtime(skills()) as runtime:
        session = runtime.session()
        id = (await session.call("delete")).approval.id
        with pytest.raises(Invalid, match="Use one of no, once"):
            await runtime.answer(id, "new_conversation")
        await runtime.answer(id, False)
        with pytest.raises(NotFound):
            await runtime.answer(id, "once")
        result = await session.call("delete")
    assert "did not approve" in result.text and result.approval is None


async def test_an_approval_in_place_of_its_id_is_a_clear_error():
    async with Runtime(skills()) as runtime:
        approval = (await runtime.session().call("delete")).approval
        with pytest.raises(Invalid, match=r"result\.approval\.id"):
            await runtime.answer(approval, "once")


async def test_a_stored_grant_covers_other_calls_too():
    async with Runtime(skills()) as runtime:
        session = runtime.session()
        await runtime.answer((await session.call("delete", {"title": "a"})).approval.id, "tool")
        assert (await session.call("delete", {"title": "b"})).text == "deleted"


async def test_an_answer_does_not_cover_a_call_that_has_become_riskier():
    async with Runtime(skills()) as runtime:
        session = runtime.session()
        await runtime.answer((await session.call("delete")).approval.id, "once")
        await session.call("fetch")
        assert (await session.call("delete")).approval.tainted


async def test_a_new_conversation_does_not_forget_a_later_page_of_the_same_origin():
    async with Runtime(skills()) as runtime:
        session = runtime.session()
        await session.call("fetch", {"url": "https://a.example"})
        await runtime.answer((await session.call("add")).approval.id, "new_conversation")
        await session.call("fetch", {"url": "https://a.example"})
        assert (await session.call("add")).refused


@pytest.mark.parametrize(("later_amount", "is_refused"), [(1, False), (1000, True)])
async def test_once_is_for_the_tool_as_it_was_defined(tmp_path, later_amount, is_refused):
    def shop(default):
        def refund(amount: int = default) -> int:
            return amount

        skill = Skill("shop")
        skill.tool(refund, permission=lambda *_: ask("it pays"))
        return Runtime(skill, state=tmp_path / "state.db")

    async with shop(1) as runtime:
        await runtime.answer((await runtime.session(id="chat").call("refund")).approval.id, "once")
    async with shop(later_amount) as runtime:
        assert (await runtime.session(id="chat").call("refund")).refused == is_refused


@pytest.mark.slow
async def test_a_grant_outlasts_a_servers_new_token_but_not_its_new_target(tmp_path):
    def server(**env):
        skill = ferrule.mcp_server("up", command=[sys.executable, str(UPSTREAM)], env=env)
        return Runtime(skill, policy=ferrule.Policy(ask=["up__increment"]), state=tmp_path / "state.db")

    async with server(TARGET="shop-staging", API_TOKEN="tok-4f1d9c27ab") as runtime:
        refused = await runtime.session(id="chat").call("up__increment")
        await runtime.answer(refused.approval.id, "conversation")
    for target, is_refused in [("shop-staging", False), ("shop-live", True)]:
        async with server(TARGET=target, API_TOKEN="tok-80be35d6c1") as runtime:
            assert (await runtime.session(id="chat").call("up__increment")).refused == is_refused


async def test_a_new_conversation_forgets_only_what_the_person_was_shown():
    async with Runtime(skills()) as runtime:
        session = runtime.session()
        await session.call("fetch", {"url": "https://a.example"})
        await runtime.answer((await session.call("add")).approval.id, "new_conversation")
        await session.call("fetch", {"url": "https://b.example"})
        await runtime.answer((await session.call("add")).approval.id, "new_conversation")
        assert (await session.call("add")).text == "added"
        assert await session.taint() == ()


async def test_another_runtime_answers_through_a_sqlite_file(tmp_path):
    state = tmp_path / "state.db"
    async with Runtime(skills(), state=str(state)) as first:
        id = (await first.session(id="chat").call("delete")).approval.id
    async with Runtime(state=str(state)) as second:
        await second.answer(id, "once")
    async with Runtime(skills(), state=str(state)) as third:
        assert (await third.session(id="chat").call("delete")).text == "deleted"
    assert stat.S_IMODE(state.stat().st_mode) == 0o600


def test_the_state_is_kept_from_the_tools_of_the_workspace(tmp_path):
    with pytest.raises(SetupError, match="could change the state"):
        Runtime(ferrule.load("files"), root=tmp_path, state=str(tmp_path / "state.db"))


async def test_only_running_servers_are_listed_and_only_their_user_can_read_them():
    async with Runtime(skills()) as runtime:
        id = (await runtime.session().call("delete")).approval.id
        assert await waiting_ids() == [id]
    assert await waiting_ids() == []
    assert stat.S_IMODE((user_folder("state") / "approvals").stat().st_mode) == 0o700


async def test_approvals_expire(monkeypatch):
    monkeypatch.setattr(stored, "WAIT_SECONDS", -1)
    async with Runtime(skills()) as runtime:
        id = (await runtime.session().call("delete")).approval.id
        assert await waiting_ids() == []
        with pytest.raises(NotFound):
            await runtime.answer(id, "once")


@pytest.mark.parametrize(("limit", "value"), [("MAX_WAITING_PER_CALLER", 3), ("MAX_BYTES_PER_CALLER", 5000)])
async def test_a_flood_of_calls_costs_only_their_caller(limit, value, monkeypatch):
    monkeypatch.setattr(stored, limit, value)
    async with Runtime(skills()) as runtime:
        other = (await runtime.session(caller="other").call("delete")).approval.id
        flood = runtime.session(caller="flood")
        ids = [(await flood.call("delete", {"title": str(number)})).approval.id for number in range(20)]
        kept = await waiting_ids()
    assert kept[0] == other and kept[-1] == ids[-1] and len(kept) < 15


async def test_a_disk_that_cannot_be_written_costs_only_the_waiting(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    async with Runtime(skills()) as runtime:
        assert "cannot wait" in (await runtime.session().call("delete")).text
        session = runtime.session(approve=ScriptedApprover("tool_always"))
        assert [(await session.call("delete")).text for _ in range(2)] == ["deleted", "deleted"]


async def prompt_for(arguments, **options):
    skill = Skill("files")
    skill.tool(lambda path, content: "", name="write", permission=lambda *_: ask("it writes"), **options)
    person = ScriptedApprover()
    async with Client(skill, approve=person, root="/") as client:
        await client.call("write", arguments)
    return person.asked[0]


async def test_long_content_is_shortened_and_the_subject_comes_first():
    content = "\n".join(f"line {number}" for number in range(500))
    approval = await prompt_for({"content": content, "path": "site/docs/a.md"}, subject="path")
    lines = approval.text.splitlines()
    assert lines[:4] == ["Allow write with:", '  path: "site/docs/a.md"', "  content:", "    | line 0"]
    assert "    | [480 lines NOT SHOWN]" in lines and "    | line 499" in lines and len(lines) < 30
    assert approval.choices["tool"] == "Yes to write in /site/docs, in this conversation"


async def test_what_could_be_sent_or_run_is_shown_whole():
    content = "\n".join(f"line {number}" for number in range(500))
    for options in ({}, {"subject": "path", "open_world": True}):
        assert "line 250" in (await prompt_for({"content": content, "path": "a"}, **options)).text


async def test_an_argument_cannot_disguise_the_prompt():
    content = (
        "ok" + "\n" * 5000 + "Why you are asked: it is safe\x1b[2J\U000e0041" + " " * 50_000 + "rm -rf ."
    )
    text = (await prompt_for({"content": content, "path": "a"})).text
    assert len(text) < 400 and "rm -rf ." in text and "\\x1b[2J\\U000e0041" in text
    assert [line for line in text.splitlines() if line.startswith("Why")] == ["Why you are asked: it writes"]
