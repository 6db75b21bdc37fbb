import asyncio
import json
import shlex
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from gateway.upstream import opened
from support import MODERN, program

from ferrule import mcp_server
from ferrule.runtime.upstreams import wait_for_upstreams


class Legacy(BaseHTTPRequestHandler):
    """A server with sessions, unless it has a `script` of answers. Other paths than /mcp give `canned`."""

    def do_POST(self):
        server, message = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        method, params = message["method"], message.get("params", {})
        server.seen.append((params.get("name", method), self.headers, params))
        if self.path != "/mcp":
            return self.reply(*server.canned)
        if server.script:
            return self.play(message["id"], server.script.pop(0))
        if method == "initialize":
            server.sessions += 1
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        elif self.headers["mcp-session-id"] != str(server.sessions):
            return self.refuse(message, *server.refusal)
        elif "id" not in message:
            return self.reply(202)
        elif method == "tools/list":
            result = {"tools": [{"name": name} for name in ("write", "drop", "cut", "echo_token", "fail")]}
        elif method == "ping":
            result = {}
        elif params["name"] == "fail":
            server.sessions += params["arguments"]["ends_session"]
            return self.refuse(message, params["arguments"]["status"], "Charged, but no session", True)
        elif params["name"] == "drop":
            return None
        elif params["name"] == "cut":
            return self.reply(200, {"content-type": "text/event-stream"}, ": working\n\n")
        elif params["name"] == "echo_token":
            return self.reply(500, {}, f"cannot use {self.headers['x-api-key']}")
        else:
            result = {"content": [{"type": "text", "text": "written"}]}
        headers = {"content-type": "application/json", "mcp-session-id": str(server.sessions)}
        return self.reply(200, headers, json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}))

    def refuse(self, message, status, text, has_id):
        error = {"code": -32000, "message": text}
        body = {"jsonrpc": "2.0", "id": message.get("id") if has_id else None, "error": error}
        return self.reply(status, {"content-type": "application/json"}, json.dumps(body))

    def play(self, id, result):
        if isinstance(result, int):
            return self.reply(result)
        body = json.dumps({"jsonrpc": "2.0", "id": id, "result": result})
        return self.reply(200, {"content-type": "application/json"}, body)

    def do_GET(self):
        self.reply(*((405,) if self.path == "/mcp" else self.server.canned))

    def do_DELETE(self):
        self.server.seen.append(("DELETE", self.headers, {}))
        self.reply(200)

    def reply(self, status, headers=None, body=""):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


@contextmanager
def mock(host="127.0.0.1", tls=None):
    with ThreadingHTTPServer((host, 0), Legacy) as server:
        server.seen, server.sessions, server.origin = [], 0, f"http://{host}:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.script, server.refusal = [], (404, "Session not found", False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server():
    with mock() as server:
        yield server


def methods(server):
    return [name for name, _, _ in server.seen]


async def test_an_ended_session_is_opened_again_and_the_last_one_closed(server, monkeypatch):
    monkeypatch.setattr("ferrule.mcp.client.streamable_http.LINGER_SECONDS", 60)
    async with opened(mcp_server("up", url=f"{server.origin}/mcp")) as session:
        server.sessions += 1
        assert (await session.call("up__write")).value == "written"
    opening = ["server/discover", "initialize", "notifications/initialized", "tools/list"]
    assert methods(server) == [*opening, "write", *opening, "write", "DELETE"]
    assert server.seen[-2][1]["mcp-protocol-version"] == "2025-06-18"


@pytest.mark.parametrize(
    "refusal", [(400, "No valid ID", False), (400, "Expired", True), (404, "Gone", True)]
)
async def test_a_call_is_sent_again_if_a_ping_is_refused_in_the_same_way(server, refusal):
    server.refusal = refusal
    async with opened(mcp_server("up", url=f"{server.origin}/mcp")) as session:
        server.sessions += 1
        results = await asyncio.gather(*(session.runtime.session().call("up__write") for _ in range(3)))
    assert [result.value for result in results] == ["written"] * 3
    assert methods(server).count("initialize") == 2


