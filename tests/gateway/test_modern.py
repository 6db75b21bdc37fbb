import asyncio
import json
import os
import sys

import pytest
from gateway.upstream import SERVERS, eventually, opened
from support import FERRULE, Wire, ferrule, serving, until

from ferrule import Policy, Runtime, load, mcp_server

SAMPLE = f"{SERVERS / 'on_ferrule.py'}:skill"
JOBS = f"{SERVERS / 'on_ferrule.py'}:jobs"


def fill_in(question):
    return {"value": {"Name?": "the cat", "Age?": 7}[question.message]}


@pytest.fixture(params=["stdio", "http"])
def sample(request):
    if request.param == "stdio":
        yield mcp_server("up", command=[*FERRULE, "serve", SAMPLE], wait=60)
        return
    with serving(SAMPLE) as server:
        yield mcp_server("up", url=server.url, wait=60)


@pytest.mark.slow
async def test_a_script_gets_the_whole_value_of_an_upstream_tool(sample):
    script = "[len(await up__numbers(count=30000)), len(await up__repeat(text='line ', count=30000))]"
    async with Runtime(sample, policy=Policy("bypass"), code=True) as runtime:
        result = await runtime.session().call("run_code", {"code": script})
    assert "[30000,150000]" in result.text.replace(" ", "")


async def test_questions_logs_changes_and_cancellation(sample, tmp_path, monkeypatch):
    monkeypatch.setattr("ferrule.mcp.client.stdio.PROBE_SECONDS", 60)
    logged = []
    async with opened(sample, answer=fill_in, log=lambda *line: logged.append(line)) as session:
        assert (await session.call("up__interview")).value == "the cat is 7"
        assert logged == [("about to ask", "info")]
        assert "elicitation" in (await session.runtime.session().call("up__interview")).text

        await session.call("up__grow")
        await eventually(lambda: "up__grown" in sample.tools)
        assert (await session.call("up__grown")).value == "new"

        for uri in ("notes://plan", "notes://diary"):
            updated = asyncio.Event()
            await session.follow(uri, updated.set)
            while not updated.is_set():  # The subscription goes upstream in the background.
                await session.read(uri)

        call = asyncio.create_task(session.call("up__hang", {"folder": str(tmp_path)}))
        await eventually((tmp_path / "hung").exists)
        call.cancel()
        await eventually((tmp_path / "cancelled").exists)


def test_a_question_passes_through_the_gateway_to_a_modern_host():
    with (
        serving(SAMPLE) as server,
        Wire(*FERRULE, "serve", server.url, capabilities={"elicitation": {}}) as wire,
    ):
        name = until(lambda: wire.ask("tools/list")["result"]["tools"], 60)[0]["name"]
        result = wire.call(name)
        for value in ("the cat", 7):
            (key,) = result["inputRequests"]
            answers = {key: {"action": "accept", "content": {"value": value}}}
            retry = {"inputResponses": answers, "requestState": result["requestState"]}
            result = wire.ask("tools/call", name=name, arguments={}, **retry)["result"]
    assert result["content"][0]["text"] == "the cat is 7"


async def test_tasks_are_followed_to_their_end(tmp_path):
    said, calls, clocks, gate = [], [], [], tmp_path / "gate"

    def progress(done, total, message):
        said.append(message)
        clocks.append(calls[-1].slot.clock())
        if "halfway" in message:
            gate.touch()

    def answer(question):
        clocks.append(calls[-1].slot.clock())
        return fill_in(question)

    async def note_call(call, call_next):
        calls.append(call)
        return await call_next(call)

    options = {"policy": Policy("bypass"), "middleware": [note_call]}
    with serving(JOBS) as server:
        async with Runtime(mcp_server("up", url=server.url, wait=60), **options) as runtime:
            session = runtime.session(answer=answer, progress=progress)
            assert (await session.call("up__slow", {"gate": str(gate)})).value == "done for the cat"
            assert clocks[0] == clocks[-1] and len(clocks) > 1  # The call's timeout has stood still.
            crashed = await session.call("up__crash")
            assert crashed.is_error and "the disk is full" in crashed.text

            call = asyncio.create_task(session.call("up__hang", {"folder": str(tmp_path)}))
            await eventually(lambda: "hanging" in said[-1])
            call.cancel()
            await eventually((tmp_path / "cancelled").exists)
        done = ferrule("call", server.url, f"{mcp_server(server.url).name}__slow")
    assert (done.returncode, done.stdout) == (0, "done\n")


def test_a_url_is_a_source_and_a_header_carries_its_token():
    with serving(SAMPLE, env=os.environ | {"FERRULE_TOKEN": "the-right-token-0123456789"}) as server:
        right = ferrule(
            "list", server.url, "--json", "--header", "Authorization: Bearer the-right-token-0123456789"
        )
        wrong = ferrule("list", server.url, "--header", "Authorization: Bearer a-wrong-token")
        without = ferrule("list", server.url, env=os.environ | {"BROWSER": "true"})
    assert len(json.loads(right.stdout)["tools"]) == 6
    assert wrong.returncode == 2 and "HTTP 401" in wrong.stderr and "a-wrong-token" not in wrong.stderr
    assert without.returncode == 2 and "--header" in without.stderr


async def test_a_server_whose_questions_need_the_legacy_era_can_be_given_it(tmp_path):
    (tmp_path / "server.py").write_text(
        "from mcp.server.mcpserver import Context, MCPServer\n"
        "from pydantic import BaseModel\n"
        "class Answer(BaseModel):\n    value: str\n"
        "server = MCPServer('up')\n"
        "@server.tool()\n"
        "async def greet(ctx: Context) -> str:\n"
        "    return (await ctx.elicit('Name?', Answer)).data.value\n"
        "server.run()\n"
    )
    command = json.dumps([sys.executable, "server.py"])
    (tmp_path / "ferrule.toml").write_text(f"[skills.up]\ncommand = {command}\nlegacy = true\nwait = 60\n")
    async with Runtime(load(tmp_path / "ferrule.toml"), policy=Policy("bypass")) as runtime:
        assert (await runtime.session(answer=fill_in).call("up__greet")).whole.text == "the cat"
