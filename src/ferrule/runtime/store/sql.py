"""This module stores what is remembered about each conversation in a database that processes share."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from hashlib import sha256
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from ferrule.core.errors import SetupError, require_extra
from ferrule.core.taint import Taint, TaintLabel
from ferrule.policy.taint import merge_taint
from ferrule.runtime.locks import Lock
from ferrule.runtime.store.approvals import ApprovalStore
from ferrule.runtime.store.database import Database, Unavailable
from ferrule.runtime.store.journal import Journal
from ferrule.runtime.store.protocol import DAY, IDLE_SECONDS, caller_of
from ferrule.system.threads import in_thread

FORMAT = 1
SWEEP_SECONDS = 600
MAIL_SECONDS = 60
LARGE_RECORD_CHARACTERS = 4000
"""Larger records, such as stored results, count against their caller's share."""
MAX_LARGE_RECORDS_PER_CALLER = 1000
MAX_CHARACTERS_PER_CALLER = 64_000_000
_TABLES = """
CREATE TABLE IF NOT EXISTS ferrule_format (name TEXT PRIMARY KEY, version INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS ferrule_marks (
    conversation TEXT, key TEXT, mark BYTEA NOT NULL, added FLOAT NOT NULL, expires FLOAT NOT NULL,
    PRIMARY KEY (conversation, key));
CREATE TABLE IF NOT EXISTS ferrule_records (
    conversation TEXT, key TEXT, value BYTEA NOT NULL, expires FLOAT NOT NULL,
    PRIMARY KEY (conversation, key));
CREATE TABLE IF NOT EXISTS ferrule_large_records (
    conversation TEXT, key TEXT, caller TEXT NOT NULL, size INTEGER NOT NULL, added FLOAT NOT NULL,
    expires FLOAT NOT NULL, PRIMARY KEY (conversation, key));
CREATE INDEX IF NOT EXISTS ferrule_large_records_by_caller ON ferrule_large_records (caller);
CREATE TABLE IF NOT EXISTS ferrule_mail (
    address TEXT, id TEXT, body BYTEA NOT NULL, expires FLOAT NOT NULL, PRIMARY KEY (address, id))
"""


def store_from_url(url: str | os.PathLike[str]) -> "SqlStore":
    """Return the store in a PostgreSQL database, or in the SQLite file at a path."""
    if not isinstance(url, str) or not ("://" in url or "=" in url):
        from ferrule.runtime.store.sqlite import Sqlite

        file = Path(url).expanduser().resolve()
        if file.is_dir():
            raise SetupError(f"The state is a file, and {file} is a folder.")
        return SqlStore(Sqlite(file.with_name(f"{file.name}-locks"), file), file=file)
    if not url.startswith(("postgresql://", "postgres://")):
        raise SetupError("The state is a file's path, or a URL such as postgresql://host/database.")
    require_extra("postgres", "psycopg", "psycopg_pool")
    from ferrule.runtime.store.postgres import Postgres

    try:
        return SqlStore(Postgres(url), url)
    except ValueError as error:
        raise SetupError(f"The state's URL cannot be read: {error}") from None


@asynccontextmanager
async def open_approvals(state: str | os.PathLike[str] | None = None) -> AsyncIterator[ApprovalStore]:
    """Open the approvals of some shared state, or else those of this user's other runtimes."""
    if state is None:
        async with ApprovalStore() as approvals:
            yield approvals
        return
    store = store_from_url(state)
    if store.file and not store.file.exists():
        raise SetupError(f"There is no state at {store.file}.")
    await store.open()
    try:
        yield ApprovalStore(store.database)
    finally:
        await store.close()


