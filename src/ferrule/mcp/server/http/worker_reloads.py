"""Reload all the workers of a server, or none of them.

Only a worker can tell whether a config's servers start, and only the parent's config goes to a worker that
replaces another. So a reload is a two-phase commit: each worker prepares the config and votes, and the parent
decides. On its pipe a worker gets the number of a round, and later the problem that ended it, or None.
"""

import asyncio
import time
from contextlib import AbstractAsyncContextManager, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from ferrule.core.errors import SetupError
from ferrule.core.masking import mask
from ferrule.mcp.server.reloading import WATCH_SECONDS, Config, Reloader

VOTE_SECONDS = 180
_CHANGED = "changed"
"""A worker sends this when it sees that a source has changed."""


class _Vote(NamedTuple):
    round: int
    version: object = None
    problem: str | None = None


class Coordinator:
    """A Coordinator is the parent's side of the reloads. It never waits for a worker."""

    def __init__(self, reloader: Reloader | None) -> None:
        self.pipes: list[Connection] = []
        self.is_wanted = False
        self._reloader = reloader
        self._round = 0
        self._config: Config | None = None
        self._awaited: set[Connection] = set()
        self._deadline = 0.0

    @property
    def is_deciding(self) -> bool:
        return self._config is not None

    def end_round_if_due(self) -> None:
        """End the round if its votes are in or overdue."""
        if self._config and not self._awaited:
            self._commit(self._config)
        elif self._config and time.monotonic() > self._deadline:
            self._decide(f"A worker was not ready for it within {VOTE_SECONDS} s.")

    def read(self, pipe: Connection) -> None:
        """Take a worker's message."""
        try:
            message = pipe.recv()
        except (EOFError, OSError):  # The pool sees the worker's end too, and calls `remove`.
            return
        if message == _CHANGED:
            self.is_wanted |= not self.is_deciding  # In a round, the worker is about to read the change.
        elif self._config and message.round == self._round:
            self._awaited.discard(pipe)
            if message.problem is not None:
                self._decide(message.problem)
            elif message.version != self._config.version:
                self._decide("Its files changed while they were read, so they are read again.")
                self.is_wanted = True

    def remove(self, pipe: Connection, was_serving: bool) -> None:
        """Forget a worker that has ended. One that never served has no say, since it may need the reload."""
        self.pipes.remove(pipe)
        if was_serving and pipe in self._awaited:
            self._decide("A worker ended while it prepared the new config.")
        self._awaited.discard(pipe)
        pipe.close()

    def begin_round_if_wanted(self) -> None:
        """Have every worker prepare the config. No other round may be in progress."""
        if not (self.is_wanted and self._reloader):
            return
        self.is_wanted = False
        self._round += 1
        self._send(self._round)
        try:
            self._config = self._reloader.source.load()
        except Exception as error:
            self._decide(mask(str(error)))
            return
        self._awaited = set(self.pipes)
        self._deadline = time.monotonic() + VOTE_SECONDS

    def _commit(self, config: Config) -> None:
        assert self._reloader
        try:
            self._reloader.swap_closed(config)
        except Exception as error:
            self._decide(mask(str(error)))
        else:
            self._decide(None)

    def _decide(self, problem: str | None) -> None:
        self._config = None
        self._awaited = set()
        self._send(problem)

    def _send(self, message: int | str | None) -> None:
        for pipe in self.pipes:
            with suppress(OSError):  # That worker has just ended.
                pipe.send(message)


class Voter:
    """A Voter is a worker's side of the reloads."""

    def __init__(self, reloader: Reloader, pipe: Connection) -> None:
        self._reloader = reloader
        self._pipe = pipe
        self._inbox: asyncio.Queue[Any] = asyncio.Queue()
        self._round = 0
        self._has_voted = False

    def running(self) -> AbstractAsyncContextManager[None]:
        """Until the block ends, take part in each round."""
        return self._reloader.running(self._take_part)

    async def _take_part(self) -> None:
        asyncio.get_running_loop().add_reader(self._pipe.fileno(), self._receive)
        while True:
            await self._ask_for_round_on_change()
            self._round = await self._inbox.get()
            self._has_voted = False
            problem = await self._reloader.reload(self._agree)
            if not self._has_voted:
                await self._vote(_Vote(self._round, problem=problem))

    async def _ask_for_round_on_change(self) -> None:
        """If the sources are watched, wait until a round has begun or has been asked for."""
        has_changed = self._reloader.source.has_changed
        while has_changed and self._inbox.empty():
            is_changed = has_changed()
            await asyncio.sleep(WATCH_SECONDS)  # An editor may still be writing.
            if is_changed and self._inbox.empty():
                self._send(_CHANGED)
                return

    async def _agree(self, config: Config) -> None:
        problem = await self._vote(_Vote(self._round, config.version))
        if problem is not None:
            raise SetupError(problem)

    async def _vote(self, vote: _Vote) -> str | None:
        """Send a vote, and return the parent's decision."""
        self._has_voted = True
        self._send(vote)
        problem: str | None = await self._inbox.get()
        return problem

    def _send(self, message: _Vote | str) -> None:
        with suppress(OSError):  # The parent has ended, so this worker is stopping.
            self._pipe.send(message)

    def _receive(self) -> None:
        try:
            self._inbox.put_nowait(self._pipe.recv())
        except (EOFError, OSError):
            asyncio.get_running_loop().remove_reader(self._pipe.fileno())
