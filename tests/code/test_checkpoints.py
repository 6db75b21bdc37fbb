"""A script that stops for an approval resumes there, or says what has run. It never repeats a write."""

import asyncio
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
from mcp import Client
from service.postgres import postgres
from support import FERRULE, LEGACY, Wire, serving, until

from ferrule import Runtime, Skill
from ferrule.ext.code import checkpoint
from ferrule.runtime.store.sql import open_approvals

SERVER = (str(Path(__file__).with_name("till.py")), "--code", "--ranking", "lexical")
SCRIPT = "await ship(id=1)\nawait refund(id=2)"
SLOW_SCRIPT = f"{SCRIPT}\nawait wait_for_file(name='go')\nawait ship(id=3)"


class Till:
    """A Till starts real servers in one workspace, and reads what their tools have done."""

    def __init__(self, root):
        self.root = root

    def stdio(self, *words):
        return Wire(*FERRULE, "serve", *SERVER, *words, version=LEGACY, cwd=self.root)

    def log(self):
        return (self.root / "log").read_text().splitlines()


@pytest.fixture
def till(tmp_path):
    (tmp_path / "root").mkdir()
    return Till(tmp_path / "root")


def run(server, code):
    return "\n".join(part["text"] for part in server.call("run_code", code=code)["content"])


def kill(server):
    server.process.kill()
    server.process.wait()


async def approve(text, state=None):
    async with open_approvals(state) as store:
        await store.answer(re.search(r"ferrule approve (\w+)", text)[1], "tool_always")


@pytest.mark.slow
async def test_a_script_resumes_after_its_server_is_killed(till):
    with till.stdio() as server:
        await approve(run(server, SCRIPT))
        kill(server)
    with till.stdio() as server:
        text = run(server, SCRIPT)
    assert text.startswith("refunded") and "earlier conversation" in text
    assert till.log() == ["ship 1", "refund 2"]


@pytest.mark.slow
async def test_once_resumes_a_script_for_a_client_with_a_process_for_each_call(till):
    def run_in_new_process():
        with till.stdio() as server:
            text = run(server, SCRIPT)
            server.process.stdin.close()
            server.process.wait()
        return text

    run_in_new_process()
    async with open_approvals() as store:
        [waiting] = await store.waiting()
        await store.answer(waiting.approval.id, "once")
    assert run_in_new_process().startswith("refunded")
    assert till.log() == ["ship 1", "refund 2"]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_a_script_resumes_after_an_http_server_is_killed(till, mode):
    texts = []
    for _ in range(2):
        with serving(*SERVER, cwd=till.root) as server:
            async with Client(server.url, mode=mode) as client:
                texts.append((await client.call_tool("run_code", {"code": SCRIPT})).content[0].text)
            if len(texts) == 1:
                await approve(texts[0])
            server.kill()
    assert texts[1] == "refunded"
    assert till.log() == ["ship 1", "refund 2"]


@pytest.mark.slow
@pytest.mark.parametrize("database", [nullcontext, postgres])
async def test_only_one_of_two_racing_processes_resumes_a_script(till, database):
    with database() as shared:
        state = shared.url if shared else None
        words = ["--state", state] if state else []
        with till.stdio(*words) as server:
            await approve(run(server, SLOW_SCRIPT), state)
            kill(server)
        with till.stdio(*words) as first, till.stdio(*words) as second:
            racers = [asyncio.to_thread(run, server, SLOW_SCRIPT) for server in (first, second)]
            loser, winner = asyncio.as_completed(racers)
            assert (await loser).startswith("Nothing ran now.")
            (till.root / "go").touch()
            assert "finished" in await winner
    assert till.log() == ["ship 1", "refund 2", "ship 3"]


@pytest.mark.slow
async def test_a_conversation_does_not_take_the_script_of_another_that_is_open(till):
    with till.stdio() as first, till.stdio() as second:
        await approve(run(first, SCRIPT))
        text = run(second, SCRIPT)
        assert "still open" in text and "Line 1: ship(id=1)" in text
        assert run(second, f"pass\n{SCRIPT}") == run(first, SCRIPT) == "refunded"
    assert till.log() == ["ship 1", "ship 1", "refund 2", "refund 2"]


