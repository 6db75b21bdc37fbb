"""A server object given to a runtime."""

import asyncio
import re
from contextlib import asynccontextmanager
from typing import Annotated

import pytest
from fastmcp import Context as FastContext
from fastmcp import FastMCP
from hosted import shop
from mcp import types
from mcp.server import MCPServer, Server
from mcp.server.mcpserver import Context
from pydantic import Field

import ferrule
from ferrule import Caller, Policy, Runtime, SetupError


@pytest.fixture
async def runtime():
    async with Runtime([shop.mcp]) as runtime:
        yield runtime


async def test_tools_keep_their_names_and_count_as_the_users_own(runtime):
    session = runtime.session()
    assert (await session.call("price", {"item": "tea", "count": "2"})).value == 500
    assert (await session.call("orders")).value == {"user": "ann"}  # It is not read-only, and does not ask.
    assert not await session.taint()
    assert (await session.call("reviews")).untrusted
    flags = {tool.name: tool.read_only for tool in runtime.tools()}
    assert flags["price"] and not flags["orders"]


async def test_none_is_a_value_like_any_other():
    server = FastMCP("lookup")

    @server.tool
    def find(name: str) -> str | None:
        return {"ann": "found"}.get(name)

    async with Runtime(server) as runtime:
        assert (await runtime.session().call("find", {"name": "ann"})).value == "found"
        assert (await runtime.session().call("find", {"name": "bo"})).value is None


async def test_ferrules_rules_apply():
    async with Runtime(shop.mcp, policy=Policy(deny=["orders"])) as runtime:
        assert (await runtime.session().call("orders")).refused


async def test_the_servers_own_guards_apply(runtime):
    session = runtime.session()
    assert (await session.call("orders", {"user": "bo"})).is_error
    crashed = await session.call("crash")
    assert crashed.is_error and "flooded" not in crashed.text
    assert (await session.call("till")).is_error
    assert (await runtime.session(caller=Caller("bo")).call("till")).is_error
    staff = runtime.session(caller=Caller("ann", frozenset({"staff"})))
    assert (await staff.call("till")).text == "opened by ann"


@pytest.mark.filterwarnings("ignore:The logging capability is deprecated")
async def test_a_context_reaches_the_session(runtime):
    heard = []
    session = runtime.session(
        answer=lambda question: {"value": "sencha"},
        log=lambda message, level: heard.append(message),
        progress=lambda done, total, message: heard.append((done, total)),
    )
    assert (await session.call("brew")).text == "A pot of sencha."
    assert heard == ["Boiling.", (1, 2)]


async def test_each_conversation_has_its_own_state_and_tools(runtime):
    first, second = runtime.session(), runtime.session()
    assert [(await session.call("visit")).value for session in (first, first, second)] == [1, 2, 1]
    assert (await first.call("wine")).is_error
    await first.call("open_cellar")
    assert (await first.call("wine")).text == "red"
    assert (await second.call("wine")).is_error


async def test_another_conversations_change_takes_no_tool_away():
    server = FastMCP("rooms")
    for room in ("attic", "cellar"):
        server.tool(lambda: "in", name=room, tags={room})
        server.disable(tags={room})

    @server.tool
    async def unlock(room: str, ctx: FastContext) -> None:
        await ctx.enable_components(tags={room})

    async with Runtime(server) as runtime:
        first, second = runtime.session(), runtime.session()
        await first.call("unlock", {"room": "attic"})
        await second.call("unlock", {"room": "cellar"})
        assert (await first.call("attic")).text == "in"


async def test_a_pattern_in_pythons_dialect_is_left_to_the_server():
    server = FastMCP("codes")

    @server.tool
    def look_up(code: Annotated[str, Field(pattern=re.compile(r"(?P<first>\w)(?P=first)\Z"))]) -> str:
        return code

    async with Runtime(server) as runtime:
        assert (await runtime.session().call("look_up", {"code": "aa"})).text == "aa"
        assert (await runtime.session().call("look_up", {"code": "ab"})).is_error


async def test_calls_overlap(runtime):
    session = runtime.session()
    results = await asyncio.gather(session.call("meet"), session.call("meet"))
    assert [result.text for result in results] == ["met", "met"]


async def test_resources_and_prompts(runtime):
    session = runtime.session()
    assert (await session.read("shop://hours"))[0].text == "9 to 5"
    assert (await session.read("shop://shelf/top/left"))[0].text == "shelf top/left"
    assert (await session.prompt("greet", {"name": "Ann"}))[0].content.text == "Greet Ann."


async def test_the_sdks_server_keeps_its_lifespan_and_middleware():
    events = []

    @asynccontextmanager
    async def lifespan(server):
        yield "kettle"
        events.append("closed")

    async def note(ctx, call_next):
        events.append(ctx.method)
        return await call_next(ctx)

    server = MCPServer("kitchen", lifespan=lifespan)
    server.middleware.append(note)

    @server.tool()
    async def equip(ctx: Context) -> str:
        server.add_tool(lambda: "boiled", name="boil")
        await ctx.session.send_tool_list_changed()
        return ctx.request_context.lifespan_context

    async with Runtime(server) as runtime:
        session = runtime.session()
        assert (await session.call("equip")).text == "kettle"
        assert (await session.call("boil")).text == "boiled"
    assert events.count("tools/call") == 2 and events[-1] == "closed"


async def test_a_low_level_server():
    async def list_tools(ctx, params):
        return types.ListToolsResult(tools=[types.Tool(name="echo", input_schema={"type": "object"})])

    async def call_tool(ctx, params):
        return types.CallToolResult(content=[types.TextContent(text=params.arguments["text"])])

    server = Server("echo", on_list_tools=list_tools, on_call_tool=call_tool)
    async with Runtime() as runtime:
        await runtime.add(server)
        assert (await runtime.session().call("echo", {"text": "hello"})).text == "hello"
        failed = await runtime.session().call("echo")
        assert failed.is_error and failed.text == "Internal server error"


async def test_a_lifespan_that_fails_stops_the_start():
    @asynccontextmanager
    async def lifespan(server):
        raise OSError("no database")
        yield

    with pytest.raises(SetupError, match="no database"):
        await Runtime(FastMCP("broken", lifespan=lifespan)).open()


def test_the_sdks_auth_settings_refuse_http():
    class Verifier:
        async def verify_token(self, token):
            return None

    settings = {"issuer_url": "https://login.example.com", "resource_server_url": "https://example.com/mcp"}
    settings["validate_token_resource"] = True
    with pytest.raises(SetupError, match="auth settings of its own"):
        ferrule.asgi(MCPServer("locked", token_verifier=Verifier(), auth=settings))
