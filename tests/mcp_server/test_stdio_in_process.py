"""The stdio transport, driven in this process."""

import asyncio
import gc
import json
import weakref
from unittest.mock import Mock

import pytest
from support import meta

from ferrule import Runtime, Skill
from ferrule.mcp.server import stdio
from ferrule.mcp.server.server import Server

skill = Skill("waits")


@skill.tool(read_only=True)
async def nap(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "rested"


@pytest.fixture
async def reader():
    async with Runtime(skill) as runtime:
        reader = stdio._Reader(Server(runtime))
        reader.transport = Mock(**{"is_closing.return_value": False})
        reader.connection_made(reader.transport)
        reader.writer.connection_made(reader.transport)
        yield reader
        reader._connection.close()
        await asyncio.sleep(0)


def send(reader, id, method, **params):
    message = {"jsonrpc": "2.0", "id": id, "method": method, "params": params | {"_meta": meta()}}
    reader.data_received(json.dumps(message).encode() + b"\n")


async def wait_until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def test_an_open_subscription_does_not_hold_back_a_response(reader, monkeypatch):
    monkeypatch.setattr(stdio, "FLUSH_SECONDS", 3600)
    send(reader, 1, "subscriptions/listen", notifications={"toolsListChanged": True})
    await wait_until(lambda: reader.transport.write.called)
    send(reader, 2, "tools/call", name="nap", arguments={"seconds": 0.01})
    await wait_until(lambda: b"rested" in reader.transport.write.call_args.args[0])
    assert list(reader._connection.running) == [1]


async def test_a_user_with_no_home_folder_is_served(reader, monkeypatch):
    for name in ("HOME", "XDG_STATE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", Mock(side_effect=KeyError))
    send(reader, 1, "tools/call", name="nap", arguments={"seconds": 0})
    await wait_until(lambda: reader.transport.write.called)
    assert b"rested" in reader.transport.write.call_args.args[0]


async def test_a_cancelled_request_is_freed_without_the_collector(reader):
    gc.disable()
    try:
        send(reader, 1, "tools/call", name="nap", arguments={"seconds": 3600})
        await asyncio.sleep(0.01)
        request = weakref.ref(reader._connection.running[1])
        request().cancel()
        await wait_until(lambda: request() is None)
    finally:
        gc.enable()
    assert not reader._connection.running
