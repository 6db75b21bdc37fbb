"""This module defines `Conversation`, which records what one model has read and orders its calls."""

import time
from collections.abc import Awaitable

from ferrule.core.taint import Taint
from ferrule.core.transform import Route
from ferrule.core.verdict import Caller
from ferrule.policy.taint import has_label
from ferrule.runtime.locks import Lock
from ferrule.runtime.store.protocol import Store

ONE_SHOT = "command-line"
"""This is the id of the conversation in which the command line makes a single call."""


class Conversation:
    """A Conversation is one caller's view of the store: its taint, its records and its locks.

    Args:
        is_ordered: True if its calls are known to come from one model, so that they run in order. Otherwise
            they may come from any number of clients, and never wait for each other.
    """

    def __init__(self, store: Store, caller: Caller, id: str, is_ordered: bool = True) -> None:
        self.store = store
        self.caller = caller
        self.id = id
        self.is_ordered = is_ordered
        self.key = f"{len(caller.id)}:{caller.id}:{id}"
        """The key names the conversation in the store. No choice of id reaches another caller's."""
        self.client_name: str | None = None
        """This is the name of its MCP client, if that client may start a new session for each call."""
        self._locks: dict[str, Lock] = {}

    def taint(self) -> Awaitable[Taint]:
        return self.store.taint(self.key)

    async def add_taint(self, taint: Taint) -> None:
        """Record the taint of something that the model is about to be shown."""
        await self.store.add_taint(self.key, taint)
        if has_label(taint, "untrusted"):
            # A second page from one origin adds no label, so only the time shows that it was read.
            await self.records("taint").put("untrusted at", str(time.time()))

    async def inherit_taint(self, taint: Taint) -> None:
        """Take over the taint of what the same model read earlier, in another session or process."""
        await self.store.add_taint(self.key, taint)

    async def last_untrusted_at(self) -> float:
        """Return the time at which the model was last shown untrusted input, or 0."""
        return float(await self.records("taint").get("untrusted at") or 0)

    async def forget(self) -> None:
        await self.store.forget(self.key)

    def for_nested_calls(self) -> "Conversation":
        """Return the conversation for the calls that a tool makes. Code mode overrides this."""
        return self

    def for_authorizing(self, route: Route) -> "Conversation":
        """Return the conversation in which to judge what a tool passes to `ctx.authorize`."""
        return self.for_nested_calls()

    def script_state(self) -> dict[str, str]:
        """Return what tools keep about the running script. Code mode overrides this."""
        return {}

    def records(self, kind: str) -> "Records":
        return Records(self.store, self.key, kind)

    def lock(self, name: str) -> Lock:
        if name not in self._locks:
            self._locks[name] = self.store.lock(self.key, name)
        return self._locks[name]


class Records:
    """Records are one conversation's stored strings of one kind, such as its grants."""

    def __init__(self, store: Store, conversation: str, kind: str) -> None:
        self._store = store
        self._conversation = conversation
        self._kind = kind

    async def get(self, key: str) -> str | None:
        return await self._store.get(self._conversation, f"{self._kind}:{key}")

    async def put(self, key: str, value: str) -> None:
        await self._store.put(self._conversation, f"{self._kind}:{key}", value)
