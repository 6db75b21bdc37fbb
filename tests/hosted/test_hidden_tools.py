"""A tool that its server hides from a caller reaches none of that caller's models, in any interface."""

import json
import subprocess

import httpx2
import pytest
from fastmcp import Client, FastMCP
from fastmcp.exceptions import ToolError
from fastmcp.server.auth import require_scopes
from fastmcp.server.dependencies import get_access_token
from fastmcp.server.middleware import AuthMiddleware, Middleware
from hosted import shop
from support import FERRULE, Wire, serving

import ferrule
from ferrule import Caller, Runtime
from ferrule.mcp.protocol.messages import CAPABILITIES_KEY, MODERN, VERSION_KEY

STAFF = Caller("ann", frozenset({"staff"}))
GUEST = Caller("bo")


def names(runtime, caller=None):
    return {tool.name for tool in runtime.tools(caller)}


def vault(**options):
    server = FastMCP("vault", **options)
    server.tool(lambda: "open", name="lobby")
    return server


def with_tool_auth():
    server = vault()
    server.tool(lambda: "gold", name="safe", auth=require_scopes("staff"))
    return server


def with_async_auth():
    async def is_staff(context):
        return context.token is not None and "staff" in context.token.scopes

    server = vault()
    server.tool(lambda: "gold", name="safe", auth=is_staff)
    return server


def with_mounted_auth():
    inner = FastMCP("inner", middleware=[AuthMiddleware(auth=require_scopes("staff"))])
    inner.tool(lambda: "gold", name="safe")
    server = vault()
    server.mount(inner)
    return server


@pytest.mark.parametrize("build", [with_tool_auth, with_async_auth, with_mounted_auth])
def test_blocking_code_gets_each_callers_own_list(build):
    with Runtime(build()) as runtime:
        assert names(runtime, STAFF) == {"lobby", "safe"}
        assert names(runtime) == names(runtime, GUEST) == names(runtime, Caller("ann")) == {"lobby"}


async def test_async_code_gets_the_public_list_and_a_warning_until_it_refreshes(caplog):
    async with Runtime(with_async_auth()) as runtime:
        assert names(runtime) == {"lobby"} and not caplog.messages
        assert names(runtime, STAFF) == {"lobby"} and "refresh_tools" in caplog.text
        assert (await runtime.session(caller=STAFF).call("safe")).text == "gold"
        caplog.clear()
        await runtime.refresh_tools(STAFF)
        assert names(runtime, STAFF) == {"lobby", "safe"} and not caplog.messages
        assert names(runtime, GUEST) == names(runtime, Caller("ann")) == {"lobby"}
        assert get_access_token() is None


async def test_a_server_that_hides_nothing_needs_no_refresh(caplog):
    async with Runtime(vault()) as runtime:
        assert names(runtime, Caller("cy", {"staff"})) == {"lobby"} and not caplog.messages


def test_a_right_that_is_withdrawn_hides_the_tool_again():
    allowed = {"ann"}
    server = vault()
    server.tool(lambda: "gold", name="safe", auth=lambda ctx: ctx.token and ctx.token.client_id in allowed)
    with Runtime(server) as runtime:
        assert "safe" in names(runtime, STAFF)
        allowed.clear()
        assert "safe" not in names(runtime, STAFF)


def test_a_caller_whom_middleware_turns_away_is_shown_nothing():
    class MembersOnly(Middleware):
        async def on_list_tools(self, context, call_next):
            if context.fastmcp_context.transport != "stdio" and get_access_token() is None:
                raise ToolError("Log in first.")
            return await call_next(context)

    with Runtime(vault(middleware=[MembersOnly()])) as runtime:
        assert names(runtime) == set() and names(runtime, GUEST) == {"lobby"}


async def test_a_tool_that_a_conversation_enables_is_shown_only_to_its_caller():
    async with Runtime(shop.mcp) as runtime:
        await runtime.session(caller=GUEST).call("open_cellar")
        await runtime.refresh_tools(GUEST)
        assert "wine" in names(runtime, GUEST) and "wine" not in names(runtime)


@pytest.mark.parametrize("provider", ["anthropic", "openai", "gemini"])
def test_providers(provider):
    tools = getattr(ferrule, provider).tools
    with Runtime(with_tool_auth()) as runtime:
        assert '"safe"' in json.dumps(tools(runtime, caller=STAFF))
        assert '"safe"' not in json.dumps(tools(runtime, caller=GUEST))


