"""What a skill offers to Ferrule's own server when another MCP server stands behind it."""

from collections.abc import Coroutine
from typing import Any, Literal, Protocol

from msgspec import Struct

from ferrule.core.data import Json
from ferrule.core.verdict import Caller

LOGIN_PATH = "/upstream-login/"
"""Where a browser comes back to from a caller's login to an upstream."""

Purpose = Literal["opening", "list", "lookup"]
"""What a host wants: to connect, to be given a list, or something by a name that is not known yet."""


class UpstreamStatus(Struct, frozen=True):
    """An UpstreamStatus says how a server is doing.

    Args:
        state: `idle` means that it works, and that no caller has an instance just now.
        error: The last failure, with secrets masked. It stays after the server has recovered.
        instances: How many processes or sessions are up.
    """

    state: Literal["starting", "running", "idle", "failed"]
    error: str | None = None
    instances: int = 0


class Upstream(Protocol):
    """An Upstream is the MCP server behind a skill."""

    public_url: str | None
    """Where browsers reach the Ferrule server that serves the skill, if that is known."""

    def status(self) -> UpstreamStatus: ...

    async def login_code(self, path: str, query: str) -> str | None:
        """Return the code to show a browser that has come back to `LOGIN_PATH`, if it was expected."""

    def expect_hosts(self, *, has_auth: bool) -> None:
        """Say, before the skill opens, that MCP hosts will call it. Opening then waits for nothing."""

    async def started(self) -> None:
        """Wait for the server's first start, but no longer than its `wait`."""

    def prepare(
        self, caller: Caller, capabilities: Json, purpose: Purpose
    ) -> Coroutine[Any, Any, None] | None:
        """Get ready for a host's request. Return a short wait if the lists are on their way."""