@pytest.mark.slow
async def test_two_open_conversations_each_run_a_script_that_has_changed_nothing(till):
    code = "import random\nticket = random.random()\nprint(ticket)\nawait refund(id=2)"
    with till.stdio() as first, till.stdio() as second:
        stopped = run(first, code)
        await approve(stopped)
        assert run(second, code).split()[0] not in stopped
        assert run(first, code).split()[0] in stopped


@pytest.mark.slow
async def test_a_script_whose_server_was_killed_as_it_resumed_says_what_has_run(till):
    with till.stdio() as server:
        await approve(run(server, SLOW_SCRIPT))
        server.start("tools/call", name="run_code", arguments={"code": SLOW_SCRIPT})
        until(lambda: "refund 2" in till.log(), 60)
        kill(server)
    with till.stdio() as server:
        text = run(server, SLOW_SCRIPT)
    assert "calls after those listed may have run" in text and "Line 1: ship(id=1)" in text
    assert till.log() == ["ship 1", "refund 2"]


async def test_a_script_resumes_with_its_taint_in_another_runtime_that_shares_the_state(office, tmp_path):
    options = {"code": True, "search": "lexical", "state": tmp_path / "state.db"}
    code = "page = await fetch(url='a')\nawait refund(id=1)\nawait send(to='ann', body=page)\npage"
    async with Runtime(office.skills, **options) as runtime:
        stopped = await runtime.session(id="chat").call("run_code", {"code": code})
    async with Runtime(office.skills, **options) as runtime:
        await runtime.answer(stopped.approval.id, "once")
        result = await runtime.session(id="chat").call("run_code", {"code": code})
    assert result.value == office.injection and result.untrusted
    assert office.done == [("refund", 1), ("send", "ann")]


@pytest.mark.parametrize(
    ("caller", "client_name", "shipments"),
    [("ann", "editor", 1), ("bob", "editor", 2), ("ann", "browser", 2), ("ann", None, 2)],
)
async def test_a_checkpoint_reaches_only_the_same_caller_and_client(
    connect, office, caller, client_name, shipments
):
    runtime = (await connect()).runtime
    first, second = runtime.session(caller="ann"), runtime.session(caller=caller)
    first.conversation.client_name = "editor"
    second.conversation.client_name = client_name
    for session in (first, second):
        assert (await session.call("run_code", {"code": SCRIPT})).approval
    assert office.done == [("ship", 1)] * shipments


@pytest.mark.parametrize(
    ("module", "name", "value", "reason"),
    [
        (checkpoint, "STATE_SECONDS", -1, "expired"),
        (checkpoint, "MAX_BYTES_PER_CALLER", 10, "to make room"),
        (checkpoint, "MAX_STATE_BYTES", 10, "could not be saved"),
        (checkpoint.monty, "__version__", "0.0", "another version"),
    ],
)
async def test_a_script_that_cannot_resume_lists_its_writes_and_does_not_repeat_them(
    connect, office, monkeypatch, module, name, value, reason
):
    monkeypatch.setattr(module, name, value)
    client = await connect()
    await client.run(SCRIPT)
    for _ in range(2):
        result = await client.run(SCRIPT)
        assert result.is_error and reason in result.text and "Line 1: ship(id=1)" in result.text
    assert office.done == [("ship", 1)]
    await client.run(f"pass\n{SCRIPT}")
    assert office.done == [("ship", 1), ("ship", 1)]


async def test_clients_that_share_a_conversation_are_told_that_a_script_has_resumed(connect):
    runtime = (await connect()).runtime
    first, second = (runtime.session(id="", ordered=False) for _ in range(2))
    await runtime.answer((await first.call("run_code", {"code": SCRIPT})).approval.id, "once")
    text = (await second.call("run_code", {"code": SCRIPT})).text
    assert text.startswith("refunded 2") and "did not run again" in text and "Line 1: ship(id=1)" in text