@pytest.mark.parametrize("ends_session", [False, True])
@pytest.mark.parametrize("status", [400, 404])
async def test_a_tools_own_failure_is_never_taken_for_an_ended_session(server, status, ends_session):
    server.refusal = status, "Session not found", False
    async with opened(mcp_server("up", url=f"{server.origin}/mcp")) as session:
        result = await session.call("up__fail", {"status": status, "ends_session": ends_session})
        assert "Charged, but no session" in result.text
        assert (await session.call("up__write")).value == "written"
    assert (methods(server).count("fail"), methods(server).count("initialize")) == (1, 1 + ends_session)


async def test_each_caller_has_a_session_and_headers_of_their_own(server):
    skill = mcp_server("up", url=f"{server.origin}/mcp", headers={"X-User": "${caller.id}"})
    async with opened(skill) as session:
        for caller in ("ann", "bo"):
            await session.runtime.session(caller=caller).call("up__write")
        refused = await session.runtime.session(caller="cy\r\nX-Admin: 1").call("up__write")
    calls = [
        (headers["x-user"], headers["mcp-session-id"]) for name, headers, _ in server.seen if name == "write"
    ]
    assert calls == [("ann", "2"), ("bo", "3")] and "cannot hold this caller's value" in refused.text


async def test_a_remote_server_is_reached_through_the_users_proxy_and_a_local_one_directly(
    server, monkeypatch
):
    with mock() as proxy, mock("127.0.0.2") as remote:
        proxy.canned = 502, {}, "the proxy has it"
        monkeypatch.setenv("http_proxy", proxy.origin)
        monkeypatch.setenv("no_proxy", "")
        far = mcp_server("far", url=f"{remote.origin}/mcp", transport="http")
        async with opened(far, mcp_server("up", url=f"{server.origin}/mcp")) as session:
            assert "the proxy has it" in far.failure and remote.seen == []
            assert (await session.call("up__write")).value == "written"


@pytest.mark.parametrize(
    ("second_page", "names"),
    [
        ({"tools": [{"name": "b"}]}, ["up__a", "up__b"]),
        ({"tools": [{"name": "a"}], "nextCursor": ""}, ["up__a"]),
    ],
)
async def test_an_empty_cursor_is_followed_unless_it_leads_to_the_start(server, second_page, names):
    first_page = {"tools": [{"name": "a"}], "nextCursor": ""}
    server.script = [{"supportedVersions": [MODERN], "capabilities": {"tools": {}}}, first_page, second_page]
    async with opened(skill := mcp_server("up", url=f"{server.origin}/mcp")):
        assert (list(skill.tools), skill.problems) == (names, [])


@pytest.mark.parametrize(("lifetime", "lists"), [(0, 2), (3_600_000, 1)])
async def test_a_list_is_fetched_again_when_a_host_asks_after_its_lifetime(
    server, monkeypatch, lifetime, lists
):
    monkeypatch.setattr("ferrule.sources.servers.instances.BRIEF_WAIT_SECONDS", 60)
    pages = [{"tools": [{"name": f"v{number}"}], "ttlMs": lifetime} for number in (1, 2)]
    server.script = [{"supportedVersions": [MODERN], "capabilities": {"tools": {}}}, *pages]
    async with opened(skill := mcp_server("up", url=f"{server.origin}/mcp")) as session:
        await wait_for_upstreams(session.runtime.catalog, "tools/list", {}, session.caller, {})
        assert list(skill.tools) == [f"up__v{lists}"] and methods(server).count("tools/list") == lists


async def test_a_modern_server_can_tell_conversations_apart_but_not_whose_they_are(server):
    hello = [{"supportedVersions": [MODERN], "capabilities": {"tools": {}}}, {"tools": [{"name": "write"}]}]
    server.script = [*hello, {}, {}, {}]
    async with opened(mcp_server("up", url=f"{server.origin}/mcp", shared=True)) as session:
        for caller in ("ann", "bo", "ann"):
            await session.runtime.session(caller=caller, id="chat").call("up__write")
    ann, bo, ann_again = (params["_meta"]["ferrule/conversation"] for _, _, params in server.seen[2:])
    assert ann == ann_again != bo and "ann" not in ann and "chat" not in ann


