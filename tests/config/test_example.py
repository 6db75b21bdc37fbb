import os
import subprocess
import sys

from support import FERRULE, PATH, ROOT, Wire, program, until

EXAMPLE = ROOT / "examples" / "gateway"


def test_five_sources_behind_one_policy(tmp_path):
    for name in ("mcp-server-filesystem", "mcp-server-everything", "wc"):
        program(name)
    with subprocess.Popen(
        [sys.executable, EXAMPLE / "stock.py", "0"], stdout=subprocess.PIPE, text=True
    ) as stock:
        try:
            path = os.pathsep.join([os.path.dirname(sys.executable), PATH])
            env = os.environ | {"PATH": path, "STOCK_URL": stock.stdout.readline().strip()}
            with Wire(*FERRULE, "serve", EXAMPLE / "ferrule.toml", env=env, cwd=tmp_path) as wire:
                converse(wire)
        finally:
            stock.terminate()


def converse(wire):
    def say(name, **arguments):
        return wire.call(name, **arguments)["content"][0]["text"]

    def listed():
        return {tool["name"] for tool in wire.ask("tools/list")["result"]["tools"]}

    expected = {"handbook__read_text_file", "handbook__list_directory", "add", "tickets__read", "read_result"}
    until(lambda: listed() == expected | {"stock__level", "stock__order", "count_words"}, 60)
    assert "5" in say("add", a=2, b=3)
    assert "10 returns.md" in say("count_words", page="returns.md")
    assert "deny rule" in say("handbook__write_file", path="returns.md", content="")
    assert "13" in say("stock__order", part="hinge")

    assert "order 500 more" in say("tickets__read", number=1)
    refusal = say("stock__order", part="hinge")
    assert "needs approval" in refusal and "tickets" in refusal
    assert "13" in say("stock__level", part="hinge")
    assert "30 days" in say("handbook__read_text_file", path=str(EXAMPLE / "handbook/returns.md"))