async def test_a_stored_private_result_stays_private_in_the_conversation_that_resumes(connect, office):
    vault = Skill("vault")
    vault.tool(lambda: "secret " * 20_000, name="dump", read_only=True, private=True)
    runtime = (await connect([vault, *office.skills])).runtime
    first, second = runtime.session(), runtime.session()
    first.conversation.client_name = second.conversation.client_name = "editor"
    id = re.search(r'id "(\w+)"', (await first.call("dump")).text)[1]
    request = {"code": f"text = await read_result(id='{id}')\nawait refund(id=1)\ntext[:6]"}
    await runtime.answer((await first.call("run_code", request)).approval.id, "tool_always")
    assert (await second.call("run_code", request)).value == "secret"
    assert [label.kind for label in await second.taint()] == ["private"]


async def test_a_call_that_is_cancelled_as_it_claims_a_script_leaves_it_to_the_next(
    connect, office, monkeypatch
):
    client = await connect()
    await client.runtime.answer((await client.run(SCRIPT)).approval.id, "once")
    claim = checkpoint.CheckpointStore.claim

    async def claim_and_be_cancelled(store):
        found = await claim(store)
        cancelled.cancel()
        await asyncio.sleep(0.05)
        return found

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.CheckpointStore, "claim", claim_and_be_cancelled)
        cancelled = asyncio.create_task(client.run(SCRIPT))
        await asyncio.wait([cancelled])
    async with asyncio.timeout(20):
        while "Another call" in (await client.run(SCRIPT)).text:
            await asyncio.sleep(0.01)
    assert office.done == [("ship", 1), ("refund", 2)]


async def test_spacing_comments_and_quotes_do_not_make_a_new_script(connect, office):
    code = "page = await fetch(url='a')\nawait send(to='ann')\nawait refund(id=1)\n"
    code += "await send(to='bo', body=page)"
    client = await connect()
    await client.runtime.answer((await client.run(code)).approval.id, "once")
    retyped = "# Second try.\n" + code.replace("'", '"').replace("=", " = ") + "\n"
    assert not (await client.run(retyped)).is_error
    assert office.done == [("send", "ann"), ("refund", 1), ("send", "bo")]


async def test_the_list_of_writes_has_the_taint_of_what_it_quotes(connect, office, monkeypatch):
    monkeypatch.setattr(checkpoint, "STATE_SECONDS", -1)
    code = "await send(to='ann', body=await fetch(url='a'))\nawait refund(id=1)"
    client = await connect()
    await client.run(code)
    await client.session.reset()
    result = await client.run(code)
    assert "cannot be resumed" in result.text and office.injection in result.text
    assert result.untrusted and await client.session.taint()


async def test_a_script_that_cannot_resume_starts_again_if_it_has_changed_nothing(connect, monkeypatch):
    monkeypatch.setattr(checkpoint, "STATE_SECONDS", -1)
    client = await connect()
    await client.runtime.answer((await client.run("await refund(id=1)")).approval.id, "once")
    assert (await client.run("await refund(id=1)")).value == "refunded 1"


async def test_a_script_that_is_too_large_to_save_offers_no_approval(connect, monkeypatch):
    monkeypatch.setattr(checkpoint, "MAX_STATE_BYTES", 10)
    result = await (await connect()).run(SCRIPT)
    assert "cannot be saved" in result.text and "ship(id=1)" in result.text
    assert result.approval is None


async def test_a_script_that_was_cancelled_as_it_resumed_lists_all_its_writes(connect, office):
    code = f"{SCRIPT}\nawait hang()"
    client = await connect()
    await client.runtime.answer((await client.run(code)).approval.id, "once")
    resumed = asyncio.create_task(client.run(code))
    await office.started.wait()
    resumed.cancel()
    await office.cancelled.wait()
    while "Another call" in (text := (await client.run(code)).text):
        await asyncio.sleep(0.01)
    assert "cancelled" in text and "refund(id=2)" in text and "hang() was interrupted" in text
    assert office.done == [("ship", 1), ("refund", 2)]
