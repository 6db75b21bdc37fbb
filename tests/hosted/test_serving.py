"""Serving from async code, and a hosted server that joins a server which already runs."""

import asyncio
import re

import pytest
from fastmcp import Client, FastMCP
from fastmcp.client.transports import StreamableHttpTransport
from fastmcp.server.auth import StaticTokenVerifier
from hosted import shop

import ferrule


async def test_a_late_server_keeps_its_guards_and_cancelling_stops_serving(capsys):
    runtime = ferrule.Runtime(ferrule.Skill("empty"))
    serving = asyncio.create_task(ferrule.serve_async(runtime, http=0))
    while not (announced := re.search(r"Serving (\S+)", capsys.readouterr().err)):
        assert not serving.done(), serving.result()
        await asyncio.sleep(0.02)
    with pytest.raises(ferrule.SetupError, match="auth of its own"):
        await runtime.add(FastMCP("locked", auth=StaticTokenVerifier({})))
    await runtime.add(shop.mcp)
    async with Client(StreamableHttpTransport(announced[1], headers={"X-Table": "7"})) as client:
        assert (await client.call_tool("table")).data == "7"
        assert "till" not in [tool.name for tool in await client.list_tools()]
    serving.cancel()
    await asyncio.wait([serving])
    assert serving.cancelled() and not runtime.is_open


async def test_the_blocking_serve_names_the_async_one():
    with pytest.raises(ferrule.SetupError, match="serve_async"):
        ferrule.serve(ferrule.Skill("empty"), http=0)
