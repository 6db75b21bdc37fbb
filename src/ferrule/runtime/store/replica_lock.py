"""This module defines the scheduler's lock across replicas, as an advisory lock of PostgreSQL."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import monotonic
from typing import Any, Literal

import psycopg

from ferrule.runtime.locks import FairLock
from ferrule.runtime.store.database import QUERY_SECONDS, Unavailable, back_off

LEASE_SECONDS = 0.02
"""For this long, a replica's waiting calls share one lease. Then the other replicas get their chance."""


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
        self.run_later(self._disconnect)
        self._thread.shutdown(wait=False)

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()

    def _run(self, action: Callable[[Any], bool]) -> bool:
        if self._connection:
            try:
                return action(self._connection)
            except psycopg.Error:  # It may just be from before the database restarted.
                self._connection.close()
        self._connection = self._connect()
        return action(self._connection)


class _Lease:
    """A _Lease is one acquisition of an advisory lock. Its methods run in the thread of a `LockConnection`.

    A replica that waits locks the next number, the turnstile, so that a busy replica cannot starve it.
    """

    def __init__(self, number: int, shared: bool) -> None:
        self.shared = shared
        self.expires = 0.0
        self._number = number
        self._suffix = "_shared" if shared else ""
        self._connection: Any = None
        self._acquired: Literal["turnstile", "lock"] | None = None

    def attempt(self, connection: Any) -> bool:
        """Try to take the turnstile and then the lock, and return whether the lock was taken."""
        has_turnstile = self._acquired == "turnstile" and connection is self._connection
        [self._acquired] = connection.execute(
            "SELECT CASE WHEN NOT (%(has_turnstile)s OR pg_try_advisory_lock(%(turnstile)s)) THEN NULL"
            f" WHEN NOT pg_try_advisory_lock{self._suffix}(%(lock)s) THEN 'turnstile'"
            " WHEN pg_advisory_unlock(%(turnstile)s) THEN 'lock' END",
            {"has_turnstile": has_turnstile, "turnstile": self._number + 1, "lock": self._number},
        ).fetchone()
        self._connection = connection
        self.expires = monotonic() + LEASE_SECONDS
        return bool(self._acquired == "lock")

    def end(self) -> None:
        try:
            if self._acquired == "lock":
                self._connection.execute(f"SELECT pg_advisory_unlock{self._suffix}(%s)", [self._number])
            elif self._acquired == "turnstile":
                self._connection.execute("SELECT pg_advisory_unlock(%s)", [self._number + 1])
        except psycopg.Error:
            self._connection.close()  # Closing the connection frees its locks too.


class ReplicaLock:
    """A ReplicaLock orders calls within this process, and then across replicas. It raises `Unavailable`."""

    def __init__(self, connection: LockConnection, number: int) -> None:
        self._connection = connection
        self._number = number
        self._local = FairLock()
        self._entering = asyncio.Lock()
        self._lease: _Lease | None = None
        self._waiting = 0
        self._holders = 0

    def acquire_nowait(self, shared: bool) -> bool:
        if self._lease_covers(shared) and self._local.acquire_nowait(shared):
            self._holders += 1
            return True
        return False

    async def acquire(self, shared: bool) -> None:
        self._waiting += 1
        try:
            await self._local.acquire(shared)
            try:
                async with self._entering:  # Readers that come in together need only one lease.
                    if not self._lease_covers(shared):
                        await self._renew(shared)
            except BaseException:
                self._local.release()
                raise
            self._holders += 1
        finally:
            self._waiting -= 1
            self._end_unused_lease()

    def release(self) -> None:
        self._holders -= 1
        self._end_unused_lease()
        self._local.release()

    def _lease_covers(self, shared: bool) -> bool:
        lease = self._lease
        return lease is not None and (shared or not lease.shared) and monotonic() < lease.expires

    async def _renew(self, shared: bool) -> None:
        if not self._holders:
            self._end_lease()
        lease = _Lease(self._number, shared)
        since = monotonic()
        try:
            while not await self._connection.run(lease.attempt):
                await back_off(since)
        except BaseException:
            self._connection.run_later(lease.end)
            raise
        self._end_lease()  # Readers that still run continue under the new lease.
        self._lease = lease

    def _end_unused_lease(self) -> None:
        if not self._holders and not (self._waiting and self._lease_covers(shared=True)):
            self._end_lease()

    def _end_lease(self) -> None:
        if self._lease:
            self._connection.run_later(self._lease.end)
            self._lease = None
