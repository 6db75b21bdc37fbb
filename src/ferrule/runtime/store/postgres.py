"""PostgreSQL, for replicas on several machines."""

import asyncio
import threading
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import psycopg

from ferrule.core.masking import log, secret
from ferrule.runtime.store.database import QUERY_SECONDS, Database, lock_number
from ferrule.runtime.store.replica_lock import Keeper, ReplicaLock

KEEPERS = 3
CHECK_SECONDS = 0.5
GRACE_CHECKS = 7
"""A living process loses its lock when the database restarts, and has this many checks to take it again."""
_SET_UP_LOCK = -0x66657272756C65  # Negative, so it is no process's.
# Either end notices within half a minute that the other's machine has vanished.
_KEEPALIVES = {"keepalives_idle": 10, "keepalives_interval": 5, "keepalives_count": 3}


class Postgres(Database):
    errors = psycopg.Error

    def __init__(self, url: str) -> None:
        secret(unquote(urlsplit(url).password or ""))
        self.url = f"postgresql://{url.partition('://')[2]}"

    async def close(self) -> None:
        self._closing.set()
        for each in self._keepers:
            each.close()
        await super().close()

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
        return ReplicaLock(self._keepers[number // 2 % KEEPERS], number)

    def _announce(self) -> None:
        self._keepers = [Keeper(self._locked_connection) for _ in range(KEEPERS)]
        self._closing = threading.Event()
        # A thread of its own, so that a tool which keeps the loop busy does not make the process look dead.
        arguments = self._locked_connection(), self._closing
        threading.Thread(target=self._stay, args=arguments, name="ferrule-presence", daemon=True).start()

    def _locked_connection(self) -> Any:
        """One to keep locks on. The others take this process for alive while any of these is open."""
        connection = self._connect()
        try:
            for name, value in _KEEPALIVES.items():
                connection.execute(f"SET tcp_{name} = {value}")
            connection.execute("SELECT pg_advisory_lock_shared(%s)", [int(self.process, 16)])
        except psycopg.Error:
            connection.close()
            raise
        return connection

    def _stay(self, connection: Any, closing: threading.Event) -> None:
        while not closing.wait(CHECK_SECONDS):
            if connection.closed:
                with suppress(psycopg.Error):
                    connection = self._locked_connection()
                    log.warning("The shared database is back.")
                continue
            try:
                connection.execute("SELECT 1")
            except psycopg.Error as error:
                log.warning("The shared database is away: %s", " ".join(str(error).split()))
                connection.close()
        connection.close()

    def _in_dialect(self, statement: str) -> str:
        return statement.replace("?", "%s")

    def _connect(self) -> Any:
        options: dict[str, Any] = {
            "connect_timeout": QUERY_SECONDS,
            "tcp_user_timeout": 30_000,
            **_KEEPALIVES,
        }
        return psycopg.connect(self.url, autocommit=True, **options)
