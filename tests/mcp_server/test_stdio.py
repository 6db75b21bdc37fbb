import json
import os
import socket
import subprocess
import sys
import threading
import time

import psutil
import pytest
from support import FERRULE, FIXTURES, LEGACY, MODERN, Wire, is_gone, spec, until

UNRULY = FIXTURES / "unruly.py"
SERVE = [*FERRULE, "serve", str(UNRULY)]


@pytest.fixture
def wire():
    with Wire(*SERVE) as wire:
        yield wire


@pytest.mark.parametrize("version", [MODERN, LEGACY])
def test_everything_sent_fits_the_schema(version):
    level = {"io.modelcontextprotocol/logLevel": "info"} if version == MODERN else {}
    calls = {
        "add": {"a": 1},
        "media": {},
        "big": {"size": 60_000},
        "leave": {},
        "nap": {"seconds": 0},
        "grow": {},
    }
    with Wire(*SERVE, version=version) as wire:
        answers = [
            ("DiscoverResult", wire.ask("server/discover"))
            if version == MODERN
            else ("InitializeResult", wire.hello),
            ("ListToolsResult", wire.ask("tools/list")),
            ("ListResourcesResult", wire.ask("resources/list")),
            ("ListResourceTemplatesResult", wire.ask("resources/templates/list")),
            ("ListPromptsResult", wire.ask("prompts/list")),
            ("ReadResourceResult", wire.ask("resources/read", uri="data://logo")),
            ("GetPromptResult", wire.ask("prompts/get", name="review", arguments={"tone": "kind"})),
        ]
        for name, arguments in calls.items():
            answer = wire.ask(
                "tools/call", name=name, arguments=arguments, _meta={"progressToken": 1, **level}
            )
            answers.append(("CallToolResult", answer))
        spec(version, "JSONRPCErrorResponse").validate(wire.ask("tools/call", name="missing"))
    for name, answer in answers:
        spec(version, "JSONRPCResultResponse").validate(answer)
        spec(version, name).validate(answer["result"])
    assert {"notifications/progress", "notifications/message"} <= {note["method"] for note in wire.notes}
    for note in wire.notes:
        spec(version, "ServerNotification").validate(note)


def test_an_old_client_gets_only_content_that_it_knows():
    with Wire(*SERVE, version="2024-11-05") as wire:
        assert [part["type"] for part in wire.call("media")["content"]] == ["text", "image", "text"]
        assert {part["type"] for part in wire.call("big", size=60_000)["content"]} == {"text"}


@pytest.mark.parametrize("command", [SERVE, [sys.executable, UNRULY]], ids=["command", "script"])
def test_nothing_else_touches_the_stream(command, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with (tmp_path / "log").open("w") as log, Wire(*command, stderr=log, env=environment) as wire:
        wire.start("tools/call", name="noisy")
        assert wire.call("join", words=["a", "b"])["content"][0]["text"] == "a+b"
    assert wire.notes[0]["result"]["content"][0]["text"] == "quiet"
    for line in ("printed at import", "printed by a tool", "written to the descriptor", "a child read \n"):
        assert line in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("line", "code", "id", "words"),
    [
        (b"{broken", -32700, None, "Parse error"),
        (b'{"jsonrpc":"2.0","id":1,"method":"\xff"}', -32700, 1, "Parse error"),
        (b"[]", -32600, None, "1 to 100 messages"),
        (b'{"jsonrpc":"2.0","id":7,"method":"x","params":3}', -32600, 7, "params"),
        (b'{"jsonrpc":"2.0","id":7}', -32600, 7, "no method"),
        (b'{"jsonrpc":"2.0","id":7,"method":"tools/list"}', -32602, 7, "initialize"),
        (
            b'{"jsonrpc":"2.0","id":7,"method":"x","params":{"a":%b}}' % (b"[" * 200 + b"]" * 200),
            -32600,
            7,
            "128",
        ),
        (b'{"jsonrpc":"2.0","id":7,"method":"x","params":{"a":%b' % (b"[" * 10**6), -32600, 7, "128"),
        (b'{"jsonrpc":"2.0","id":7,"method":"x","params":{"a":"%b"}}' % (b"x" * 2**25), -32600, 7, "32 MiB"),
    ],
    ids=range(9),
)
def test_a_bad_message_gets_an_error_and_the_server_goes_on(wire, line, code, id, words):
    wire.write(line)
    answer = wire.read()
    assert (answer["error"]["code"], answer.get("id")) == (code, id)
    assert words in answer["error"]["message"]
    assert wire.call("add", a=1)["structuredContent"] == {"result": 2}


def test_each_request_of_a_batch_gets_a_response():
    with Wire(*SERVE, version="2025-03-26") as wire:
        batch = [
            wire.message("tools/call", name="nap", arguments={"seconds": 0.01}),
            {"jsonrpc": "2.0", "method": "notifications/initialized"},
            wire.message("tools/call", name="join", arguments={"words": ["a", "\ud83d"]}),
            wire.message("initialize", protocolVersion=LEGACY),
            wire.message("tools/call", name="add", _meta={"ferrule/conversation": "other"}),
            {"jsonrpc": "2.0", "id": "no method"},
            [],
        ]
        wire.write(batch)
        while isinstance(reply := wire.read(), dict):
            assert reply["method"] == "notifications/message"
        responses = {response.get("id"): response for response in reply}
        assert [responses.pop(id)["result"]["content"][0]["text"] for id in (2, 3)] == ["rested", "a+\ufffd"]
        errors = {id: response["error"]["code"] for id, response in responses.items()}
        assert errors == dict.fromkeys([4, 5, "no method", None], -32600)
        wire.write(batch[1:2])
        assert wire.ask("ping")["result"] == {}
        assert wire.notes == []


