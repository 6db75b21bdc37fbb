"""PostgreSQL, for replicas on several machines."""

import asyncio
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import psycopg

from ferrule.runtime.database import QUERY_SECONDS, Database, Unavailable
from ferrule.runtime.masking import log, secret
from ferrule.runtime.threads import in_thread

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

    async def open(self) -> None:
        await super().open()
        self._keeper = asyncio.create_task(self._stay_announced())

    async def close(self) -> None:
        self._keeper.cancel()
        self._presence.close()
        await super().close()

    def create(self, tables: str) -> None:
        with self._connect() as connection, connection.transaction():
            connection.execute("SELECT pg_advisory_xact_lock(%s)", [_SET_UP_LOCK])
            connection.execute(tables)

    async def has_gone(self, process: str) -> bool:
        for _ in range(GRACE_CHECKS):
            [(is_free,)] = await self.query("SELECT pg_try_advisory_xact_lock_shared(?)", int(process, 16))
            if not is_free:
                return False
            await asyncio.sleep(CHECK_SECONDS)
        return True

    def _announce(self) -> None:
        self._presence = self._connect()
        for name, value in _KEEPALIVES.items():
            self._presence.execute(f"SET tcp_{name} = {value}")
        self._presence.execute("SELECT pg_advisory_lock(%s)", [int(self.process, 16)])

    async def _stay_announced(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            try:
                await in_thread(self._presence.execute, "SELECT 1")
            except psycopg.Error as error:
                log.warning("%s (%s)", Unavailable(), " ".join(str(error).split()))
                await self._announce_again()
                log.warning("The shared database is back.")

    async def _announce_again(self) -> None:
        while True:
            self._presence.close()
            with suppress(psycopg.Error):
                return await in_thread(self._announce)
            await asyncio.sleep(CHECK_SECONDS)

    def _in_dialect(self, statement: str) -> str:
        return statement.replace("?", "%s")

    def _connect(self) -> Any:
        options: dict[str, Any] = {
            "connect_timeout": QUERY_SECONDS,
            "tcp_user_timeout": 30_000,
            **_KEEPALIVES,
        }
        return psycopg.connect(self.url, autocommit=True, **options)
