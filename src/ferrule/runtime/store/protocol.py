"""The one interface to all that is remembered about conversations."""

from typing import Protocol

from ferrule.core.taint import Taint
from ferrule.runtime.locks import Lock

DAY = 24 * 3600
IDLE_SECONDS = 30 * DAY
"""How long a conversation's marks are kept after its last call."""


class Store(Protocol):
    """A Store keeps each conversation's marks, records and locks. Its methods may raise `ToolError`.

    Records (grants, stored results, files read) may be forgotten, which costs at most a prompt or a
    second read. Forgetting marks would open the taint gate, so they go only after `IDLE_SECONDS`.
    """

    url: str | None
    """The URL of the PostgreSQL database that replicas share, if there is one."""

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    async def taint(self, conversation: str) -> Taint: ...

    async def add_taint(self, conversation: str, taint: Taint) -> None: ...

    async def get(self, conversation: str, key: str) -> str | None: ...

    async def put(self, conversation: str, key: str, value: str) -> None: ...

    async def forget(self, conversation: str) -> None:
        """Drop a conversation's marks and records."""

    def lock(self, conversation: str, name: str) -> Lock:
        """Return a lock that reaches as far as the store does. It is the same object while anyone has it."""

    def keep_taint_across_restarts(self, server: str) -> None:
        """Take up the marks that an earlier process of a server left, and leave them for the next."""


def caller_of(conversation: str) -> str:
    """A conversation's key starts with the length of its caller's id, and then that id."""
    length, _, rest = conversation.partition(":")
    return rest[: int(length)] if length.isdecimal() else ""
