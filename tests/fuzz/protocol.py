"""These targets parse what arrives on a connection: MCP messages, and requests to the sandbox's proxy."""

import asyncio
import json
import tomllib
from typing import Any

from fuzz.target import Unsuitable, as_json, target
from support import meta

import ferrule
from ferrule.mcp.protocol import messages as wire
from ferrule.mcp.server.connection import Connection
from ferrule.mcp.server.server import Server
from ferrule.system.sandbox.proxy import Proxy
from ferrule.system.sandbox.table import Host

skill = ferrule.Skill("fuzz")


@skill.tool(read_only=True)
async def echo(count: int = 1, rows: list[dict[str, float | None]] | None = None) -> int:
    return count


@skill.resource("notes://{title}{?page}")
async def note(title: str, page: int = 1) -> str:
    return title


@skill.prompt
async def greet(name: str) -> str:
    return name


class CheckedStream:
    """A CheckedStream checks that each message can be encoded, and that none is an internal error."""

    def __init__(self):
        self.headers = {}

    def send(self, message):
        wire.encode(message)

    def finish(self, response):
        sent = json.loads(wire.encode(response or {}))
        assert sent.get("error", {}).get("code") != wire.INTERNAL_ERROR, sent


def request(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"_meta": meta(), **params}}


@target(
    request("tools/call", name="echo", arguments={"count": "2", "rows": [{"a": None}]}, requestState="x"),
    request("tools/call", name="echo", arguments={"count": "2", "rows": '[{"a": 1}]'}),
    request("resources/read", uri="notes://a?page=2"),
    request("prompts/get", name="greet", arguments={"name": "a"}),
    request("tools/list", cursor="0"),
    request("subscriptions/listen", notifications={"resourceSubscriptions": ["a"]}),
    request("completion/complete", ref={"type": "ref/prompt", "name": "greet"}, argument={"name": "name"}),
    '{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2024-11-05"}}\n'
    '{"jsonrpc":"2.0","id":2,"method":"logging/setLevel","params":{"level":"info"}}',
    refusals=[wire.ProtocolError],
)
def messages(data, folder):
    async def answer():
        async with ferrule.Runtime(skill) as runtime:
            server, stream = Server(runtime), CheckedStream()
            connection = Connection(stream.send)
            for line in wire.Lines().feed(data + b"\n"):
                if server.receive(wire.decode(line), connection, runtime.session(), stream):
                    await asyncio.sleep(0)
            for running in list(connection.running.values()):
                await asyncio.wait([running.task], timeout=0.01)
                if running.task.done():
                    running.task.result()
            connection.close()

    asyncio.run(answer())


class Recorder:
    """A Recorder stands in for the writing half of a connection."""

    def __init__(self):
        self.written = b""

    def write(self, data):
        self.written += data


class OfflineProxy(Proxy):
    """An OfflineProxy records where it would connect, and what it would send there."""

    def __init__(self):
        super().__init__([])
        self.upstream = Recorder()

    async def _connect(self, host, *_):
        self.host = host
        return None, self.upstream


@target(
    "CONNECT example.com:443 HTTP/1.1\r\nHost: example.com\r\n\r\n",
    "POST http://localhost:81/a?b#c HTTP/1.1\r\nHost: other\r\nProxy-Connection: close\r\nA: b\r\n\r\nbody",
    "GET http://[::1]/ HTTP/1.0\r\n\r\n",
    refusals=[ValueError, asyncio.IncompleteReadError, asyncio.LimitOverrunError],
)
def proxy_requests(data, folder):
    proxy = OfflineProxy()

    async def read_head():
        reader = asyncio.StreamReader()
        reader.feed_data(data)
        reader.feed_eof()
        await proxy._open_request((reader, Recorder()))

    asyncio.run(read_head())
    # Servers also end a line at a bare LF, and must see no Host header but that of the checked host.
    lines = proxy.upstream.written.decode("latin-1").lower().split("\n")
    hosts = [line.removeprefix("host:").strip() for line in lines if line.startswith("host:")]
    assert len(hosts) <= 1
    for host in hosts:
        assert Host.parse(host).name == proxy.host.name


@target(
    {"read": ["docs", "~/a b"], "write": ["out"], "hosts": ["*.example.com", "localhost:5432", "[::1]:80"]},
)
def sandbox_tables(data, folder):
    try:
        sandbox = ferrule.Sandbox.of(as_json(data, dict[str, Any]))
    except ValueError:
        raise Unsuitable from None
    sandbox.describe()
    for host in sandbox.listed_hosts():
        assert Host.parse(str(host)) == host
    suggested_line = sandbox.blocked_note("hosts", []).partition("the user can write: ")[2]
    assert ferrule.Sandbox.of(tomllib.loads(suggested_line)["sandbox"]) == sandbox
