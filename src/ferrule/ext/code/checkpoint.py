"""Save a script that has stopped for an approval, so that it resumes there when it is run again.

Checkpoints are in the same database as approvals, so they outlast the process just as those do. A
checkpoint has two parts. Its state is large, and lasts as long as an approval can. Its summary is small and
lasts longer, so that a script that cannot be resumed is still not run twice by accident.
"""

import os
import time

import msgspec
import pydantic_monty as monty
from msgspec import Struct

from ferrule.core.content import Part
from ferrule.core.data import digest
from ferrule.core.errors import ToolError
from ferrule.core.taint import Taint
from ferrule.ext.code.interpreter import Outcome, Request
from ferrule.ext.code.report import Write
from ferrule.runtime.approvals import Approvals
from ferrule.runtime.call import Call
from ferrule.runtime.store.approvals import (
    ANSWER_SECONDS,
    MAX_BYTES_PER_CALLER,
    MAX_WAITING_PER_CALLER,
    WAIT_SECONDS,
)
from ferrule.runtime.store.database import Database
from ferrule.runtime.store.protocol import DAY

MAX_STATE_BYTES = 20_000_000
STATE_SECONDS = WAIT_SECONDS + ANSWER_SECONDS
SUMMARY_SECONDS = 7 * DAY
MAX_SUMMARIES_PER_CALLER = 2000

# `claim` names the run that is resuming the script, if any. `process` is the last to have claimed or saved
# the row. `problem` says why the state is gone.
_TABLES = """
CREATE TABLE IF NOT EXISTS ferrule_checkpoints (
    id TEXT PRIMARY KEY, caller TEXT NOT NULL, code TEXT NOT NULL, conversation TEXT NOT NULL,
    client TEXT NOT NULL, saved FLOAT NOT NULL, claim TEXT NOT NULL, process TEXT NOT NULL,
    problem TEXT NOT NULL, size INTEGER NOT NULL, summary BYTEA NOT NULL, state BYTEA NOT NULL);
CREATE INDEX IF NOT EXISTS ferrule_checkpoints_by_code ON ferrule_checkpoints (caller, code);
CREATE INDEX IF NOT EXISTS ferrule_checkpoints_by_age ON ferrule_checkpoints (saved)
"""
_DROP_STATE = "UPDATE ferrule_checkpoints SET problem = ?, state = ?, size = 0, claim = ''"
_EXPIRED = "its saved state has expired"
TO_START_AGAIN = "To run all of it again, put `pass` before it."


class State(Struct):
    """A State is everything needed to resume a script that waits for its calls."""

    code: str
    """This is the text that the script first ran with, which the positions in the dump refer to."""
    dump: bytes
    requests: list[Request]
    """These are the calls that have not run yet."""
    outcomes: dict[int, Outcome]
    """These are the outcomes of finished calls that the script has not received yet."""
    predates_untrusted_input: bool
    writes: list[Write]
    printed: str
    media: list[Part]
    script_state: dict[str, str]
    """This is what tools have kept in `ctx.script_state`."""


class Summary(Struct):
    """A Summary is what a model is told about a stopped script that cannot be resumed."""

    writes: str
    """This lists the calls that made changes. It is empty if there were none."""
    taint: Taint
    """This is the taint of all that the script has read, which the list may quote."""
    interpreter_version: str = monty.__version__


class Checkpoint(Struct):
    state: State
    summary: Summary
    saved_at: float
    may_be_from_another_conversation: bool


class CannotResume(ToolError):
    """CannotResume means that a script has run in part, and must not start again from its first line."""

    def __init__(self, message: str, summary: Summary) -> None:
        super().__init__(message)
        self.summary = summary


