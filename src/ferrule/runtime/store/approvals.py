"""Store the approvals that wait for a person, and the grants that people have saved."""

import asyncio
import os
import time
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ferrule.core.approval import Answer, Approval
from ferrule.core.data import digest
from ferrule.core.errors import Invalid, NotFound, SetupError, ToolError
from ferrule.core.taint import Taint
from ferrule.policy.grants import SAVED_ANSWERS, Grant, describe_grant, saved_grant_for
from ferrule.runtime.store.database import Database
from ferrule.runtime.store.protocol import DAY
from ferrule.system.disk import user_folder
from ferrule.system.threads import in_thread

WAIT_SECONDS = DAY
"""An approval waits this long for its answer."""
ANSWER_SECONDS = 3600
"""An answer waits this long for its call to be made again."""
MAX_WAITING_PER_CALLER = 200
MAX_BYTES_PER_CALLER = 32_000_000

_TABLES = """
CREATE TABLE IF NOT EXISTS ferrule_approvals (
    id TEXT PRIMARY KEY, caller TEXT NOT NULL, conversation TEXT NOT NULL, call TEXT NOT NULL,
    process TEXT NOT NULL, answer TEXT NOT NULL, added FLOAT NOT NULL, expires FLOAT NOT NULL,
    size INTEGER NOT NULL, asked BYTEA NOT NULL, body BYTEA NOT NULL, UNIQUE (conversation, call));
CREATE INDEX IF NOT EXISTS ferrule_approvals_by_caller ON ferrule_approvals (caller);
CREATE INDEX IF NOT EXISTS ferrule_approvals_by_expiry ON ferrule_approvals (expires);
CREATE TABLE IF NOT EXISTS ferrule_grants (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, added FLOAT NOT NULL, body BYTEA NOT NULL);
CREATE INDEX IF NOT EXISTS ferrule_grants_by_owner ON ferrule_grants (owner)
"""


class WaitingApproval(Struct, frozen=True):
    """A WaitingApproval is an approval in the store, with who asked for it and where."""

    approval: Approval
    caller: str
    caller_name: str
    root: str
    """This is the workspace of the runtime that asked."""
    added: float
    server: str = ""
    """This identifies the runtime that asked, among those of the same user."""


class AskedCall(Struct, frozen=True):
    """An AskedCall records a call as it was when a person was asked, so that their answer covers no more."""

    grant: Grant
    """This is the grant that the call requires."""
    taint: Taint
    """This is the conversation's taint when the person was asked."""
    asked_at: float = 0
    definition: str = ""
    """This is a digest of the tool's definition when the person was asked."""


class StoredAnswer(Struct, frozen=True):
    """A StoredAnswer is an answer that no call has used yet."""

    id: str
    answer: Answer
    asked: AskedCall


class SavedGrant(Struct, frozen=True):
    """A SavedGrant is a grant that outlasts its conversation."""

    id: str
    caller: str
    grant: Grant
    added: float

    @property
    def description(self) -> str:
        return describe_grant(self.grant)


class ApprovalDatabase:
    """An ApprovalDatabase is the database that holds approvals. It is opened when it is first needed.

    Args:
        shared: An open database of shared state. Without one, this is the SQLite file that all of this
            user's runtimes share, and that only the user can read.
    """

    def __init__(self, shared: Database | None) -> None:
        self.is_shared_state = shared is not None
        self._database = shared
        self._statements_run: set[str] = set()
        self._opening = asyncio.Lock()

    @cached_property
    def _folder(self) -> Path:
        return user_folder("state") / "approvals"

    @property
    def is_open(self) -> bool:
        return self._database is not None

    def exists(self) -> bool:
        """Return whether there is anything to read. A reader checks this, so as not to create the file."""
        return self.is_open or os.path.exists(self._folder)

    async def open(self, create_statements: str) -> Database:
        """Return the database, after running the SQL that creates some tables. Raises `ToolError`."""
        async with self._opening:
            try:
                if self._database is None:
                    from ferrule.runtime.store.sqlite import Sqlite

                    database = Sqlite(self._folder)
                    await database.open()
                    self._database = database
                if create_statements not in self._statements_run:
                    with self._database.setting_up():
                        await in_thread(self._database.create, create_statements)
                    self._statements_run.add(create_statements)
            except (SetupError, OSError) as error:
                raise ToolError(f"The store of approvals cannot be opened. {error}") from None
            return self._database

    async def close(self) -> None:
        if self._database and not self.is_shared_state:
            await self._database.close()
            self._database = None
        self._statements_run.clear()


