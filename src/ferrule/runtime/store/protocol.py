"""This module defines `Store`, the one interface to all that is remembered about conversations."""

from typing import Protocol

from ferrule.core.taint import Taint
from ferrule.runtime.locks import Lock

DAY = 24 * 3600
IDLE_SECONDS = 30 * DAY
"""A conversation's taint is kept for this long after its last call."""


class Store(Protocol):
    """A Store keeps each conversation's taint, records and locks. Its methods may raise `ToolError`.

    Records (grants, stored results, files read) may be forgotten, which costs at most a prompt or a
    second read. Forgetting taint would open the taint gate, so it goes only after `IDLE_SECONDS`.
    """

    url: str | None
    """This is the URL of the PostgreSQL database that replicas share, if there is one."""

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    async def taint(self, conversation: str) -> Taint: ...

    async def add_taint(self, conversation: str, taint: Taint) -> None: ...

    async def get(self, conversation: str, key: str) -> str | None: ...

    async def put(self, conversation: str, key: str, value: str) -> None: ...

    async def forget(self, conversation: str) -> None:
        """Drop a conversation's taint and records."""

    def lock(self, conversation: str, name: str) -> Lock:
        """Return a lock for all the processes that share the store. One name always gives one lock."""

    def keep_taint_across_restarts(self, server: str) -> None:
        """Load the taint that an earlier process of a server saved, and save all taint for the next."""


def caller_of(conversation: str) -> str:
    """Return the caller's id from a conversation's key, which starts with that id's length and the id."""
    length, _, rest = conversation.partition(":")
    return rest[: int(length)] if length.isdecimal() else ""