class CheckpointStore:
    """A CheckpointStore claims and saves the checkpoint of one run. Its methods may raise `ToolError`.

    A checkpoint is found by the script's normalized text, in its own conversation or in another of the same
    caller and MCP client, since a client may reconnect or restart its server between two calls.
    """

    def __init__(self, approvals: Approvals, call: Call, code: str) -> None:
        conversation = call.conversation
        self._database = approvals.store.database
        self._caller = digest(conversation.caller.id)
        self._code = digest(code)
        self._conversation = approvals.conversation_key(conversation)
        self._client = self._conversation
        if conversation.client_name is not None:
            self._client = approvals.client_key(conversation)
        self._is_shared_by_clients = not conversation.is_ordered
        self._has_own_process = conversation.client_name is not None and not call.client.headers
        """This is true over stdio, where another process that is alive has another open conversation."""
        self._claim = os.urandom(8).hex()
        self._id = self._claim
        """This is the id of the row that this run writes: a new one, unless the run has claimed one."""

    async def claim(self) -> Checkpoint | None:
        """Return the checkpoint to resume from, or None if the script is new. Raises `CannotResume`.

        Only one run gets a checkpoint. It stays in the store until that run ends, so that another run
        does not take the script for a new one.
        """
        if not self._database.exists():
            return None
        database = await self._database.open(_TABLES)
        rows = await database.query(
            "SELECT id, conversation, process, summary FROM ferrule_checkpoints"
            " WHERE caller = ? AND code = ? AND (conversation = ? OR client = ?) AND saved > ?"
            " ORDER BY conversation <> ?, saved",
            self._caller,
            self._code,
            self._conversation,
            self._client,
            time.time() - SUMMARY_SECONDS,
            self._conversation,
        )
        errors = []
        for id, conversation, process, encoded_summary in rows:
            summary = _decode_summary(encoded_summary)
            is_foreign = conversation != self._conversation
            if is_foreign and await self._is_open_elsewhere(database, process):
                if summary.writes:
                    errors.append(_open_elsewhere(summary))
                continue
            checkpoint = await self._claim_row(database, id, is_foreign)
            if checkpoint:
                return checkpoint
            error = await self._why_unavailable(database, id, summary)
            if error:
                errors.append(error)
        if errors:
            raise errors[0]
        return None

    async def save(self, state: State, summary: Summary) -> None:
        encoded = msgspec.json.encode(state)
        if len(encoded) > MAX_STATE_BYTES:
            raise ToolError(f"It holds more than {MAX_STATE_BYTES:,} bytes.")
        await self._write(summary, encoded, problem="")

    async def save_summary(self, summary: Summary, problem: str) -> None:
        """Record that the script has run in part, and why it cannot be resumed."""
        await self._write(summary, b"", problem)

    async def release(self) -> None:
        """Give the claimed checkpoint back unchanged, for a later run to resume from."""
        await self._change_claimed_row("UPDATE ferrule_checkpoints SET claim = ''")

    async def delete(self) -> None:
        """Delete the claimed checkpoint, so that the same code is a new script from now on."""
        await self._change_claimed_row("DELETE FROM ferrule_checkpoints")

    async def _is_open_elsewhere(self, database: Database, process: str) -> bool:
        if not self._has_own_process or process == database.process:
            return False
        return not await database.has_gone(process)

    async def _claim_row(self, database: Database, id: str, is_foreign: bool) -> Checkpoint | None:
        # The database may repeat a statement, so this run's own claim has to match too.
        rows = await database.query(
            "UPDATE ferrule_checkpoints SET claim = ?, process = ?"
            " WHERE id = ? AND claim IN ('', ?) AND problem = '' AND saved > ?"
            " RETURNING summary, state, saved",
            self._claim,
            database.process,
            id,
            self._claim,
            time.time() - STATE_SECONDS,
        )
        if not rows:
            return None
        [(encoded_summary, encoded_state, saved)] = rows
        summary = _decode_summary(encoded_summary)
        state = _decode_state(encoded_state, summary)
        if state is None:
            problem = "another version of Ferrule or of its interpreter saved it"
            await database.query(f"{_DROP_STATE} WHERE id = ?", problem, b"", id)
            return None
        self._id = id
        return Checkpoint(state, summary, saved, is_foreign or self._is_shared_by_clients)

    async def _why_unavailable(self, database: Database, id: str, summary: Summary) -> CannotResume | None:
        """Return the error for a checkpoint that cannot be claimed, or None if the script can start again."""
        rows = await database.query(
            "SELECT claim, process, problem, saved FROM ferrule_checkpoints WHERE id = ?", id
        )
        taken = CannotResume(
            f"Nothing ran now. Another call has resumed this script. {TO_START_AGAIN}", summary
        )
        if not rows:
            return taken
        [(claim, process, problem, saved)] = rows
        if claim and process != database.process and await database.has_gone(process):
            problem = "the server stopped while it ran, so calls after those listed may have run too"
            return _cannot_resume(problem, summary)
        if claim or (not problem and saved > time.time() - STATE_SECONDS):
            return taken
        if not summary.writes:
            await database.query("DELETE FROM ferrule_checkpoints WHERE id = ?", id)
            return None
        return _cannot_resume(problem or _EXPIRED, summary)

    async def _write(self, summary: Summary, state: bytes, problem: str) -> None:
        database = await self._database.open(_TABLES)
        now = time.time()
        owner = self._caller, self._code, self._conversation, self._client
        await database.query(
            "INSERT INTO ferrule_checkpoints VALUES (?, ?, ?, ?, ?, ?, '', ?, ?, ?, ?, ?)"
            " ON CONFLICT (id) DO UPDATE SET conversation = excluded.conversation, saved = excluded.saved,"
            " claim = '', process = excluded.process, problem = excluded.problem, size = excluded.size,"
            " summary = excluded.summary, state = excluded.state",
            self._id,
            *owner,
            now,
            database.process,
            problem,
            len(state),
            msgspec.json.encode(summary),
            state,
        )
        await database.query("DELETE FROM ferrule_checkpoints WHERE saved < ?", now - SUMMARY_SECONDS)
        await _drop_states(database, _EXPIRED, "saved < ?", now - STATE_SECONDS)
        await self._enforce_quota(database)

    async def _enforce_quota(self, database: Database) -> None:
        """Drop a caller's oldest checkpoints, within the same limits as for their approvals."""
        rows = await database.query(
            "SELECT id, size FROM ferrule_checkpoints WHERE caller = ? ORDER BY saved DESC", self._caller
        )
        total = 0
        for count, (id, size) in enumerate(rows, 1):
            total += size
            if count > MAX_SUMMARIES_PER_CALLER:
                await database.query("DELETE FROM ferrule_checkpoints WHERE id = ?", id)
            elif size and (count > MAX_WAITING_PER_CALLER or total > MAX_BYTES_PER_CALLER):
                await _drop_states(database, "its state was dropped to make room for others", "id = ?", id)

    async def _change_claimed_row(self, statement: str) -> None:
        database = await self._database.open(_TABLES)
        await database.query(f"{statement} WHERE id = ? AND claim = ?", self._id, self._claim)


def _cannot_resume(problem: str, summary: Summary) -> CannotResume:
    return CannotResume(
        f"Nothing ran now. This script has already run in part, and cannot be resumed: {problem}. "
        f"Make the remaining calls in a new script. {TO_START_AGAIN}",
        summary,
    )


def _open_elsewhere(summary: Summary) -> CannotResume:
    return CannotResume(
        "Nothing ran now. This script has run in part in another conversation, which is still open. "
        f"Finish it there. {TO_START_AGAIN}",
        summary,
    )


async def _drop_states(database: Database, problem: str, condition: str, value: object) -> None:
    """Drop the states that meet a condition, except any from which a run is resuming."""
    await database.query(f"{_DROP_STATE} WHERE {condition} AND size > 0 AND claim = ''", problem, b"", value)


def _decode_summary(encoded: bytes) -> Summary:
    return msgspec.json.decode(encoded, type=Summary)


def _decode_state(encoded: bytes, summary: Summary) -> State | None:
    """Return a saved state, or None if this version cannot use it."""
    if summary.interpreter_version != monty.__version__:
        return None
    try:
        return msgspec.json.decode(encoded, type=State)
    except msgspec.DecodeError:
        return None
