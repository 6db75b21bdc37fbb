"""`ferrule serve --reload`, while the files change under it."""

from contextlib import contextmanager

import pytest
from service.clients import Conversation, text
from support import FERRULE, LEGACY, Wire, serving, until

TOOLS = """
import ferrule
import helper

skill = ferrule.Skill("notes")
calls = []

@skill.tool(read_only=True)
def greet() -> str:
    calls.append(1)
    return f"{helper.WORD} {len(calls)}"
"""
MORE = """
@skill.tool(read_only=True)
def late() -> str:
    import lazy
    return lazy.WORD
"""
FASTMCP = """
from fastmcp import FastMCP

mcp = FastMCP("notes")

@mcp.tool(annotations={"readOnlyHint": True})
def greet() -> str:
    return "hello"

mcp.run()
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "helper.py").write_text("WORD = 'hello'")
    (tmp_path / "ferrule.toml").write_text("[skills.notes]\nsource = 'tools.py'\n")
    return tmp_path


@contextmanager
def editing(folder, source):
    """Yield a host's connection, and a function that saves a file and waits for the server's word on it."""
    log = folder / "log"

    def save(name, content, expected="is reloaded"):
        before = log.read_text().count(expected)
        (folder / name).write_text(content)
        until(lambda: log.read_text().count(expected) > before, 30)

    command = [*FERRULE, "serve", source, "--reload"]
    with log.open("w") as errors, Wire(*command, version=LEGACY, cwd=folder, stderr=errors) as wire:
        yield wire, save


def said(wire, tool="greet"):
    return wire.call(tool)["content"][0]["text"]


@pytest.mark.parametrize("source", ["tools.py", "tools:skill", "ferrule.toml"])
def test_changed_code_runs_and_the_host_is_told(folder, source):
    with editing(folder, source) as (wire, save):
        assert said(wire) == "hello 1"
        save("helper.py", "WORD = 'howdy'")
        assert said(wire) == "howdy 1"
        assert "notifications/tools/list_changed" in [note["method"] for note in wire.notes]
        (folder / "lazy.py").write_text("WORD = 'first'")
        save("tools.py", TOOLS + MORE)
        assert said(wire, "late") == "first"
        save("helper.py", "WORD = 'salut'")
        save("lazy.py", "WORD = 'later'")
        assert said(wire, "late") == "later"


@pytest.mark.parametrize("source", ["tools.py", "ferrule.toml"])
def test_a_file_that_no_longer_loads_leaves_the_old_tools(folder, source):
    with editing(folder, source) as (wire, save):
        assert said(wire) == "hello 1"
        save("tools.py", TOOLS + "def broken(:\n", "SyntaxError")
        assert said(wire) == "hello 2"
        (folder / "extra.py").write_text("1 / 0")
        save("tools.py", TOOLS + "import extra\n", "ZeroDivisionError")
        assert said(wire) == "hello 3"
        save("extra.py", "")
        assert said(wire) == "hello 1"


@pytest.mark.parametrize("file", ["later.py", "later/__init__.py"])
def test_a_module_that_is_written_after_its_import_is_loaded(folder, file):
    with editing(folder, "tools.py") as (wire, save):
        assert said(wire) == "hello 1"
        save("tools.py", TOOLS + "import later as helper\n", "ModuleNotFoundError")
        (folder / file).parent.mkdir(exist_ok=True)
        save(file, "WORD = 'howdy'")
        assert said(wire) == "howdy 1"


def test_a_changed_config_brings_its_policy_and_keeps_the_code_running(folder):
    config = (folder / "ferrule.toml").read_text()
    with editing(folder, "ferrule.toml") as (wire, save):
        assert said(wire) == "hello 1"
        save("ferrule.toml", config + "[policy]\ndeny = ['greet']\n")
        assert wire.ask("tools/list")["result"]["tools"] == []
        save("ferrule.toml", config + "[policy", "the old config stays")
        assert wire.ask("tools/list")["result"]["tools"] == []
        save("ferrule.toml", config)
        assert said(wire) == "hello 2"


def test_a_fastmcp_server_is_reloaded_too(folder):
    pytest.importorskip("fastmcp")
    (folder / "theirs.py").write_text(FASTMCP)
    with editing(folder, "theirs.py") as (wire, save):
        assert said(wire) == "hello"
        save("theirs.py", FASTMCP.replace("hello", "howdy"))
        assert said(wire) == "howdy"


@pytest.mark.parametrize("workers", [1, 2])
def test_every_http_worker_takes_up_the_change(folder, workers):
    with serving(str(folder / "tools.py"), "--reload", "--workers", str(workers)) as server:
        assert text(Conversation(server.url).call("greet")) == "hello 1"
        (folder / "helper.py").write_text("WORD = 'howdy'")
        until(lambda: "".join(server.log).count("is reloaded") == workers, 30)
        answers = [text(Conversation(server.url).call("greet")) for _ in range(4)]
        assert all(answer.startswith("howdy") for answer in answers)
