"""A server's file or entry point as a source, and what MCP clients then get."""

import os
import sys
from pathlib import Path
from textwrap import dedent

import httpx2
import pytest
from fastmcp import Client
from fastmcp.client.transports import StreamableHttpTransport
from support import FERRULE, LEGACY, MODERN, Wire, serving

import ferrule
from ferrule import Runtime, SetupError
from ferrule.mcp.protocol.messages import CLIENT_KEY

SHOP = Path(__file__).with_name("shop.py")
HEAD = """
import os
from fastmcp import FastMCP
mcp = FastMCP("small")
@mcp.tool
def pid() -> int:
    return os.getpid()
"""


@pytest.fixture
def write(tmp_path):
    def write(text, head=HEAD):
        path = tmp_path / "server.py"
        path.write_text(head + dedent(text))
        return path

    return write


def answers(wire):
    calls = [("price", {"item": "tea"}), ("price", {"item": "poison"}), ("visit", {}), ("visit", {})]
    calls += [(name, {}) for name in ("orders", "crash", "till", "table")]
    results = [wire.call(name, **arguments) for name, arguments in calls]
    tools = wire.ask("tools/list")["result"]["tools"]
    return {
        "results": [(result["content"], result.get("isError", False)) for result in results],
        "tools": {tool["name"]: tool["inputSchema"] for tool in tools if tool["name"] != "read_result"},
        "hours": wire.ask("resources/read", uri="shop://hours")["result"]["contents"],
        "prompt": wire.ask("prompts/get", name="greet", arguments={"name": "Ann"})["result"]["messages"],
    }


@pytest.mark.parametrize("version", [LEGACY, MODERN])
def test_stdio_answers_are_the_originals(version):
    with Wire(sys.executable, SHOP, version=version) as alone:
        expected = answers(alone)
    with Wire(*FERRULE, "serve", SHOP, version=version) as hosted:
        found = answers(hosted)
        if version == LEGACY:
            assert hosted.hello["result"]["serverInfo"] == {"name": "shop", "version": "7.1"}
    assert found.pop("results") == expected.pop("results")
    assert found == expected


def test_each_modern_request_has_its_own_description_of_the_client(write):
    text = """
        from fastmcp import Context

        @mcp.tool
        def client(ctx: Context) -> str:
            params = ctx.session.client_params
            can_elicit = ctx.session.client_capabilities.elicitation is not None
            return f"{params.client_info.name if params else 'unnamed'} {can_elicit}"
    """
    with Wire(*FERRULE, "serve", write(text)) as wire:
        for name, can_elicit in [("a", False), ("a", False), ("b", False), ("b", True), (None, True)]:
            wire.capabilities = {"elicitation": {}} if can_elicit else {}
            meta = {CLIENT_KEY: {"name": name, "version": "1"}} if name else {}
            result = wire.ask("tools/call", name="client", _meta=meta)["result"]
            assert result["content"][0]["text"] == f"{name or 'unnamed'} {can_elicit}"


async def test_over_http_a_tool_gets_its_headers_and_keeps_its_auth():
    with serving(SHOP) as process:
        async with Client(StreamableHttpTransport(process.url, headers={"X-Table": "7"})) as client:
            assert (await client.call_tool("table")).data == "7"
            names = [tool.name for tool in await client.list_tools()]
            assert "price" in names and "till" not in names
            assert (await client.call_tool("till", raise_on_error=False)).is_error
            with pytest.raises(Exception, match="Unknown tool") as misspelt:
                await client.call_tool("tills")
            assert "'till'" not in str(misspelt.value)


async def test_a_servers_own_auth_is_kept_over_http(write):
    text = """
        from fastmcp.server.auth import StaticTokenVerifier, require_scopes
        from fastmcp.server.dependencies import get_access_token

        @mcp.tool(auth=require_scopes("staff"))
        def whoami() -> str:
            return get_access_token().client_id

        if __name__ == "__main__":
            tokens = {"a": {"client_id": "ann", "scopes": ["staff"]}, "b": {"client_id": "bo", "scopes": []}}
            mcp.auth = StaticTokenVerifier(tokens)
            mcp.run("http")
    """
    path = write(text)
    with serving(path) as process:
        assert httpx2.post(process.url, json={}).status_code == 401
        async with Client(process.url, auth="a") as ann, Client(process.url, auth="b") as bo:
            assert (await ann.call_tool("whoami")).data == "ann"
            assert "whoami" not in [tool.name for tool in await bo.list_tools()]
            assert (await bo.call_tool("whoami", raise_on_error=False)).is_error
    with pytest.raises(SetupError, match="auth"):
        ferrule.asgi(ferrule.load(path), auth=ferrule.Tokens.from_text("another-token-of-some-length"))


