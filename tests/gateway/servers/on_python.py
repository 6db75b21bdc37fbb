"""One server on `fastmcp` or on the official `sdk`. With a transport, it prints the port that it takes."""

import socket
import sys
from dataclasses import dataclass

library, transport = sys.argv[1], sys.argv[2:]
if library == "fastmcp":
    from fastmcp import Context
    from fastmcp import FastMCP as Server
    from fastmcp.exceptions import ToolError
else:
    from mcp.server.mcpserver import Context
    from mcp.server.mcpserver import MCPServer as Server
    from mcp.server.mcpserver.exceptions import ToolError

server = Server("sample")


@dataclass
class Sum:
    total: int


@server.tool(annotations={"readOnlyHint": True, "title": "Add"})
async def add(a: int, b: int, ctx: Context) -> Sum:
    """Add two integers."""
    await ctx.report_progress(1, 2, "halfway")
    return Sum(a + b)


@server.tool()
def fail() -> str:
    raise ToolError("the ledger is closed")


@server.resource("notes://{title}")
def note(title: str) -> str:
    return f"the note {title}"


@server.prompt()
def greet(name: str) -> str:
    return f"Greet {name}."


if not transport:
    server.run(**({"show_banner": False} if library == "fastmcp" else {}))
else:
    import uvicorn

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    if transport == ["oauth"]:
        from fastmcp.server.auth.providers.in_memory import InMemoryOAuthProvider
        from mcp.server.auth.settings import ClientRegistrationOptions

        registration = ClientRegistrationOptions(enabled=True)
        server.auth = InMemoryOAuthProvider(
            base_url=f"http://127.0.0.1:{port}", client_registration_options=registration
        )
    if library == "fastmcp":
        app = server.http_app()
    else:
        app = server.sse_app() if transport == ["sse"] else server.streamable_http_app()
    print(port, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
