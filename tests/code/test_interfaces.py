"""Code mode through the official MCP client, the providers, the adapters and the command line."""

import asyncio
import json
import re
import sys
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import pytest
from adapters.drivers import LangChain, OpenAiAgents, PydanticAi
from mcp import Client, StdioServerParameters, types
from providers.vendors import VENDORS
from support import FERRULE, ferrule, serving

from ferrule.ext.code.taint import ScriptClient
from ferrule.runtime.callbacks import ClientCallbacks

DESK = str(Path(__file__).with_name("desk.py"))
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*deprecated")]


@asynccontextmanager
async def host(transport, mode, *words, **options):
    words = (*words, "--ranking", "lexical")
    stdio = StdioServerParameters(command=sys.executable, args=["-m", "ferrule", "serve", *words])
    with serving(*words) if transport == "http" else nullcontext() as server:
        async with Client(server.url if server else stdio, mode=mode, **options) as client:
            yield client


async def text(client, name, **arguments):
    return (await client.call_tool(name, arguments)).content[0].text


@pytest.mark.parametrize("transport", ["stdio", "http"])
@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_a_host_runs_a_script_and_answers_in_the_middle_of_it(transport, mode):
    answers = ["once", "tool"]

    async def answer(context, params):
        return types.ElicitResult(action="accept", content={"allow": answers.pop(0)})

    async with host(transport, mode, DESK, "--code", elicitation_callback=answer) as client:
        listed = [tool.name for tool in (await client.list_tools()).tools]
        assert listed == ["search_tools", "run_code", "read_result"]
        assert "refund(*, id: int) -> int" in await text(client, "search_tools", query="refund")
        code = "import asyncio\nawait asyncio.gather(*[refund(id=n) for n in range(4)])"
        assert await text(client, "run_code", code=code) == "[0,1,2,3]"
        assert len(json.loads(await text(client, "run_code", code="await history()"))) == 4
        assert answers == []


async def test_a_host_cancels_a_script_and_its_call():
    async with host("stdio", "legacy", DESK, "--code") as client:
        running = asyncio.create_task(text(client, "run_code", code="await hang()"))
        while "hanging" not in await text(client, "history"):
            await asyncio.sleep(0.02)
        running.cancel()
        while "cancelled" not in await text(client, "run_code", code="await history()"):
            await asyncio.sleep(0.02)


@pytest.mark.parametrize(
    ("flag", "name", "arguments", "expected"),
    [
        ("--code", "run_code", {"code": "print(await desk__history() == [])"}, "True"),
        ("--code", "search_tools", {"query": "refund"}, "desk__refund"),
        ("--search", "search_tools", {"query": "refund"}, "desk__refund"),
    ],
)
async def test_the_first_call_waits_for_a_server_that_is_starting(tmp_path, flag, name, arguments, expected):
    config = tmp_path / "mcp.json"
    server = {"command": FERRULE[0], "args": [*FERRULE[1:], "serve", DESK]}
    config.write_text(json.dumps({"mcpServers": {"desk": server}}))
    async with host("stdio", "legacy", str(config), flag) as client:
        assert expected in await text(client, name, **arguments)


@pytest.mark.parametrize("vendor", VENDORS, ids=repr)
async def test_a_provider_runs_a_script(connect, vendor):
    client = await connect()
    listed = json.dumps(vendor.module.tools(client.runtime))
    assert listed.count('"name": "run_code"') == listed.count('"name": "read_result"') == 1
    found, ran = await vendor.turn(
        client.session, ("search_tools", {"query": "order"}), ("run_code", {"code": "await get_order(id=2)"})
    )
    assert "get_order" in found.text and "5.0" in ran.text


def test_a_scripts_calls_get_everything_from_the_client_that_a_direct_call_does():
    members = {name for name in vars(ClientCallbacks) if not name.startswith("_")}
    forwarded = {*vars(ScriptClient), *vars(ScriptClient(ClientCallbacks(), None))}
    assert members - forwarded == {"reads_resources", "has_approver"}


def test_the_three_tools_can_be_exported():
    exported = json.loads(ferrule("export", "anthropic", DESK, "--code").stdout)
    assert [tool["name"] for tool in exported] == ["search_tools", "run_code", "read_result"]


TWO_REFUNDS = [[("run_code", {"code": "await ship(id=0)\n[await refund(id=n) for n in (1, 2)]"})]]


@pytest.mark.parametrize("driver", [PydanticAi, LangChain])
async def test_a_framework_pauses_at_each_approval_in_a_script(connect, office, tmp_path, driver):
    run = driver((await connect()).session, TWO_REFUNDS, tmp_path)
    paused = await run.resume(await run.start(), yes=True)
    assert paused.waiting and office.done == [("ship", 0), ("refund", 1)]
    done = await run.resume(paused, yes=True)
    assert "refunded 2" in done.texts["c0_0"]
    assert office.done == [("ship", 0), ("refund", 1), ("refund", 2)]


async def test_a_framework_that_cannot_pause_inside_a_call_says_how_to_approve(connect, office, tmp_path):
    client = await connect()
    stopped = await OpenAiAgents(client.session, TWO_REFUNDS, tmp_path).start()
    id = re.search(r"ferrule approve (\w+)", stopped.texts["c0_0"])[1]
    await client.runtime.answer(id, "tool")
    done = await OpenAiAgents(client.session, TWO_REFUNDS, tmp_path).start()
    assert "refunded 2" in done.texts["c0_0"]
    assert office.done == [("ship", 0), ("refund", 1), ("refund", 2)]
