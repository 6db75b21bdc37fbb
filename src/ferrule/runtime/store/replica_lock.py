"""The scheduler's lock, held across replicas as an advisory lock of PostgreSQL."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic
from typing import Any

import psycopg

from ferrule.runtime.locks import FairLock
from ferrule.runtime.store.database import QUERY_SECONDS, Unavailable, pause

LEASE_SECONDS = 0.02
"""For this long, calls that wait here come in under one hold. Then the other replicas get their chance."""


class LockConnection:
    """A LockConnection is a connection that holds locks, with a thread that runs its statements in order."""

    def __init__(self, connect: Callable[[], Any]) -> None:
        self._connect = connect
        self._connection: Any = None
        self._thread = ThreadPoolExecutor(1, "ferrule-locks")

    async def run(self, action: Callable[[Any], bool]) -> bool:
        try:
            async with asyncio.timeout(QUERY_SECONDS):
                return await asyncio.wrap_future(self._thread.submit(self._run, action))
        except (psycopg.Error, TimeoutError) as error:
            raise Unavailable from error

    def run_later(self, action: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # It has closed, which frees every lock.
            self._thread.submit(action)

    def close(self) -> None:
        self.run_later(lambda: self._connection and self._connection.close())
        self._thread.shutdown(wait=False)

    def _run(self, action: Callable[[Any], bool]) -> bool:
        if self._connection:
            try:
                return action(self._connection)
            except psycopg.Error:  # It may just be from before the database restarted.
                self._connection.close()
        self._connection = self._connect()
        return action(self._connection)


class _Hold:
    """One taking of an advisory lock. Its methods run in the thread of a `LockConnection`.

    A replica that waits holds the next number, the gate, so that a busy one cannot starve it.
    """

    def __init__(self, number: int, shared: bool) -> None:
        self.shared, self.expires = shared, 0.0
        self._number, self._mode = number, "_shared" if shared else ""
        self._connection: Any = None
        self._has: str | None = None

    def attempt(self, connection: Any) -> bool:
        has_gate = self._has == "gate" and connection is self._connection
        [self._has] = connection.execute(
            "SELECT CASE WHEN NOT (%(has_gate)s OR pg_try_advisory_lock(%(gate)s)) THEN NULL"
            f" WHEN NOT pg_try_advisory_lock{self._mode}(%(lock)s) THEN 'gate'"
            " WHEN pg_advisory_unlock(%(gate)s) THEN 'lock' END",
            {"has_gate": has_gate, "gate": self._number + 1, "lock": self._number},
        ).fetchone()
        self._connection, self.expires = connection, monotonic() + LEASE_SECONDS
        return bool(self._has == "lock")

    def end(self) -> None:
        try:
            if self._has == "lock":
                self._connection.execute(f"SELECT pg_advisory_unlock{self._mode}(%s)", [self._number])
            elif self._has == "gate":
                self._connection.execute("SELECT pg_advisory_unlock(%s)", [self._number + 1])
        except psycopg.Error:
            self._connection.close()  # The other way to free it.


class ReplicaLock:
    """Takes turns within this process, and then with the others. Waiting raises `Unavailable`."""

    def __init__(self, connection: LockConnection, number: int) -> None:
        self._connection = connection
        self._number = number
        self._local = FairLock()
        self._entering = asyncio.Lock()
        self._hold: _Hold | None = None
        self._waiting = self._inside = 0

    def acquire_nowait(self, shared: bool) -> bool:
        is_taken = self._covers(shared) and self._local.acquire_nowait(shared)
        self._inside += is_taken
        return is_taken

    async def acquire(self, shared: bool) -> None:
        self._waiting += 1
        try:
            await self._local.acquire(shared)
            try:
                async with self._entering:  # Readers that come in together need only one hold.
                    if not self._covers(shared):
                        await self._renew(shared)
            except BaseException:
                self._local.release()
                raise
            self._inside += 1
        finally:
            self._waiting -= 1
            self._end_unused_hold()

    def release(self) -> None:
        self._inside -= 1
        self._end_unused_hold()
        self._local.release()

    def _covers(self, shared: bool) -> bool:
        hold = self._hold
        return hold is not None and (shared or not hold.shared) and monotonic() < hold.expires

    async def _renew(self, shared: bool) -> None:
        if not self._inside:
            self._end_hold()
        hold, since = _Hold(self._number, shared), monotonic()
        try:
            while not await self._connection.run(hold.attempt):
                await pause(since)
        except BaseException:
            self._connection.run_later(hold.end)
            raise
        self._end_hold()  # Readers that are still inside go on under the new one.
        self._hold = hold

    def _end_unused_hold(self) -> None:
        if not self._inside and not (self._waiting and self._covers(shared=True)):
            self._end_hold()

    def _end_hold(self) -> None:
        if self._hold:
            self._connection.run_later(self._hold.end)
            self._hold = None
