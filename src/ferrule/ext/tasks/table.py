"""Move tasks from queue to queue in DBOS's table, with SQL, since DBOS has no API for that.

DBOS would give any task to any process, in the order of arrival. So it runs only the queue of its own
process, and Ferrule chooses what goes there. A task passes through three queues:

    draft:PROCESS               It is stored, but its client may have been told that storing it failed.
    skill:NAME or turns:LOCK    It waits for a process that has its tool, and room for its caller.
    process:PROCESS             It runs.

A `turns:` queue holds the tasks that run one at a time in their conversation.

Ferrule uses three columns that DBOS leaves to its users: `authenticated_user` has the tool,
`authenticated_roles` stands for the caller, and `assumed_role` has the queue in which the task waited.
"""

import json
from collections.abc import Collection
from typing import NamedTuple

from ferrule.core.data import digest
from ferrule.core.skill import Skill
from ferrule.ext.tasks.stored import VERSION
from ferrule.runtime.store.database import Database

SCHEMA = "ferrule_tasks"
PROCESS_PREFIX = "process:"
_UNFINISHED = "status IN ('ENQUEUED', 'PENDING')"
_NOT_DRAFT = "substr(queue_name, 1, 6) <> 'draft:'"


class Row(NamedTuple):
    """A Row is a task that has not ended."""

    id: str
    queue: str
    """This is the queue in which the task waits, or waited."""
    owner: str | None
    """This value is the same for all tasks of one caller."""


def waiting_queue(skill: Skill, is_ordered: bool) -> str:
    return f"turns:{skill.lock}" if is_ordered else f"skill:{skill.name}"


def draft_queue(process: str) -> str:
    return f"draft:{process}"


def process_queue(process: str) -> str:
    return PROCESS_PREFIX + process


def roles_of(caller: str) -> list[str]:
    """Return the value of `authenticated_roles` that stands for a caller."""
    return [digest(caller)]


class TaskTable:
    """A TaskTable reads and changes DBOS's table of tasks.

    A method that raises `Unavailable` may still take effect, so every method is safe to repeat.
    """

    def __init__(self, database: Database) -> None:
        self._query = database.query
        self._process = database.process
        self._schema = f"{SCHEMA}." if database.url.startswith("postgresql") else ""
        self._table = f"{self._schema}workflow_status"

    async def unfinished_count(self, caller: str) -> int:
        return await self._total("count(*)", self._table, caller)

    async def unfinished_characters(self, caller: str) -> int:
        tables = f"{self._table} JOIN {self._schema}workflow_input AS stored USING (workflow_uuid)"
        return await self._total("sum(length(stored.inputs))", tables, caller)

    async def confirm(self, id: str, queue: str) -> None:
        """Move a draft to the queue in which it waits to run."""
        await self._query(
            f"UPDATE {self._table} SET queue_name = ? WHERE workflow_uuid = ? AND queue_name = ?",
            *(queue, id, draft_queue(self._process)),
        )

    async def ready(self, queues: Collection[str], tools: Collection[str], limit: int) -> list[Row]:
        """Return up to `limit` tasks that can start now, for each caller and queue, oldest first."""
        rows = await self._query(
            f"""WITH unfinished AS (
                SELECT workflow_uuid AS id, queue_name AS queue, authenticated_roles AS owner,
                    authenticated_user AS tool, status, created_at,
                    row_number() OVER (
                        PARTITION BY coalesce(queue_partition_key, workflow_uuid)
                        ORDER BY status DESC, created_at, workflow_uuid
                    ) AS place_in_order
                FROM {self._table} WHERE {_UNFINISHED} AND {_NOT_DRAFT} AND application_version = ?
            ), ready AS (
                SELECT id, queue, owner, created_at,
                    row_number() OVER (PARTITION BY queue, owner ORDER BY created_at, id) AS place
                FROM unfinished WHERE place_in_order = 1 AND status = 'ENQUEUED'
                    AND queue IN ({_placeholders(queues)}) AND tool IN ({_placeholders(tools)})
            )
            SELECT id, queue, owner FROM ready WHERE place <= ? ORDER BY created_at, id""",
            *(VERSION, *queues, *tools, limit),
        )
        return [Row(*row) for row in rows]

    async def claimed(self) -> list[Row]:
        """Return this process's tasks."""
        rows = await self._query(
            f"SELECT workflow_uuid, assumed_role, authenticated_roles FROM {self._table}"
            f" WHERE {_UNFINISHED} AND queue_name = ?",
            process_queue(self._process),
        )
        return [Row(*row) for row in rows]

    async def claim(self, ids: Collection[str]) -> None:
        """Move tasks to this process's queue, unless another process has claimed them meanwhile."""
        await self._query(
            f"UPDATE {self._table} SET assumed_role = queue_name, queue_name = ?"
            f" WHERE workflow_uuid IN ({_placeholders(ids)})"
            " AND status = 'ENQUEUED' AND assumed_role IS NULL",
            *(process_queue(self._process), *ids),
        )

    async def release(self, process: str) -> None:
        """Return the tasks of a process that has ended to their waiting queues, and cancel its drafts."""
        await self._query(
            f"UPDATE {self._table} SET queue_name = assumed_role, assumed_role = NULL"
            f" WHERE {_UNFINISHED} AND queue_name = ?",
            process_queue(process),
        )
        await self._query(
            f"UPDATE {self._table} SET status = 'CANCELLED' WHERE {_UNFINISHED} AND queue_name = ?",
            draft_queue(process),
        )

    async def let_others_pass(self, id: str) -> None:
        """Take a running task out of its conversation's order."""
        await self._query(f"UPDATE {self._table} SET queue_partition_key = ? WHERE workflow_uuid = ?", id, id)

    async def _total(self, expression: str, tables: str, caller: str) -> int:
        [(total,)] = await self._query(
            f"SELECT {expression} FROM {tables}"
            f" WHERE {_UNFINISHED} AND {_NOT_DRAFT} AND authenticated_roles = ?",
            json.dumps(roles_of(caller)),
        )
        return int(total or 0)


def _placeholders(values: Collection[str]) -> str:
    return ", ".join("?" for _ in values)
