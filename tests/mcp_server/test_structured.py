"""What a model gets from a host that shows it the structured content in place of the content."""

import json
import re

import pytest
from support import FERRULE, FIXTURES, LEGACY, Wire

from ferrule import Result, Runtime, Tool, mcp_server
from ferrule.mcp.server.schemas import listed_tool
from ferrule.mcp.server.structured import structured_for_model, with_data_as_text
from ferrule.runtime.bounds import fenced


@pytest.fixture
def wire():
    with Wire(*FERRULE, "serve", FIXTURES / "typed.py") as wire:
        yield wire


def shown(result):
    return json.dumps(result.get("structuredContent", result["content"]))


def test_the_model_gets_the_fence_the_summary_and_the_image(wire):
    assert wire.call("mapping")["structuredContent"] == {"a": 1}
    assert "structuredContent" not in wire.call("inbox")
    assert all("<untrusted-" in shown(wire.call(name)) for name in ("inbox", "subjects"))
    assert re.search("Sales rose.*image/png", shown(wire.call("plot")))
    tools = {tool["name"]: tool for tool in wire.ask("tools/list")["result"]["tools"]}
    assert ["outputSchema" in tools[name] for name in ("mapping", "inbox", "plot")] == [True, False, False]


def test_a_long_result_starts_with_the_way_to_a_listed_tool_that_reads_it(wire):
    text = shown(wire.call("long"))
    id = re.search(r"read_result with id \W+(\w+)", text[:200])[1]
    assert len(text) < 55_000
    assert wire.ask("tools/list")["result"]["tools"][-1]["name"] == "read_result"
    assert wire.call("read_result", id=id, offset=2, limit=6)["content"][0]["text"].startswith("a line\n")
    assert wire.call("read_result", offset=2, limit=6)["content"][0]["text"].startswith("a line\n")


def test_a_program_and_a_page_get_the_whole_data(wire):
    result = wire.ask("tools/call", name="long", _meta={"ferrule/structured": True})["result"]
    assert len(result["structuredContent"]["result"]) == 9000
    apps = {"extensions": {"io.modelcontextprotocol/ui": {}}}
    with Wire(*FERRULE, "serve", FIXTURES / "typed.py", version=LEGACY, capabilities=apps) as host:
        assert host.call("plot")["structuredContent"] == {"points": 3}
        assert "structuredContent" not in host.call("inbox")


@pytest.mark.slow
async def test_a_ferrule_in_front_gets_untrusted_values_whole_and_fences_them_once(tmp_path):
    source = tmp_path / "feeds.py"
    source.write_text(
        "import ferrule\n"
        "skill = ferrule.Skill('feeds')\n"
        "@skill.tool(read_only=True)\n"
        "def feed(): return ferrule.Result('a,b', untrusted=True)\n"
        "@skill.tool(read_only=True, untrusted=True)\n"
        "def numbers() -> list[int]: return [1200, 34]\n"
    )
    upstream = mcp_server("up", command=[*FERRULE, "serve", str(source)])
    async with Runtime(upstream, code=True) as runtime:
        feed = await runtime.session().call("up__feed")
        script = await runtime.session().call("run_code", {"code": "sum(await up__numbers())"})
    assert (feed.value, feed.text.count("<untrusted-"), feed.meta) == ("a,b", 1, None)
    assert "1234" in script.whole.text


def test_an_imported_tools_data_reaches_the_model_once():
    schema = {"type": "object", "properties": {"any": True}}
    tool = Tool(
        "users", "", lambda arguments, ctx: None, schema, output_schema={"type": "array"}, imported=True
    )
    assert "outputSchema" not in listed_tool(tool)
    assert listed_tool(tool)["inputSchema"]["properties"] == {"any": {}}
    data = {"users": ["ann", "bo"]}
    summary = Result("Found two.", structured=data)
    assert (structured_for_model(tool, summary), with_data_as_text(tool, summary)) == (data, None)
    assert structured_for_model(tool, fenced(summary)) is None
    assert with_data_as_text(tool, fenced(summary)).text == 'Found two.\n{"users":["ann","bo"]}'
    for texts in ([json.dumps(data, indent=2)], ['["ann", "bo"]'], ["ann", "bo"]):
        assert with_data_as_text(tool, fenced(Result(*texts, structured=data))) is None
