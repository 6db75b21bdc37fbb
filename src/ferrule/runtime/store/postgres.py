"""This module implements `Database` on PostgreSQL, for replicas on several machines."""

import asyncio
import threading
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import psycopg
from psycopg_pool import ConnectionPool

from ferrule.core.masking import log, secret
from ferrule.runtime.store.database import CONNECTIONS, Database, lock_number
from ferrule.runtime.store.replica_lock import LockConnection, ReplicaLock
from ferrule.system import postgres
from ferrule.system.threads import in_thread

LOCK_CONNECTIONS = 3
CHECK_SECONDS = 0.5
POOL_SECONDS = 2
"""The pool tries to connect for this long. Its pauses grow, so a longer time would delay recovery."""
GRACE_CHECKS = 7
"""A living process loses its lock when the database restarts, and has this many checks to take it again."""
_SET_UP_LOCK = -0x66657272756C65  # It is negative, so no process has this number.


class Postgres(Database):
    errors = psycopg.Error

    def __init__(self, url: str) -> None:
        secret(unquote(urlsplit(url).password or ""))
        self.url = f"postgresql://{url.partition('://')[2]}"

    async def close(self) -> None:
        self._closing.set()
        for connection in self._lock_connections:
            connection.close()
        await in_thread(self._pool.close, CHECK_SECONDS)

    def create(self, tables: str) -> None:
        with self._connect() as connection, connection.transaction():
            connection.execute("SELECT pg_advisory_xact_lock(%s)", [_SET_UP_LOCK])
            connection.execute(tables)

    async def has_gone(self, process: str) -> bool:
        for _ in range(GRACE_CHECKS):
            [(is_free,)] = await self.query("SELECT pg_try_advisory_xact_lock(?)", int(process, 16))
            if not is_free:
                return False
            await asyncio.sleep(CHECK_SECONDS)
        return True

    def new_lock(self, conversation: str, name: str) -> ReplicaLock:
        number = lock_number(conversation, name)
        return ReplicaLock(self._lock_connections[number // 2 % LOCK_CONNECTIONS], number)

    def _open(self) -> None:
        presence = self._locked_connection()
        self._is_unreachable = False
        self._pool = ConnectionPool(
            self.url,
            kwargs=postgres.OPTIONS,
            min_size=1,
            max_size=CONNECTIONS,
            timeout=POOL_SECONDS,
            reconnect_timeout=POOL_SECONDS,
            open=True,
        )
        self._lock_connections = [LockConnection(self._locked_connection) for _ in range(LOCK_CONNECTIONS)]
        self._closing = threading.Event()
        # This has its own thread, so that a tool that blocks the loop does not make the process look dead.
        arguments = presence, self._closing
        threading.Thread(
            target=self._keep_presence, args=arguments, name="ferrule-presence", daemon=True
        ).start()

    def _locked_connection(self) -> Any:
        """Return a connection for locks. Other processes count this one as alive while any such is open."""
        connection = self._connect()
        try:
            for name, value in postgres.KEEPALIVES.items():
                connection.execute(f"SET tcp_{name} = {value}")
            connection.execute("SELECT pg_advisory_lock_shared(%s)", [int(self.process, 16)])
        except psycopg.Error:
            connection.close()
            raise
        return connection

    def _keep_presence(self, connection: Any, closing: threading.Event) -> None:
        """Check the connection that shows this process to be alive, and replace it when it breaks."""
        while not closing.wait(CHECK_SECONDS):
            if connection.closed:
                with suppress(psycopg.Error):
                    connection = self._locked_connection()
                    self._is_unreachable = False
                    log.warning("The shared database is back.")
                continue
            try:
                connection.execute("SELECT 1")
            except psycopg.Error as error:
                self._is_unreachable = True
                log.warning("The shared database is away: %s", " ".join(str(error).split()))
                connection.close()
        connection.close()

    def _query(self, statement: str, values: tuple[object, ...]) -> list[Any]:
        if self._is_unreachable:
            raise psycopg.OperationalError("the database cannot be reached")
        try:
            return self._query_once(statement, values)
        except psycopg.OperationalError:
            self._pool.check()  # Its connections may just be from before the database restarted.
            return self._query_once(statement, values)

    def _query_once(self, statement: str, values: tuple[object, ...]) -> list[Any]:
        with self._pool.connection() as connection:
            return postgres.execute(connection, statement, values)

    def _connect(self) -> Any:
        return psycopg.connect(self.url, **postgres.OPTIONS)
