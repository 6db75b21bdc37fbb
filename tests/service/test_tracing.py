import json
import subprocess
import sys
from pathlib import Path

from service.clients import Conversation
from support import FERRULE, ROOT, Wire, serving

TRACED = Path(__file__).with_name("traced.py")
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "00f067aa0ba902b7"
CARRIER = {"traceparent": f"00-{TRACE}-{PARENT}-01"}


def spans(folder):
    all_spans = map(json.loads, (folder / "spans").read_text().splitlines())
    return {span["name"]: span for span in all_spans if span["context"]["trace_id"] == f"0x{TRACE}"}


def test_one_trace_runs_through_a_gateway_a_task_and_a_nested_call(tmp_path):
    with serving(TRACED, "--workers", 2, cwd=tmp_path) as upstream:
        (tmp_path / "servers.json").write_text(json.dumps({"mcpServers": {"up": {"url": upstream.url}}}))
        with serving(TRACED, "servers.json", cwd=tmp_path) as gateway:
            chat = Conversation(gateway.url)
            assert not chat.ask("tools/call", None, CARRIER, name="up__outer")["isError"]
    found, parent = spans(tmp_path), f"0x{PARENT}"
    for name in ("tools/call up__outer", "tools/call outer", "execute_tool outer", "execute_tool inner"):
        assert found[name]["parent_id"] == parent
        parent = found[name]["context"]["span_id"]
    assert found["tools/call up__outer"]["kind"] == "SpanKind.SERVER"
    assert found["tools/call up__outer"]["attributes"] == {
        "mcp.method.name": "tools/call",
        "mcp.protocol.version": "2026-07-28",
        "jsonrpc.request.id": "1",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "up__outer",
        "ferrule.verdict": "allow",
    }
    assert found["execute_tool inner"]["attributes"]["error.type"] == "tool_error"
    assert "hunter2" not in (tmp_path / "spans").read_text()


def test_a_protocol_error_is_on_the_span_and_a_malformed_trace_is_ignored(tmp_path):
    with Wire(*FERRULE, "serve", TRACED, cwd=tmp_path) as wire:
        assert wire.ask("prompts/get", name="absent", _meta=CARRIER)["error"]["code"] == -32602
        assert "result" in wire.ask("tools/list", _meta={"traceparent": 7, "baggage": "\0"})
        wire.process.stdin.close()
        wire.process.wait(60)
    span = spans(tmp_path)["prompts/get absent"]
    assert (span["status"]["status_code"], span["attributes"]["error.type"]) == ("ERROR", "-32602")


def test_a_server_that_uses_none_of_this_imports_none_of_it():
    command = [sys.executable, "-X", "importtime", "-m", "ferrule", "serve", ROOT / "examples/wordcount.py"]
    imported = subprocess.run(command, input="", capture_output=True, text=True, check=True).stderr
    assert "ferrule.mcp.server.server" in imported
    for name in ("opentelemetry", "dbos", "psycopg", "sqlite3", "ext.audit", "ext.tasks"):
        assert name not in imported
