import asyncio
import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager

import httpx2
import psutil
import pytest
import uvicorn
from mcp_server.web import call, post, text
from starlette.applications import Starlette
from starlette.routing import Mount
from support import FIXTURES, LEGACY, ferrule, serving, until

import ferrule as api
from ferrule import Caller, Context, SetupError, Skill, Tokens, ask
from ferrule.mcp.server import suspended
from ferrule.mcp.server.http import admission, exchange, legacy_endpoint, legacy_sessions

UNRULY = FIXTURES / "unruly.py"
ASKS = {"elicitation": {}}
HELLO = {"protocolVersion": LEGACY, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


@pytest.fixture(scope="module")
def shared():
    with serving(UNRULY, "--token", "ann:first-token", "--token", "bo:second-token") as server:
        yield server


@pytest.fixture
def ann(shared):
    with httpx2.Client(
        base_url=shared.url.removesuffix("/mcp"), headers={"Authorization": "Bearer first-token"}
    ) as client:
        yield client


BO = {"Authorization": "Bearer second-token"}


def legacy(client, method, session=None, headers=None, **params):
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return client.post(
        "/mcp", json=message, headers=({"Mcp-Session-Id": session} if session else {}) | (headers or {})
    )


@asynccontextmanager
async def in_memory(skill, base_url="http://localhost", **options):
    app = api.asgi(skill, **options)
    async with (
        app.lifespan(),
        httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url=base_url) as client,
    ):
        yield client


def test_json_unless_something_streams(ann):
    assert call(ann, "nap", {"seconds": 0.01}).headers["content-type"] == "application/json"
    streamed = call(ann, "nap", {"seconds": 0.01}, meta={"progressToken": "p"})
    assert streamed.headers["content-type"] == "text/event-stream"
    events = [json.loads(line[5:]) for line in streamed.text.splitlines() if line.startswith("data:")]
    assert [event.get("method") for event in events] == ["notifications/progress", None]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Content-Type": "text/plain"}, 415),
        ({"Accept": "text/html"}, 406),
        ({"Origin": "https://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Mcp-Name": "delete"}, 400),
        ({"MCP-Protocol-Version": LEGACY}, 400),
        ({"Authorization": "Bearer wrong"}, 401),
        ({"Authorization": "Basic first-token"}, 401),
    ],
)
def test_bad_headers(ann, headers, status):
    response = call(ann, "add", {"a": 1}, headers=headers)
    assert response.status_code == status
    assert response.json()["error"]["message"]


def test_bad_bodies(ann):
    headers = {"Content-Type": "application/json"}
    assert ann.post("/mcp", content=b"{", headers=headers).json()["error"]["code"] == -32700
    with socket.create_connection((ann.base_url.host, ann.base_url.port)) as connection:
        head = "Host: localhost\r\nAuthorization: Bearer first-token\r\nContent-Type: application/json"
        connection.sendall(f"POST /mcp HTTP/1.1\r\n{head}\r\nContent-Length: {2**26}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert ann.get("/health", headers={"Authorization": ""}).json() == {"status": "ok"}


async def test_slow_and_endless_bodies(monkeypatch):
    async def slow():
        yield b"{"
        await asyncio.sleep(60)

    async def endless():
        while True:
            yield b" " * 2**20

    monkeypatch.setattr(exchange, "BODY_SECONDS", 0.05)
    async with in_memory(Skill("s")) as client:
        for body, status in [(slow(), 408), (endless(), 413)]:
            response = await client.post("/mcp", content=body, headers={"Content-Type": "application/json"})
            assert response.status_code == status


async def test_without_auth_only_loopback_is_served():
    assert ferrule("serve", UNRULY, "--http", "0.0.0.0:0").returncode == 2
    with pytest.raises(SetupError, match="only with auth"):
        api.asgi(Skill("shell", needs_token=True))
    async with in_memory(Skill("s")) as client:
        assert (await post(client, "tools/list", headers={"Host": "evil.example"})).status_code == 403
        assert (
            await post(client, "tools/list", headers={"Origin": "http://localhost:3000"})
        ).status_code == 200
    # The transport is in memory: the address is only what the app is told.
    async with in_memory(Skill("s"), "http://192.0.2.1") as client:
        assert "needs auth" in (await post(client, "tools/list", headers={"Host": "localhost"})).text


async def test_a_listed_origin_can_call_from_a_browser():
    async with in_memory(Skill("s"), auth=Tokens("first-token"), origins=["https://app.example"]) as client:
        page = {"Origin": "https://app.example", "Access-Control-Request-Headers": "authorization"}
        assert (await client.options("/mcp", headers=page)).headers[
            "access-control-allow-headers"
        ] == "authorization"
        refused = await post(client, "tools/list", headers=page)
        assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (
            401,
            "https://app.example",
        )
        assert (await client.options("/mcp", headers={"Origin": "https://evil.example"})).status_code == 403


def test_request_state_is_sealed_bound_and_good_once(ann):
    asked = call(ann, "delete", {"title": "once"}, ASKS).json()["result"]
    state, answers = asked["requestState"], {key: {"action": "accept"} for key in asked["inputRequests"]}

    def retry(title="once", state=state, **options):
        return call(
            ann, "delete", {"title": title}, ASKS, requestState=state, inputResponses=answers, **options
        )

    for refused in (retry(state=f"x{state}"), retry(title="other"), retry(headers=BO)):
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, -32602)
    assert retry(state=None).status_code == 400
    ahead = call(ann, "delete", {"title": "once"}, ASKS, inputResponses=answers).json()["result"]
    assert ahead["resultType"] == "input_required"
    assert text(retry()) == "deleted"
    assert "has been used" in retry().text
    assert text(call(ann, "history")).count("deleted once") == 1


