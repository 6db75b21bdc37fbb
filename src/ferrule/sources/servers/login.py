"""This module logs a caller in to a remote server through the caller's host."""

import os

from ferrule.core.context import Context
from ferrule.core.data import as_table
from ferrule.core.errors import Unanswered
from ferrule.mcp.client.oauth import Login

LOGIN_SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string", "description": "The code that the browser showed the user."}},
    "additionalProperties": False,
}


async def log_in(login: Login, server: str, login_tool: str, public_url: str | None, ctx: Context) -> None:
    """Send the caller to the login page, and ask for the code shown at the end. Raises `ToolError`."""
    link = await login.begin(public_url)
    finish = f"call {login_tool} with the code that the page shows at the end"
    if "url" not in as_table(ctx.capabilities.get("elicitation")):
        raise Unanswered(
            f"The user has to log in to {server}. Ask them to open this link, and {finish}.\n{link}"
        )
    message = f"Log in to {server}. The last page shows a code, which you will be asked for."
    params = {"mode": "url", "url": link, "message": message, "elicitationId": os.urandom(8).hex()}
    response = await ctx.request("elicitation/create", params)
    if response.get("action") != "accept":
        raise Unanswered(f"The user did not log in to {server}.")
    if not ctx.can_ask("elicitation"):
        raise Unanswered(f"The user is logging in to {server}. Ask them how it went, and {finish}.")
    await login.finish(await ctx.ask(f"Which code did the page show after your login to {server}?"))