class SqlStore:
    """A SqlStore is the `Store` that processes share. Its methods raise `Unavailable` during an outage."""

    def __init__(self, database: Database, url: str | None = None, file: Path | None = None) -> None:
        self.database = database
        self._journal: Journal | None = None
        self._locks: WeakValueDictionary[tuple[str, str], Lock] = WeakValueDictionary()
        self.url = url
        self.file = file
        """This is the SQLite file, if the user chose one."""
        self._query = database.query
        self._next_reads: dict[str, asyncio.Task[Taint]] = {}
        self._reads: dict[str, asyncio.Task[Taint]] = {}

    async def open(self) -> None:
        await self.database.open()
        try:
            with self.database.setting_up():
                await in_thread(self.database.create, _TABLES)
            await self._query("INSERT INTO ferrule_format VALUES ('state', ?) ON CONFLICT DO NOTHING", FORMAT)
            [(found,)] = await self._query("SELECT version FROM ferrule_format WHERE name = 'state'")
            if found != FORMAT:
                raise SetupError(f"The stored state has format {found}, and this Ferrule reads {FORMAT}.")
        except BaseException:
            await self.database.close()
            raise
        self._sweeper = asyncio.create_task(self._sweep())

    async def close(self) -> None:
        self._sweeper.cancel()
        if self._journal:
            self._journal.close()
        await self.database.close()

    def keep_taint_across_restarts(self, server: str) -> None:
        """Keep a journal beside the workers' default database, whose name changes with their skills."""
        self._journal = None if self.url or self.file else Journal(server)

    def lock(self, conversation: str, name: str) -> Lock:
        return self._locks.setdefault((conversation, name), self.database.new_lock(conversation, name))

    async def taint(self, conversation: str) -> Taint:
        """Read the taint. Calls that arrive together share a read, but never one that has already begun."""
        read = self._next_reads.get(conversation)
        if read is None:
            read = asyncio.create_task(self._read_in_order(conversation))
            read.add_done_callback(_retrieve_error)
            self._next_reads[conversation] = read
        return await asyncio.shield(read)

    async def _read_in_order(self, conversation: str) -> Taint:
        """Read after the earlier read has ended, so that calls reach the scheduler in order of arrival."""
        if earlier := self._reads.get(conversation):
            await asyncio.wait([earlier])
        self._reads[conversation] = self._next_reads.pop(conversation)
        try:
            taint = await self._read(_hashed(conversation))
            if self._journal:
                return merge_taint(taint, self._journal.taint_of(conversation, time.time() - IDLE_SECONDS))
            return taint
        finally:
            del self._reads[conversation]

    async def _read(self, name: str) -> Taint:
        rows = await self._query(
            "SELECT mark, expires FROM ferrule_marks WHERE conversation = ? ORDER BY added", name
        )
        # Labels are kept a day longer than they must be, so a busy conversation costs one write a day.
        if any(expires < time.time() + IDLE_SECONDS for _, expires in rows):
            await self._query(
                "UPDATE ferrule_marks SET expires = ? WHERE conversation = ?", _taint_expiry(), name
            )
        return tuple(msgspec.json.decode(label, type=TaintLabel) for label, _ in rows)

    async def add_taint(self, conversation: str, taint: Taint) -> None:
        if not taint:
            return
        known = await self.taint(conversation)
        new = merge_taint(known, taint)[len(known) :]
        if self._journal:
            self._journal.write(conversation, new)
        for label in map(msgspec.json.encode, new):
            row = _hashed(conversation), _hashed(label.decode()), label, time.time(), _taint_expiry()
            await self._query("INSERT INTO ferrule_marks VALUES (?, ?, ?, ?, ?) ON CONFLICT DO NOTHING", *row)

    async def get(self, conversation: str, key: str) -> str | None:
        rows = await self._query(
            "SELECT value FROM ferrule_records WHERE conversation = ? AND key = ?",
            _hashed(conversation),
            _hashed(key),
        )
        return rows[0][0].decode(errors="surrogatepass") if rows else None

    async def put(self, conversation: str, key: str, value: str) -> None:
        expires = time.time() + (DAY if key.startswith("result:") else IDLE_SECONDS)
        await self._query(
            "INSERT INTO ferrule_records VALUES (?, ?, ?, ?) ON CONFLICT (conversation, key)"
            " DO UPDATE SET value = excluded.value, expires = excluded.expires",
            *(_hashed(conversation), _hashed(key), value.encode(errors="surrogatepass"), expires),
        )
        if len(value) > LARGE_RECORD_CHARACTERS:
            await self._count_in_share(conversation, key, len(value), expires)

    async def _count_in_share(self, conversation: str, key: str, size: int, expires: float) -> None:
        """Note a large record, and drop its caller's oldest ones if they have more than their share."""
        caller = _hashed(caller_of(conversation))
        await self._query(
            "INSERT INTO ferrule_large_records VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (conversation, key)"
            " DO UPDATE SET size = excluded.size, added = excluded.added, expires = excluded.expires",
            *(_hashed(conversation), _hashed(key), caller, size, time.time(), expires),
        )
        excess = await self._query(
            "SELECT conversation, key FROM (SELECT conversation, key,"
            " COUNT(*) OVER newer AS place, SUM(size) OVER newer AS total FROM ferrule_large_records"
            " WHERE caller = ? WINDOW newer AS (ORDER BY added DESC)) AS ranked"
            " WHERE place > 1 AND (place > ? OR total > ?)",
            *(caller, MAX_LARGE_RECORDS_PER_CALLER, MAX_CHARACTERS_PER_CALLER),
        )
        for row in excess:
            for table in ("ferrule_records", "ferrule_large_records"):
                await self._query(f"DELETE FROM {table} WHERE conversation = ? AND key = ?", *row)

    async def forget(self, conversation: str) -> None:
        if self._journal:
            self._journal.forget(conversation)
        for table in ("ferrule_records", "ferrule_large_records", "ferrule_marks"):
            await self._query(f"DELETE FROM {table} WHERE conversation = ?", _hashed(conversation))

    async def post(self, address: str, body: bytes) -> None:
        """Leave a message for another process."""
        id = f"{time.monotonic_ns():020}-{os.urandom(8).hex()}"
        row = address, id, body, time.time() + MAIL_SECONDS
        await self._query("INSERT INTO ferrule_mail VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", *row)

    async def collect(self, address: str) -> list[bytes]:
        """Take the messages for an address, each sender's in order."""
        rows = await self._query("DELETE FROM ferrule_mail WHERE address = ? RETURNING id, body", address)
        return [body for _, body in sorted(rows)]

    async def _sweep(self) -> None:
        while True:
            for table in ("ferrule_marks", "ferrule_records", "ferrule_large_records", "ferrule_mail"):
                with suppress(Unavailable):
                    await self._query(f"DELETE FROM {table} WHERE expires < ?", time.time())
            await asyncio.sleep(SWEEP_SECONDS)


def _retrieve_error(read: asyncio.Task[Taint]) -> None:
    """Keep asyncio from logging the error of a read whose callers have all been cancelled."""
    if not read.cancelled():
        read.exception()


def _taint_expiry() -> float:
    return time.time() + IDLE_SECONDS + DAY


def _hashed(text: str) -> str:
    """Return a hash of a name that a client chose, since an index takes neither long text nor a NUL."""
    return sha256(text.encode(errors="surrogatepass")).hexdigest()