async def test_suspended_calls_are_capped_and_expire(monkeypatch):
    skill, ended = Skill("s"), asyncio.Event()

    @skill.tool
    async def question(ctx: Context):
        try:
            return await ctx.ask("Name?")
        except asyncio.CancelledError:
            ended.set()
            raise

    monkeypatch.setattr(suspended, "MAX_PER_CALLER", 1)
    async with in_memory(skill) as client:
        with monkeypatch.context() as briefly:
            briefly.setattr(suspended, "QUESTION_SECONDS", 0.05)
            state = (await call(client, "question", {}, ASKS)).json()["result"]["requestState"]
        await ended.wait()
        assert "expired" in (await call(client, "question", {}, ASKS, requestState=state)).text
        assert "requestState" in (await call(client, "question", {}, ASKS)).json()["result"]
        assert "already waiting" in text(await call(client, "question", {}, ASKS))


async def test_callers_and_conversations_are_kept_apart():
    skill = Skill("s")
    skill.tool(lambda: "x" * 60_000, name="fetch", read_only=True, untrusted=True)
    skill.tool(lambda: "written", name="write")
    skill.tool(lambda: "ran", name="guarded", read_only=True, permission=lambda *_: ask("why"))
    async with in_memory(skill, auth=Tokens({"first-token": "ann", "second-token": "bo"})) as client:
        client.headers["Authorization"] = "Bearer first-token"
        uri = (await call(client, "fetch")).json()["result"]["content"][1]["uri"]
        assert "needs approval" in text(await call(client, "write"))
        assert text(await call(client, "write", headers=BO)) == "written"
        assert text(await call(client, "write", meta={"ferrule/conversation": "next"})) == "written"
        assert "result" in (await post(client, "resources/read", uri=uri)).json()
        assert "error" in (await post(client, "resources/read", uri=uri, headers=BO)).json()
        asked = (await call(client, "guarded", {}, ASKS)).json()["result"]
        answers = {
            key: {"action": "accept", "content": {"allow": "conversation"}} for key in asked["inputRequests"]
        }
        await call(client, "guarded", {}, ASKS, requestState=asked["requestState"], inputResponses=answers)
        assert text(await call(client, "guarded")) == "ran"
        assert "needs approval" in text(await call(client, "guarded", headers=BO))


