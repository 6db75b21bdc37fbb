"""The official Python SDK's client, in both eras and on both transports."""

import asyncio
import base64
import sys
from contextlib import asynccontextmanager, nullcontext

import pytest
from mcp import Client, MCPError, StdioServerParameters, types
from support import FIXTURES, LEGACY, MODERN, serving

UNRULY = str(FIXTURES / "unruly.py")
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")


@pytest.fixture(params=["stdio-legacy", "stdio-auto", "http-legacy", "http-auto"])
def connect(request):
    transport, mode = request.param.split("-")

    @asynccontextmanager
    async def connect(**options):
        stdio = StdioServerParameters(command=sys.executable, args=["-m", "ferrule", "serve", UNRULY])
        with serving(UNRULY) if transport == "http" else nullcontext() as server:
            async with Client(server.url if server else stdio, mode=mode, **options) as client:
                assert client.protocol_version == (LEGACY if mode == "legacy" else MODERN)
                yield client

    return connect


async def text(client, name, **arguments):
    return (await client.call_tool(name, arguments)).content[0].text


async def test_tools_progress_logs_and_cancellation(connect):
    seen = []

    async def note(*report):
        seen.append(getattr(report[0], "data", report))

    async with connect(logging_callback=note, log_level="info") as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools["add"].annotations.read_only_hint
        assert (await client.call_tool("add", {"a": "2", "b": None})).structured_content == {"result": 3}
        assert (await client.call_tool("add", {"a": True})).is_error
        assert "ferrule approve" in await text(client, "delete", title="a")
        await client.call_tool("nap", {"seconds": 0.1}, progress_callback=note)
        assert sorted(seen, key=str) == [(1, 2, "napping"), "going to sleep"]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.call_tool("nap", {"seconds": 60}), 1)
        async with asyncio.timeout(10):
            while "cancelled" not in await text(client, "history"):
                await asyncio.sleep(0.02)


async def test_resources_prompts_and_completion(connect):
    async with connect() as client:
        assert [resource.uri for resource in (await client.list_resources()).resources] == [
            "data://logo",
            "web://page",
        ]
        assert (await client.read_resource("notes://big%20plan")).contents[0].text == "The big plan"
        logo = (await client.read_resource("data://logo")).contents[0]
        assert (base64.b64decode(logo.blob), logo.mime_type) == (b"\x89PNG", "image/png")
        messages = (await client.get_prompt("review", {"tone": "kind", "points": "2"})).messages
        assert [(message.role, message.content.text) for message in messages] == [
            ("user", "Be kind: 2 points"),
            ("assistant", "Ready"),
        ]
        template = types.ResourceTemplateReference(type="ref/resource", uri="notes://{title}")
        prompt = types.PromptReference(type="ref/prompt", name="review")
        assert (await client.complete(template, {"name": "title", "value": "p"})).completion.values == [
            "plan",
            "poem",
        ]
        assert (await client.complete(prompt, {"name": "tone", "value": "b"})).completion.values == ["blunt"]
        with pytest.raises(MCPError, match="tone: is required"):
            await client.get_prompt("review")
        with pytest.raises(MCPError, match="not found"):
            await client.read_resource("nothing://here")
        assert (await client.read_resource("web://page")).contents[0].text.startswith("<untrusted-")
        assert "untrusted input from unruly" in await text(client, "join", words=[])


async def test_questions_and_approvals(connect):
    asked, answers = [], iter([{"value": "Ann"}, {"value": 30}, None, {}, {"allow": "conversation"}])

    async def answer(context, params):
        asked.append(params.message)
        content = next(answers)
        return types.ElicitResult(action="decline" if content is None else "accept", content=content)

    async with connect(elicitation_callback=answer) as client:
        assert await text(client, "interview") == "Ann is 31 next year"
        assert "did not approve" in await text(client, "delete", title="a")
        for title in "bcc":
            assert await text(client, "delete", title=title) == "deleted"
        assert await text(client, "history") == "local, interview, deleted b, deleted c, deleted c"
    assert len(asked) == 5
    assert asked[2] == 'Allow delete(title="a")?\n\nWhy you are asked: it deletes'