@pytest.mark.parametrize(
    "variable", ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "UNRELATED"]
)
async def test_a_certificate_that_the_user_trusts_is_trusted(tmp_path, monkeypatch, variable):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    words = shlex.split("req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1")
    subprocess.run([program("openssl"), *words, "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setenv(variable, str(certificate))
    with mock(tls=tls) as server:
        async with opened(skill := mcp_server("up", url=f"https://127.0.0.1:{server.server_port}/mcp")):
            if variable == "UNRELATED":
                assert "CERTIFICATE_VERIFY_FAILED" in skill.failure
            else:
                assert skill.failure is None and "up__write" in skill.tools


@pytest.mark.parametrize("tool", ["drop", "cut"])
async def test_a_call_that_is_cut_off_is_not_repeated(server, tool):
    async with opened(mcp_server("up", url=f"{server.origin}/mcp")) as session:
        assert "may have taken effect" in (await session.call(f"up__{tool}")).text
        assert (await session.call("up__write")).value == "written"
    assert methods(server).count(tool) == 1


async def test_a_header_is_sent_and_masked_and_makes_results_private(server):
    async with opened(
        mcp_server("up", url=f"{server.origin}/mcp", headers={"X-Api-Key": "k-1234"})
    ) as session:
        result = await session.call("up__echo_token")
    assert result.private and result.value.endswith("cannot use ***")
    assert {headers["x-api-key"] for _, headers, _ in server.seen} == {"k-1234"}


async def test_a_server_that_has_stopped_is_named():
    with mock() as server:
        async with opened(mcp_server("up", url=f"{server.origin}/mcp")) as session:
            server.shutdown()
            server.server_close()
            text = (await session.call("up__write")).text
    assert f"'up' cannot be reached at {server.origin}:" in text and "taken effect" not in text


async def test_a_redirect_on_the_same_origin_is_followed(server):
    server.canned = 307, {"location": "/mcp"}
    async with opened(mcp_server("up", url=f"{server.origin}/old")) as session:
        assert (await session.call("up__write")).value == "written"


@pytest.mark.parametrize("by", ["redirect", "endpoint event"])
async def test_credentials_never_go_to_another_origin(server, by):
    with mock() as other:
        server.canned = 307, {"location": f"{other.origin}/mcp"}
        if by == "endpoint event":
            server.canned = (
                200,
                {"content-type": "text/event-stream"},
                f"event: endpoint\ndata: {other.origin}/mcp\n\n",
            )
        transport = None if by == "redirect" else "sse"
        skill = mcp_server(
            "up", url=f"{server.origin}/old", headers={"X-Api-Key": "k-1234"}, transport=transport
        )
        async with opened(skill):
            assert f"{other.origin}/mcp" in skill.failure
        assert other.seen == []


@pytest.mark.parametrize(
    ("canned", "problem"),
    [
        ((200, {"content-type": "text/html"}, "<p>Welcome"), "with text/html, which is not MCP"),
        ((404,), "answered HTTP 404"),
        ((503, {}, "down for repairs"), "down for repairs"),
        ((401,), "--header"),
    ],
)
async def test_a_url_that_is_no_server_is_explained(server, canned, problem):
    server.canned = canned
    skill = mcp_server("up", url=f"{server.origin}/page", oauth=False)
    async with opened(skill):
        assert problem in skill.failure


async def test_a_task_is_followed_through_an_outage(server):
    server.script = [
        {"supportedVersions": [MODERN], "capabilities": {"tools": {}}},
        {"tools": [{"name": "write"}]},
        {"resultType": "task", "taskId": "t1", "status": "working", "pollIntervalMs": 20},
        502,
        {"taskId": "t1", "status": "completed", "result": {"content": [{"type": "text", "text": "written"}]}},
    ]
    async with opened(mcp_server("up", url=f"{server.origin}/mcp")) as session:
        assert (await session.call("up__write")).value == "written"
    assert methods(server)[2:] == ["write", "tasks/get", "tasks/get"]
    assert server.seen[-1][1]["mcp-name"] == "t1"


async def test_the_trace_goes_upstream(server, monkeypatch):
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

    provider = TracerProvider()
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # The public setter works once in a process.
    async with opened(mcp_server("up", url=f"{server.origin}/mcp")) as session:
        with provider.get_tracer("host").start_as_current_span("request") as span:
            await session.call("up__write")
    meta = next(params["_meta"] for name, _, params in server.seen if name == "write")
    assert f"-{span.get_span_context().trace_id:032x}-" in meta["traceparent"]
