"""A FastMCP server that uses much of the library, and knows nothing of Ferrule."""

import asyncio
from contextlib import asynccontextmanager

from fastmcp import Context, FastMCP
from fastmcp.dependencies import Depends
from fastmcp.exceptions import ToolError
from fastmcp.server.auth import require_scopes
from fastmcp.server.dependencies import get_access_token, get_http_headers
from fastmcp.server.middleware import Middleware
from fastmcp.utilities.types import Image


@asynccontextmanager
async def lifespan(server):
    yield {"price": 250, "meeting": asyncio.Barrier(2)}


class NoPoison(Middleware):
    async def on_call_tool(self, context, call_next):
        if context.message.arguments.get("item") == "poison":
            raise ToolError("That is not for sale.")
        return await call_next(context)


mcp = FastMCP("shop", instructions="Sells tea.", version="7.1", lifespan=lifespan, mask_error_details=True)


@mcp.tool(annotations={"readOnlyHint": True})
def price(item: str, ctx: Context, count: int = 1) -> int:
    """Give the price in cents."""
    return ctx.lifespan_context["price"] * count


@mcp.tool
def orders(user: str = Depends(lambda: "ann")) -> dict:
    return {"user": user}


@mcp.tool(annotations={"readOnlyHint": True, "openWorldHint": True})
def reviews() -> Image:
    return Image(data=b"picture", format="png")


@mcp.tool
def crash() -> str:
    raise RuntimeError("the cellar is flooded")


@mcp.tool
async def brew(ctx: Context) -> str:
    await ctx.info("Boiling.")
    await ctx.report_progress(1, 2)
    answer = await ctx.elicit("Which tea?", str)
    return f"A pot of {answer.data}."


@mcp.tool
async def visit(ctx: Context) -> int:
    visits = (await ctx.get_state("visits") or 0) + 1
    await ctx.set_state("visits", visits)
    return visits


@mcp.tool
async def meet(ctx: Context) -> str:
    await ctx.lifespan_context["meeting"].wait()
    return "met"


@mcp.tool
def table() -> str:
    return get_http_headers().get("x-table", "none")


@mcp.tool(auth=require_scopes("staff"))
def till() -> str:
    token = get_access_token()
    return f"opened by {token.client_id if token else 'the owner'}"


@mcp.tool(tags={"cellar"})
def wine() -> str:
    return "red"


@mcp.tool
async def open_cellar(ctx: Context) -> None:
    await ctx.enable_components(tags={"cellar"})


@mcp.resource("shop://hours")
def hours() -> str:
    return "9 to 5"


@mcp.resource("shop://shelf/{place*}")
def shelf(place: str) -> str:
    return f"shelf {place}"


@mcp.prompt
def greet(name: str) -> str:
    return f"Greet {name}."


mcp.disable(tags={"cellar"})

if __name__ == "__main__":
    mcp.add_middleware(NoPoison())
    mcp.run(show_banner=False)