def test_a_batch_in_another_revision_is_refused_by_its_ids(wire):
    wire.write([wire.message("tools/call", name="add", arguments={"a": 1}) for _ in range(2)])
    assert [(response["id"], response["error"]["code"]) for response in wire.read()] == [
        (1, -32600),
        (2, -32600),
    ]


def test_the_server_outlives_sys_exit(wire):
    for in_task in (False, True):
        assert wire.call("leave", in_task=in_task)["content"][0]["text"] == "leave failed: SystemExit: 2"
    assert "Did you mean 'add'?" in wire.ask("tools/call", name="ad")["error"]["message"]


def test_fifty_hung_and_cancelled_threads_block_nothing(wire):
    for _ in range(50):
        number = wire.start("tools/call", name="hang", _meta={"progressToken": 1})
        assert wire.read()["method"] == "notifications/progress"
        wire.write({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": number}})
    assert wire.call("join", words=["alive"])["content"][0]["text"] == "alive"
    assert wire.notes == []


@pytest.mark.slow
def test_closing_stdin_ends_the_server_and_its_children(wire):
    wire.start("tools/call", name="hang", arguments={"child": True}, _meta={"progressToken": 1})
    child = psutil.Process(wire.read()["params"]["progress"])
    wire.process.stdin.close()
    assert wire.process.wait(10) == 0
    until(lambda: is_gone(child.pid))


def test_simultaneous_changes_to_one_file_all_land(wire, tmp_path):
    (tmp_path / "count").write_text("0")
    for _ in range(10):
        wire.start("tools/call", name="increment", arguments={"path": str(tmp_path / "count")})
    assert [wire.read()["id"] for _ in range(10)] == list(range(1, 11))
    assert (tmp_path / "count").read_text() == "10"


def test_a_long_result_links_to_its_pages(wire):
    text, link = wire.call("big", size=20_000_000)["content"]
    assert len(text["text"]) < 50_000
    page = wire.ask("resources/read", uri=link["uri"])["result"]["contents"][0]["text"]
    assert page.startswith("x" * 45_000 + "\n")
    assert "?offset=75000" in page


def test_a_program_that_asks_for_the_data_gets_the_whole_text(wire):
    response = wire.ask(
        "tools/call", name="big", arguments={"size": 60_000}, _meta={"ferrule/structured": True}
    )
    assert response["result"]["content"] == [{"type": "text", "text": "x" * 60_000}]


def test_the_tool_list_is_paged(wire):
    before = len(wire.ask("tools/list")["result"]["tools"])
    wire.call("grow", count=1000)
    first = wire.ask("tools/list")["result"]
    second = wire.ask("tools/list", cursor=first["nextCursor"])["result"]
    assert len({tool["name"] for tool in first["tools"] + second["tools"]}) == before + 1000
    assert "nextCursor" not in second
    assert wire.ask("tools/list", cursor="nonsense")["error"]["code"] == -32602


@pytest.mark.slow
def test_a_client_that_stops_reading_is_not_buffered_for(wire):
    count = 10_000
    requests = [wire.message("tools/call", name="big", arguments={"size": 40_000}) for _ in range(count)]
    writer = threading.Thread(target=wire.write, args=["\n".join(map(json.dumps, requests)).encode()])
    writer.start()
    time.sleep(3)
    assert psutil.Process(wire.process.pid).memory_info().rss < 200e6  # The answers come to 400 MB.
    assert all(b'"isError":false' in wire.process.stdout.readline() for _ in range(count))
    writer.join()


def test_one_socket_as_both_streams(wire):
    ours, theirs = socket.socketpair()
    with ours, theirs, subprocess.Popen(SERVE, stdin=theirs, stdout=theirs), ours.makefile("rwb") as stream:
        ours.settimeout(60)
        try:
            for _ in range(2):
                request = wire.message("tools/list")
                stream.write(json.dumps(request).encode() + b"\n")
                stream.flush()
                assert json.loads(stream.readline())["id"] == request["id"]
        finally:
            ours.shutdown(socket.SHUT_WR)


def test_files_as_streams(wire, tmp_path):
    requests = [wire.message("tools/call", name="join", arguments={"words": ["a", "b"]}) for _ in range(2)]
    (tmp_path / "in").write_bytes("\r\n\r\n".join(map(json.dumps, requests)).encode())
    with (tmp_path / "in").open() as stdin, (tmp_path / "out").open("w") as stdout:
        subprocess.run(SERVE, stdin=stdin, stdout=stdout, check=True, timeout=30)
    answers = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert [answer["result"]["content"][0]["text"] for answer in answers] == ["a+b", "a+b"]
