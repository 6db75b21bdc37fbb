"""This module defines what Ferrule's server needs from a skill that proxies another MCP server."""

from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from msgspec import Struct

from ferrule.core.data import Json
from ferrule.core.verdict import Caller

LOGIN_PATH = "/upstream-login/"
"""A browser is redirected to this path after a caller logs in to an upstream server."""

Purpose = Literal["opening", "list", "lookup"]
"""A Purpose says what a host wants: to connect, to get a list, or to look up a name not yet known."""


class UpstreamStatus(Struct, frozen=True):
    """An UpstreamStatus reports the health of an upstream server.

    Args:
        state: `idle` means that the server works, but that no caller has an instance at the moment.
        error: The last failure, with secrets masked. It stays after the server has recovered.
        instances: How many processes or sessions are up.
    """

    state: Literal["starting", "running", "idle", "failed"]
    error: str | None = None
    instances: int = 0


class Upstream(Protocol):
    """An Upstream is the MCP server behind a skill."""

    public_url: str | None
    """This is the URL at which browsers reach the Ferrule server that serves the skill, if it is known."""

    def status(self) -> UpstreamStatus: ...

    async def login_code(self, path: str, query: str) -> str | None:
        """Return the code to show a browser that has come back to `LOGIN_PATH`, if it was expected."""

    def expect_hosts(self, *, has_auth: bool) -> None:
        """Declare, before the skill opens, that MCP hosts will call it, so that opening does not wait."""

    def set_workspace(self, root: Path, rules_on: Callable[[str], Sequence[Any]]) -> None:
        """Pass on, before the skill opens, the workspace and a function that returns the rules on a tool."""

    async def started(self) -> None:
        """Wait for the server's first start, but no longer than its `wait` setting."""

    def prepare(
        self, caller: Caller, capabilities: Json, purpose: Purpose
    ) -> Coroutine[Any, Any, None] | None:
        """Prepare for a host's request. If the lists are still loading, return a short wait to await."""
