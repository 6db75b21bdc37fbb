"""A whole coding task through the official client, against `ferrule serve` with no source named."""

import os
import sys

import pytest
from mcp import Client, StdioServerParameters, types

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("era", ["legacy", "auto"])
async def test_explore_edit_test_and_remember_with_no_prompt(new_project, era):
    project = new_project()
    prompts = []

    async def decline(context, params):
        prompts.append(params.message)
        return types.ElicitResult(action="decline")

    command_line = ["-m", "ferrule", "serve", "--mode", "accept_edits"]
    server = StdioServerParameters(
        command=sys.executable, args=command_line, cwd=project, env=dict(os.environ)
    )

    async def call(name, fails=False, **arguments):
        result = await client.call_tool(name, arguments)
        assert result.is_error == fails, result
        return result.content[0].text

    async with Client(server, mode=era, elicitation_callback=decline) as client:
        assert "README.md" in await call("list_files")
        assert await call("glob", pattern="**/test_*.py") == "test_prices.py"
        assert "2 != 3" in await call("bash", fails=True, command="python -m unittest")
        assert await call("grep", pattern="def total") == "prices.py:1:def total(prices):"
        assert "2\t    return sum(prices[1:])" in await call("read_file", path="prices.py")
        await call("edit_file", path="prices.py", old_string="prices[1:]", new_string="prices")
        await call("write_file", path="docs/changes.md", content="The total counts the first price.\n")
        assert (await call("bash", command="python -m unittest", write=True)).endswith("OK")
        await call("memory_upsert", key="tests", content="Run the tests with python -m unittest")
    async with Client(server, mode=era, elicitation_callback=decline) as client:
        assert "python -m unittest" in await call("memory_search", query="how to run tests")
    assert prompts == []
    assert (project / "prices.py").read_text() == "def total(prices):\n    return sum(prices)\n"