async def test_legacy_sessions_are_owned_capped_and_expire(monkeypatch):
    monkeypatch.setattr(legacy_sessions, "MAX_SESSIONS", 2)
    async with in_memory(Skill("s"), auth=Tokens(["first-token", "second-token"])) as client:
        client.headers["Authorization"] = "Bearer first-token"
        ids = [(await legacy(client, "initialize", **HELLO)).headers["mcp-session-id"] for _ in range(3)]
        assert [(await legacy(client, "ping", id)).status_code for id in ids] == [404, 200, 200]
        assert (await legacy(client, "ping", ids[2], BO)).status_code == 404
        bos = (await legacy(client, "initialize", None, BO, **HELLO)).headers["mcp-session-id"]
        for _ in range(3):
            ids[2] = (await legacy(client, "initialize", **HELLO)).headers["mcp-session-id"]
        assert (await legacy(client, "ping", bos, BO)).status_code == 200
        monkeypatch.setattr(legacy_sessions, "IDLE_SECONDS", 0)
        assert (await legacy(client, "ping", ids[2])).status_code == 404


async def test_the_taint_of_an_ended_legacy_session_passes_to_the_next(monkeypatch):
    skill = Skill("s")
    skill.tool(lambda: "text", name="fetch", untrusted=True)
    skill.tool(lambda: "written", name="write")

    async def write_in_a_new_session(headers=None):
        new = (await legacy(client, "initialize", None, headers, **HELLO)).headers["mcp-session-id"]
        return text(await legacy(client, "tools/call", new, headers, name="write"))

    async with in_memory(skill, auth=Tokens(["first-token", "second-token"])) as client:
        client.headers["Authorization"] = "Bearer first-token"
        session = (await legacy(client, "initialize", **HELLO)).headers["mcp-session-id"]
        await legacy(client, "tools/call", session, name="fetch")
        assert await write_in_a_new_session() == "written"
        with monkeypatch.context() as pause:
            pause.setattr(legacy_sessions, "IDLE_SECONDS", 0)
            assert (await legacy(client, "ping", session)).status_code == 404
        assert "after untrusted input from s (fetch)" in await write_in_a_new_session()
        assert await write_in_a_new_session(BO) == "written"
        monkeypatch.setattr(legacy_endpoint, "INHERIT_SECONDS", 0)
        assert await write_in_a_new_session() == "written"


@pytest.mark.slow
async def test_a_legacy_answer_counts_only_if_its_caller_has_the_same_roles():
    skill = Skill("s")
    skill.tool(lambda: "deployed", name="deploy", permission=lambda *_: ask("why"))
    tokens = {"first-token": Caller("ann", claims={"roles": ["dev"]}), "second-token": Caller("ann")}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = uvicorn.Config(api.asgi(skill, auth=Tokens(tokens)), ws="none", log_config=None)
        server = uvicorn.Server(config)
        serving_task = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"

        async def deploy(answering_token):
            async with httpx2.AsyncClient(base_url=url, timeout=30) as client:
                client.headers["Authorization"] = "Bearer first-token"
                hello = await legacy(client, "initialize", **HELLO | {"capabilities": ASKS})
                client.headers["Mcp-Session-Id"] = hello.headers["mcp-session-id"]
                request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "deploy"}}
                async with client.stream("POST", "/mcp", json=request) as response:
                    lines = response.aiter_lines()
                    events = (json.loads(line[5:]) async for line in lines if line.startswith("data:"))
                    question = await anext(events)
                    answer = {"jsonrpc": "2.0", "id": question["id"], "result": {"action": "accept"}}
                    headers = {"Authorization": f"Bearer {answering_token}"}
                    await client.post("/mcp", json=answer, headers=headers)
                    [last] = [event async for event in events]
                    return last["result"]["content"][0]["text"]

        try:
            assert await deploy("first-token") == "deployed"
            assert "needs approval" in await deploy("second-token")
        finally:
            server.should_exit = True
            await serving_task


