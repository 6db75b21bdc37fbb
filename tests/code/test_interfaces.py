"""Code mode through the official MCP client, the providers and the command line."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters, types
from providers.vendors import VENDORS
from support import FERRULE, ferrule, serving

DESK = str(Path(__file__).with_name("desk.py"))
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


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
        ("--code", "run_code", {"code": "await desk__history()"}, '{"result":[]}'),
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
    assert "run_code" in json.dumps(vendor.module.tools(client.runtime))
    found, ran = await vendor.turn(
        client.session, ("search_tools", {"query": "order"}), ("run_code", {"code": "await get_order(id=2)"})
    )
    assert "get_order" in found.text and "5.0" in ran.text


def test_the_three_tools_can_be_exported():
    exported = json.loads(ferrule("export", "anthropic", DESK, "--code").stdout)
    assert [tool["name"] for tool in exported] == ["search_tools", "run_code", "read_result"]
