"""The official client, used as LangChain uses it: with a new session or process for each call."""

import os
import sys

import pytest
from mcp import Client, StdioServerParameters
from mcp.types import Implementation
from support import FIXTURES, serving

UNRULY = FIXTURES / "unruly.py"


@pytest.fixture(params=["stdio", "http"])
def connect(request):
    def to(server):
        return lambda name: Client(server, mode="legacy", client_info=Implementation(name=name, version="1"))

    if request.param == "stdio":
        words = ["-m", "ferrule", "serve", str(UNRULY)]
        yield to(StdioServerParameters(command=sys.executable, args=words, env=dict(os.environ)))
    else:
        with serving(UNRULY) as server:
            yield to(server.url)


@pytest.mark.slow
async def test_a_conversation_of_one_call_hands_its_taint_to_the_same_clients_next(connect):
    async def is_gated(name):
        async with connect(name) as client:
            return (await client.call_tool("join", {"words": []})).is_error

    async with connect("lasting") as client:
        await client.read_resource("web://page")
        await client.read_resource("web://page")
    async with connect("brief") as client:
        await client.read_resource("web://page")
    async with connect("brief") as client:
        await client.list_tools()
    assert [await is_gated(name) for name in ("brief", "brief", "lasting")] == [True, True, False]