class ApprovalStore:
    """An ApprovalStore keeps approvals and saved grants. Its methods may raise `ToolError`.

    `waiting`, `answer`, `grants` and `revoke` are for people. Never expose them through a tool.

    Args:
        database: An open database of shared state. Without one, the store is in this user's own file.
    """

    def __init__(self, database: Database | None = None) -> None:
        self.database = ApprovalDatabase(database)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.database.close()

    async def waiting(self) -> list[WaitingApproval]:
        """Return the approvals that wait for an answer, oldest first."""
        rows = await self._query_if_any(
            "SELECT id, process, body FROM ferrule_approvals"
            " WHERE answer = '' AND expires > ? ORDER BY added",
            time.time(),
        )
        found = []
        for id, process, body in rows:
            database = await self.database.open(_TABLES)
            if not process or not await database.has_gone(process):
                found.append(_decode_waiting(id, body))
        return found

    async def answer(self, id: str, answer: Answer | bool) -> WaitingApproval:
        """Answer a waiting approval, and return it. Raises `NotFound` or `Invalid`."""
        if not isinstance(id, str):
            raise Invalid(
                f"An approval is answered by its id, such as `result.approval.id`, not by {id!r:.40}."
            )
        if isinstance(answer, bool):
            answer = "once" if answer else "no"
        gone = NotFound(f"No approval with the id {id[:40]!r} is waiting. It may be answered or expired.")
        is_waiting = "id = ? AND answer = '' AND expires > ?"
        rows = await self._query_if_any(
            f"SELECT asked, body FROM ferrule_approvals WHERE {is_waiting}", _as_id(id), time.time()
        )
        if not rows:
            raise gone
        [(encoded_asked, body)] = rows
        asked = msgspec.json.decode(encoded_asked, type=AskedCall)
        waiting = _decode_waiting(id, body)
        choices = list(waiting.approval.choices)
        if answer not in choices:
            raise Invalid(f"{answer!r} is not an answer to this approval. Use one of {', '.join(choices)}.")
        now = time.time()
        update = f"UPDATE ferrule_approvals SET answer = ?, expires = ? WHERE {is_waiting} RETURNING id"
        if not await self._query(update, answer, now + ANSWER_SECONDS, id, now):
            raise gone
        if answer in SAVED_ANSWERS:
            await self.save(waiting.caller, saved_grant_for(answer, asked.grant))
        return waiting

    async def grants(self) -> list[SavedGrant]:
        """Return every caller's saved grants, oldest first."""
        rows = await self._query_if_any("SELECT body FROM ferrule_grants ORDER BY added")
        return [msgspec.json.decode(body, type=SavedGrant) for (body,) in rows]

    async def revoke(self, id: str) -> SavedGrant:
        """Delete a saved grant, and return it. Running servers obey at once. Raises `NotFound`."""
        rows = await self._query_if_any("DELETE FROM ferrule_grants WHERE id = ? RETURNING body", _as_id(id))
        if not rows:
            raise NotFound(f"No saved grant has the id {id[:40]!r}.")
        return msgspec.json.decode(rows[0][0], type=SavedGrant)

    async def save(self, caller: str, grant: Grant) -> None:
        saved = SavedGrant(saved_id(caller, grant), caller, grant, time.time())
        row = saved.id, _lookup_key(caller, grant), saved.added, msgspec.json.encode(saved)
        await self._query("INSERT INTO ferrule_grants VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", *row)

    async def saved_for(self, caller: str, required: Grant) -> list[Grant]:
        """Return a caller's saved grants for the skill of a call."""
        rows = await self._query_if_any(
            "SELECT body FROM ferrule_grants WHERE owner = ?", _lookup_key(caller, required)
        )
        saved = [msgspec.json.decode(body, type=SavedGrant) for (body,) in rows]
        return [replace(entry.grant, saved_as=entry.id) for entry in saved]

    async def add(
        self, conversation: str, waiting: WaitingApproval, asked: AskedCall, outlives_process: bool
    ) -> str:
        """Store an approval, and return its id. A call that is already waiting keeps the id that it has.

        Args:
            outlives_process: A later process can continue the conversation, so the approval stays listed.
        """
        body = msgspec.json.encode(waiting)
        if len(body) > MAX_BYTES_PER_CALLER:
            raise ToolError(f"The call's arguments are over the limit of {MAX_BYTES_PER_CALLER:,} bytes.")
        database = await self.database.open(_TABLES)
        process = "" if outlives_process else database.process
        now = time.time()
        caller = digest(waiting.caller)
        call = digest([asked.grant, list(waiting.approval.choices)])
        row = os.urandom(6).hex(), caller, conversation, call, process, now, now + WAIT_SECONDS, len(body)
        await database.query("DELETE FROM ferrule_approvals WHERE expires < ?", now)
        # A repeated call changes nothing that a person may already be looking at.
        [(id,)] = await database.query(
            "INSERT INTO ferrule_approvals VALUES (?, ?, ?, ?, ?, '', ?, ?, ?, ?, ?)"
            " ON CONFLICT (conversation, call) DO UPDATE SET process = excluded.process RETURNING id",
            *row,
            msgspec.json.encode(asked),
            body,
        )
        await self._enforce_quota(caller)
        return str(id)

    async def answered(self, conversation: str) -> list[StoredAnswer]:
        """Return the answers that a conversation has not taken yet."""
        rows = await self._query_if_any(
            "SELECT id, answer, asked FROM ferrule_approvals"
            " WHERE conversation = ? AND answer <> '' AND expires > ? ORDER BY added",
            conversation,
            time.time(),
        )
        return [
            StoredAnswer(id, answer, msgspec.json.decode(asked, type=AskedCall)) for id, answer, asked in rows
        ]

    async def move(self, conversation: str, successor: str) -> None:
        """Give a conversation's approvals to another, which may be in a later process."""
        if self.database.is_open:  # Otherwise this process has stored none.
            # The successor may hold the same call already, so `call` is set to something unique.
            await self._query(
                "UPDATE ferrule_approvals SET conversation = ?, call = id, process = ''"
                " WHERE conversation = ?",
                successor,
                conversation,
            )

    async def take(self, id: str) -> bool:
        """Use up an answer. Of all the processes that try, this returns True in one."""
        return bool(await self._query("DELETE FROM ferrule_approvals WHERE id = ? RETURNING id", id))

    async def _enforce_quota(self, caller: str) -> None:
        """Drop a caller's oldest approvals, so that a flood of calls does not affect other callers."""
        rows = await self._query(
            "SELECT id, size FROM ferrule_approvals WHERE caller = ? AND answer = '' ORDER BY added DESC",
            caller,
        )
        total = 0
        for count, (id, size) in enumerate(rows, 1):
            total += size
            if count > MAX_WAITING_PER_CALLER or total > MAX_BYTES_PER_CALLER:
                await self.take(id)

    async def _query_if_any(self, statement: str, *values: object) -> list[Any]:
        """Run a query, unless the user's file does not exist and so has no rows."""
        if not self.database.exists():
            return []
        return await self._query(statement, *values)

    async def _query(self, statement: str, *values: object) -> list[Any]:
        database = await self.database.open(_TABLES)
        return await database.query(statement, *values)


def saved_id(caller: str, grant: Grant) -> str:
    """Return the id that a grant has when it is saved. Saving it twice makes one grant."""
    return digest([caller, grant])[:12]


def _lookup_key(caller: str, grant: Grant) -> str:
    return digest([caller, grant.source, grant.skill])


def _as_id(text: str) -> str:
    """Return the text, or "" if it cannot be an id. PostgreSQL would reject some such text."""
    return text if text.isascii() and text.isalnum() else ""


def _decode_waiting(id: str, body: bytes) -> WaitingApproval:
    waiting = msgspec.json.decode(body, type=WaitingApproval)
    return replace(waiting, approval=replace(waiting.approval, id=id))