async def test_a_batch_runs_only_in_the_revision_that_has_batches():
    skill = Skill("s")
    skill.tool(lambda: "ran", name="work")
    notice = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    calls = [
        {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": "work"}} for id in (1, 2)
    ]
    async with in_memory(skill) as client:

        async def post_batch(version, batch):
            hello = await legacy(client, "initialize", **HELLO | {"protocolVersion": version})
            return await client.post(
                "/mcp", json=batch, headers={"Mcp-Session-Id": hello.headers["mcp-session-id"]}
            )

        responses = (await post_batch("2025-03-26", [notice, *calls])).json()
        assert {item["id"]: item["result"]["content"][0]["text"] for item in responses} == {
            1: "ran",
            2: "ran",
        }
        assert (await post_batch("2025-03-26", [notice])).status_code == 202
        for refused in (await post_batch(LEGACY, calls), await client.post("/mcp", json=calls)):
            assert refused.status_code == 400
            assert [(item["id"], item["error"]["code"]) for item in refused.json()] == [
                (1, -32600),
                (2, -32600),
            ]
        assert "ferrule_running_requests 0.0" in (await client.get("/metrics")).text


@contextmanager
def restarting(port, *words, **options):
    """Yield a client of a new server. A server that is a single process is killed afterwards."""
    with (
        serving(UNRULY, *words, port=port, **options) as server,
        httpx2.Client(base_url=server.url.removesuffix("/mcp")) as client,
    ):
        yield client
        if not words:
            server.kill()


@pytest.mark.slow
def test_a_restart_does_not_forget_the_taint():
    def join(client, conversation):
        return text(call(client, "join", {"words": ["a"]}, meta={"ferrule/conversation": conversation}))

    with restarting(0) as client:
        port = client.base_url.port
        post(client, "resources/read", uri="web://page", meta={"ferrule/conversation": "one"})
        session = legacy(client, "initialize", **HELLO).headers["mcp-session-id"]
        legacy(client, "resources/read", session, uri="web://page")
    with restarting(port) as client:
        assert "after untrusted input" in join(client, "one")
        assert join(client, "two") == "a"
        assert legacy(client, "ping", session).status_code == 404
        session = legacy(client, "initialize", **HELLO).headers["mcp-session-id"]
        refused = legacy(client, "tools/call", session, name="join", arguments={"words": []})
        assert "after untrusted input" in text(refused)
        with restarting(0) as other_server:
            assert join(other_server, "one") == "a"


@pytest.mark.parametrize("before", [(), ("--workers", "2")])
@pytest.mark.slow
def test_taint_outlasts_a_change_of_sources_and_workers(before):
    with restarting(0, *before) as client:
        port = client.base_url.port
        post(client, "resources/read", uri="web://page")
    with restarting(port, "memory", *(() if before else ("--workers", "2"))) as client:
        assert "after untrusted input" in text(call(client, "join", {"words": []}))


async def test_a_list_of_tokens_has_one_reading():
    tokens = Tokens.from_text("Ann Lee:first-token, bo: second-token\n")
    assert [(await tokens.identify(token)).id for token in ("first-token", "second-token")] == [
        "Ann Lee",
        "bo",
    ]
    with pytest.raises(exchange.HttpError):
        await tokens.identify("Ann")
    for unclear in ("ann:first-token bo:second-token", "first-token second-token"):
        with pytest.raises(api.SetupError, match="commas"):
            Tokens.from_text(unclear)


def test_a_server_that_cannot_store_taint_withholds_a_result_that_would_taint():
    with restarting(0, env=os.environ | {"XDG_STATE_HOME": os.devnull}) as client:
        assert "withheld" in post(client, "resources/read", uri="web://page").json()["error"]["message"]
        assert text(call(client, "join", {"words": ["a"]})) == "a"


def test_changes_reach_a_legacy_stream(ann):
    session = legacy(ann, "initialize", **HELLO).headers["mcp-session-id"]
    legacy(ann, "resources/subscribe", session, uri="notes://plan")
    with ann.stream("GET", "/mcp", headers={"Mcp-Session-Id": session}) as stream:
        call(ann, "grow")
        events = (json.loads(line[5:])["method"] for line in stream.iter_lines() if line.startswith("data:"))
        assert [next(events), next(events)] == [
            "notifications/tools/list_changed",
            "notifications/resources/updated",
        ]


def test_a_disconnect_cancels_the_call(ann):
    with pytest.raises(httpx2.ReadTimeout):
        call(ann, "nap", {"seconds": 60}, timeout=0.5)
    until(lambda: "cancelled" in text(call(ann, "history")))


@pytest.mark.slow
def test_a_stop_finishes_running_calls_and_ends_streams():
    with (
        serving(UNRULY) as server,
        httpx2.Client(base_url=server.url.removesuffix("/mcp")) as client,
        ThreadPoolExecutor() as pool,
    ):
        listening = pool.submit(post, client, "subscriptions/listen", notifications={})
        until(lambda: "ferrule_running_requests 1.0" in client.get("/metrics").text)
        napping = pool.submit(call, client, "nap", {"seconds": 3})
        until(lambda: "ferrule_running_requests 2.0" in client.get("/metrics").text)
        server.send_signal(signal.SIGTERM)
        assert text(napping.result()) == "rested"
        assert '"resultType":"complete"' in listening.result().text
        assert server.wait(10) == 0


@pytest.mark.slow
def test_a_sigterm_while_the_skills_open_stops_the_server(tmp_path):
    source = tmp_path / "stopped.py"
    source.write_text(
        "import ferrule, os, signal\n"
        "skill = ferrule.Skill('stopped')\n"
        "@skill.lifespan\n"
        "def opening():\n"
        "    os.kill(os.getpid(), signal.SIGTERM)\n"
        "    yield\n"
        "    print('closed')\n"
    )
    run = ferrule("serve", source, "--http", "0", "--require", "* by role:staff")
    assert (run.returncode, run.stdout) == (0, "closed\n")
    assert "nobody can log in" in run.stderr


@pytest.mark.parametrize(("prefix", "path"), [("/mcp", "/mcp/"), ("/tools", "/tools/mcp")])
def test_it_mounts_in_starlette(prefix, path):
    skill = Skill("s")
    skill.tool(lambda: "mounted", name="hello")
    server = uvicorn.Server(
        uvicorn.Config(Starlette(routes=[Mount(prefix, api.asgi(skill))]), ws="none", log_config=None)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with httpx2.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}") as client:
                assert text(call(client, "hello", path=path)) == "mounted"
        finally:
            server.should_exit = True
            thread.join()


async def test_a_caller_has_a_share_of_the_running_requests(monkeypatch):
    skill, started, release = Skill("s"), asyncio.Event(), asyncio.Event()

    @skill.tool
    async def hold(text: str = "", wait: bool = False) -> str:
        started.set()
        if wait:
            await release.wait()
        return "done"

    monkeypatch.setattr(admission, "MAX_BYTES_PER_CALLER", 150_000)
    large = {"text": "x" * 100_000}
    async with in_memory(skill, auth=Tokens(["first-token", "second-token"])) as client:
        client.headers["Authorization"] = "Bearer first-token"
        held = asyncio.create_task(call(client, "hold", large | {"wait": True}))
        await started.wait()
        assert (await call(client, "hold", large)).status_code == 429
        assert text(await call(client, "hold")) == "done"
        monkeypatch.setattr(admission, "MAX_REQUESTS_PER_CALLER", 1)
        assert (await call(client, "hold")).status_code == 429
        assert text(await call(client, "hold", large, headers=BO)) == "done"
        release.set()
        await held
        assert text(await call(client, "hold", large)) == "done"


@pytest.mark.slow
def test_a_connection_that_sends_no_request_or_reads_no_answer_is_closed(tmp_path):
    source = tmp_path / "impatient.py"
    source.write_text(
        "import ferrule, ferrule.mcp.server.http.uvicorn_server as http\n"
        "http.REQUEST_SECONDS = http.UNREAD_SECONDS = 0.5\n"
        "skill = ferrule.Skill('impatient')\n"
        "skill.resource('data://big', name='large')(lambda: 'x' * 30_000_000)\n"
    )
    health = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with serving(source, UNRULY) as server, httpx2.Client(base_url=server.url.removesuffix("/mcp")) as client:
        address = client.base_url.host, client.base_url.port
        for sent_before in (b"", health):
            with socket.create_connection(address, timeout=20) as connection:
                connection.sendall(sent_before)
                assert not sent_before or connection.recv(1000).startswith(b"HTTP/1.1 200")
                connection.sendall(b"POST /mcp HTTP/1.1\r\n")
                assert connection.recv(1000) == b""
        assert text(call(client, "nap", {"seconds": 1.5})) == "rested"
        session = legacy(client, "initialize", **HELLO).headers["mcp-session-id"]
        read = {"jsonrpc": "2.0", "id": 1, "method": "resources/read", "params": {"uri": "data://big"}}
        with client.stream("POST", "/mcp", json=read, headers={"Mcp-Session-Id": session}) as unread:
            ours = unread.extensions["network_stream"].get_extra_info("client_addr")
            until(lambda: ours not in [item.raddr for item in psutil.Process(server.pid).net_connections()])
            with pytest.raises(httpx2.TransportError):
                unread.read()
