"""The ways in which a request can fail without the server's answer. Each text follows the server's name."""

from ferrule.core.errors import ToolError


class Disconnected(ToolError):
    """The server went away. It may have acted on the request."""


class Undelivered(Disconnected):
    """The connection had ended before the request, so it is safe to send again on a new one."""


class Unreachable(ToolError):
    """The program could not be started, or the host could not be reached."""


class Unauthorized(ToolError):
    """The server wants credentials that it did not get."""


class LoginRequired(Unauthorized):
    """The server wants a login from a caller who is not at this machine."""


class Rejected(ToolError):
    """An HTTP response that holds no MCP message."""


def unreadable(cause: Exception) -> Disconnected:
    return Disconnected(f"sent an answer that cannot be read. {cause}")
