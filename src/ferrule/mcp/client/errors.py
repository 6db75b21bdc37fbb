"""This module defines the errors for requests that get no MCP response.

Each message is worded to follow the server's name.
"""

from ferrule.core.errors import ToolError
from ferrule.mcp.protocol.messages import ProtocolError


class Disconnected(ToolError):
    """The connection to the server was lost. The server may have acted on the request."""


class Undelivered(Disconnected):
    """The connection had ended before the request, so it is safe to send again on a new one."""


class Unreachable(ToolError):
    """The program could not be started, or the host could not be reached."""


class Unauthorized(ToolError):
    """The server requires credentials that it did not get."""


class LoginRequired(Unauthorized):
    """The server requires a login from a caller who is not at this machine."""


class Rejected(ToolError):
    """The server sent an HTTP response that holds no MCP message."""


def unreadable(cause: Exception) -> Disconnected:
    """Return the error for a response that is not valid JSON-RPC, or is too large."""
    return Disconnected(f"sent an answer that cannot be read. {cause}")


def describe_failure(error: Exception) -> str:
    """Return a sentence that says why a server could not be started or listed."""
    if isinstance(error, TimeoutError):
        return "The server did not answer in time."
    if isinstance(error, ToolError):
        return f"The server {error}"
    if isinstance(error, ProtocolError):
        return f"The server answered with an error: {error}"
    return f"The server returned an invalid MCP response ({type(error).__name__}: {error})."