@pytest.mark.parametrize(
    ("ending", "member"),
    [
        ("", ""),
        ("mcp.run()", ""),
        ("if __name__ == '__main__':\n    mcp.run('http', port=1)", ""),
        ("def main():\n    mcp.run()", ":main"),
        ("async def main():\n    await mcp.run_async()", ":main"),
        ("def build():\n    return mcp", ":build"),
        ("inner = FastMCP('inner')\nmcp.mount(inner)", ""),
        ("async def show():\n    raise SystemExit\nif __name__ == '__main__':\n    show().send(None)", ""),
    ],
)
def test_however_a_file_starts_its_server_it_runs_in_process(write, ending, member):
    with Runtime(ferrule.load(f"{write(ending)}{member}")) as runtime:
        assert runtime.session().call_sync("pid").value == os.getpid()


def test_a_config_can_tailor_it(write, tmp_path):
    write("")
    config = tmp_path / "ferrule.toml"
    config.write_text('[skills.mine]\nsource = "server.py"\n[skills.mine.tools.pid]\nname = "process"\n')
    with Runtime(ferrule.load(config)) as runtime:
        assert not runtime.session().call_sync("process").is_error


def test_a_server_that_starts_inside_a_with_runs_as_a_child(write):
    path = write("if __name__ == '__main__':\n    with open(__file__):\n        mcp.run('http', port=1)")
    with Runtime(ferrule.load(path)) as runtime:
        result = runtime.session().call_sync("pid")
        assert int(result.text) != os.getpid() and not result.untrusted
        assert "runs as a child process" in runtime.warnings()[0]


def test_a_childs_grants_do_not_lapse_with_a_change_of_the_environment(write, monkeypatch):
    path = write("if __name__ == '__main__':\n    with open(__file__):\n        mcp.run()")
    [first] = ferrule.load(path)
    monkeypatch.setenv("OLDPWD", "/another/folder")
    [second] = ferrule.load(path)
    assert first is not second and first.source == second.source


@pytest.mark.parametrize(
    "ending",
    [
        "app = mcp.http_app(middleware=[])",
        "if __name__ == '__main__':\n    mcp.run('http', middleware=[object()])",
        "import uvicorn\nif __name__ == '__main__':\n    uvicorn.run(lambda *_: None)",
    ],
)
def test_an_http_app_of_its_own_is_not_dropped_unseen(write, ending):
    with pytest.raises(SetupError, match="its own HTTP app"):
        ferrule.asgi(ferrule.load(write(ending)))


def test_several_servers_need_a_name(write):
    path = write("a, b = FastMCP('a'), FastMCP('b')", head="from fastmcp import FastMCP\n")
    with pytest.raises(SetupError, match=r"server\.py:NAME"):
        ferrule.load(path)
    assert ferrule.load(f"{path}:b")[0].name == "b"


def test_a_low_level_server_that_opens_stdio_itself(write):
    text = """
        import asyncio, os
        from mcp import types
        from mcp.server import Server
        from mcp.server.stdio import stdio_server

        async def list_tools(ctx, params):
            return types.ListToolsResult(tools=[types.Tool(name="pid", input_schema={"type": "object"})])

        async def call_tool(ctx, params):
            return types.CallToolResult(content=[types.TextContent(text=str(os.getpid()))])

        server = Server("low", on_list_tools=list_tools, on_call_tool=call_tool)

        async def main():
            async with stdio_server() as streams:
                await server.run(*streams, server.create_initialization_options())

        if __name__ == "__main__":
            asyncio.run(main())
    """
    with Wire(*FERRULE, "serve", write(text, head="")) as wire:
        assert wire.call("pid")["content"][0]["text"] == str(wire.process.pid)


@pytest.mark.slow
def test_a_server_that_sets_up_tracing_gets_its_spans(write):
    text = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider

        @mcp.tool
        async def start_tracing() -> None:
            trace.set_tracer_provider(TracerProvider())

        @mcp.tool
        async def span() -> str:
            return trace.get_current_span().instrumentation_scope.name
    """
    with Wire(*FERRULE, "serve", write(text)) as wire:
        wire.call("start_tracing")
        assert wire.call("span")["content"][0]["text"] == "fastmcp"


@pytest.mark.slow
def test_a_childs_routes_are_named_as_not_served_even_those_of_a_mounted_server(write):
    text = """
        inner = FastMCP("inner")
        inner.custom_route("/webhook", ["POST"])(print)
        mcp.custom_route("/status", ["GET"])(print)
        mcp.mount(inner)
        if __name__ == "__main__":
            with open(__file__):
                mcp.run()
    """
    with Runtime(ferrule.load(write(text))) as runtime:
        assert "routes are not served: /status, /webhook." in runtime.warnings()[-1]


@pytest.mark.parametrize(
    "start", ["mcp.run()", "with open(__file__): mcp.run()"], ids=["in process", "child"]
)
@pytest.mark.slow
def test_a_server_gets_its_command_line_arguments(write, start):
    text = f"""
        import sys
        arguments = sys.argv[1:]
        mcp.tool(lambda: " ".join(arguments), name="arguments")
        if __name__ == "__main__":
            {start}
    """
    with Wire(*FERRULE, "serve", write(text), "--", "--folder", "books") as wire:
        assert wire.call("arguments")["content"][0]["text"] == "--folder books"
