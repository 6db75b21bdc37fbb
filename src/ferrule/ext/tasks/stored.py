"""Define the data that is stored for a task. It is stored as JSON, so its keys cannot change."""

import os
import re
import time
from typing import Literal

from msgspec import Struct, field

from ferrule.core.content import Part
from ferrule.core.data import Json, digest
from ferrule.core.result import Result
from ferrule.core.taint import Taint
from ferrule.core.verdict import Caller
from ferrule.mcp.protocol.messages import LogLine
from ferrule.runtime.call import ApprovedCall

FORMAT = 1
"""A process takes only the tasks of its own format from the queue."""
VERSION = f"format-{FORMAT}"
Status = Literal["working", "input_required", "completed", "failed", "cancelled"]
ID = re.compile(r"[0-9a-f]{48}\.[\w-]{1,64}", re.ASCII)
_TIME_DIGITS = 16


def new_id(tool: str) -> str:
    """Return a task id that starts with the time. DBOS may order a queue by whole seconds, and then by id."""
    return f"{time.time_ns():0{_TIME_DIGITS}x}{os.urandom(16).hex()}.{tool}"


def created_at(id: str) -> float:
    return int(id[:_TIME_DIGITS], 16) / 1e9


def identities_digest(caller: Caller) -> str:
    """Return a hash that changes when a caller's roles, groups or scopes do."""
    return digest(sorted(caller.identities))


class Job(ApprovedCall, frozen=True, kw_only=True):
    """A Job is a queued `ApprovedCall`, with what its run needs to know of the request."""

    capabilities: Json
    """These are the client's capabilities, which say what it can be asked."""
    trace: Json
    order_key: str | None = field(name="turn")
    """Tasks with the same key run one at a time, in order. A task with None overlaps with any other."""
    hides_exceptions: bool = False


class Outcome(Struct):
    """An Outcome is a task's whole result, with the taint that it passes to whoever reads it."""

    content: list[Part]
    structured: object
    meta: Json | None
    is_error: bool
    untrusted: bool
    taint: Taint = field(name="marks")
    crashed: bool
    """This is true if the tool raised something other than `ToolError`, or was interrupted."""
    log: list[LogLine]

    def result(self) -> Result:
        return Result(
            *self.content,
            structured=self.structured,
            meta=self.meta,
            is_error=self.is_error,
            untrusted=self.untrusted,
        )


class Task(Struct):
    """A Task is the current state of a task."""

    id: str
    caller: str
    ttl: float
    updated: float = 0
    identities: str | None = None
    """This is `identities_digest` of the caller who queued the task. Tasks of 0.1.0 have none."""
    status: Status = "working"
    process: str | None = None
    """This is the process that is running the task."""
    progress: str = ""
    log: list[LogLine] = []
    questions: Json = {}
    """These are the questions that have no answer yet."""
    answers: Json = {}
    taint: Taint = ()
    """This taint passes to whoever reads the task's progress, log, questions or result."""
    outcome: Outcome | None = None

    @property
    def tool(self) -> str:
        return self.id.partition(".")[2]

    @property
    def created(self) -> float:
        return created_at(self.id)

    @property
    def has_expired(self) -> bool:
        return time.time() > self.created + self.ttl