@pytest.mark.slow
@pytest.mark.parametrize(("adapter", "package"), [("langchain", "langchain"), ("openai_agents", "agents")])
def test_adapters(adapter, package):
    pytest.importorskip(package)
    tools = getattr(ferrule, adapter).tools
    with Runtime(with_tool_auth()) as runtime:
        assert "safe" in [tool.name for tool in tools(runtime.session(caller=STAFF))]
        assert "safe" not in [tool.name for tool in tools(runtime.session(caller=GUEST))]


@pytest.mark.slow
@pytest.mark.parametrize("caller", [STAFF, GUEST])
async def test_pydantic_ai_refreshes_by_itself(caller):
    from pydantic_ai import Agent
    from pydantic_ai.models.test import TestModel

    model = TestModel(call_tools=[])
    async with Runtime(with_tool_auth()) as runtime:
        await Agent(model, toolsets=[ferrule.pydantic_ai.toolset(runtime.session(caller=caller))]).run("Hi.")
    shown = [tool.name for tool in model.last_model_request_parameters.function_tools]
    assert ("safe" in shown) == (caller is STAFF)


@pytest.mark.parametrize("caller", [STAFF, GUEST])
@pytest.mark.parametrize("options", [{"search": "lexical"}, {"search": "lexical", "code": True}])
async def test_search_and_code_mode_refresh_by_themselves(caller, options):
    async with Runtime(with_tool_auth(), **options) as runtime:
        found = await runtime.session(caller=caller).call("search_tools", {"query": "safe lobby"})
        assert "lobby" in found.text and ("safe" in found.text) == (caller is STAFF)


@pytest.mark.parametrize("caller", [STAFF, GUEST])
async def test_a_misspelt_name_suggests_only_what_is_shown(caller):
    async with ferrule.testing.Client(with_tool_auth(), caller=caller) as client:
        assert ("safe" in client.tools()) == (caller is STAFF)
        assert ("'safe'" in (await client.call("safes")).text) == (caller is STAFF)


async def test_invalid_arguments_get_the_answer_that_valid_ones_get():
    server = vault()
    server.tool(lambda combination: "gold", name="safe", auth=require_scopes("staff"))
    async with Runtime(server) as runtime:
        staff, guest = runtime.session(caller=STAFF), runtime.session(caller=GUEST)
        assert "combination" in (await staff.call("safe", {})).text
        valid = await guest.call("safe", {"combination": 7})
        assert valid.is_error and (await guest.call("safe", {})).text == valid.text
        assert get_access_token() is None


@pytest.mark.slow
async def test_invalid_arguments_are_explained_only_to_a_client_that_is_shown_the_tool():
    with serving(shop.__file__) as process:
        async with Client(process.url, mode="legacy") as client:
            await client.call_tool("open_cellar")
            for name, message in [("wine", "year: unknown key"), ("till", "Unknown tool")]:
                with pytest.raises(ToolError, match=message):
                    await client.call_tool(name, {"year": 1990})


@pytest.mark.slow
async def test_search_over_mcp_follows_the_transport():
    with Wire(*FERRULE, "serve", shop.__file__, "--search") as wire:
        assert "till" in wire.call("search_tools", query="till")["content"][0]["text"]
    with serving(shop.__file__, "--search") as process:
        async with Client(process.url) as client:
            found = await client.call_tool("search_tools", {"query": "till price"})
            assert "price" in found.content[0].text and "till" not in found.content[0].text


@pytest.mark.slow
def test_the_list_command_names_a_hidden_tool_only_to_the_person():
    listed = subprocess.run([*FERRULE, "list", shop.__file__, "--json"], capture_output=True, text=True)
    assert '"price"' in listed.stdout and "till" not in listed.stdout and "till" in listed.stderr


async def test_metrics_name_a_tool_only_to_those_who_are_shown_it():
    tokens = {"token-of-ann-who-is-staff": STAFF, "token-of-bo-who-is-a-guest": GUEST}
    app = ferrule.asgi(with_tool_auth(), auth=ferrule.Tokens(tokens))
    staff, guest = ({"Authorization": f"Bearer {token}"} for token in tokens)
    meta = {VERSION_KEY: MODERN, CAPABILITIES_KEY: {}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "safe", "_meta": meta}}
    routing = {"MCP-Protocol-Version": MODERN, "Mcp-Method": "tools/call", "Mcp-Name": "safe"}
    client = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost")
    async with app.lifespan(), client:
        assert "gold" in (await client.post("/mcp", json=call, headers=staff | routing)).text
        assert '"safe"' in (await client.get("/metrics", headers=staff)).text
        assert '"safe"' not in (await client.get("/metrics", headers=guest)).text
