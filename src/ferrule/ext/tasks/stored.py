"""What is stored of a task, as JSON."""

import os
import re
import time
from typing import Literal

from msgspec import Struct, field

from ferrule.core.content import Part
from ferrule.core.data import Json
from ferrule.core.result import Result
from ferrule.core.taint import Taint
from ferrule.mcp.protocol.messages import LogLine
from ferrule.runtime.call import ApprovedCall

FORMAT = 1
"""A process takes only the tasks of its own format from the queue."""
VERSION = f"format-{FORMAT}"
Status = Literal["working", "input_required", "completed", "failed", "cancelled"]
ID = re.compile(r"[0-9a-f]{48}\.[\w-]{1,64}", re.ASCII)
_STAMP = 16


def new_id(tool: str) -> str:
    """It starts with the time, since DBOS orders a queue by whole seconds on older SQLite, and then by id."""
    return f"{time.time_ns():0{_STAMP}x}{os.urandom(16).hex()}.{tool}"


def created_at(id: str) -> float:
    return int(id[:_STAMP], 16) / 1e9


class Job(ApprovedCall, frozen=True, kw_only=True):
    """A Job is a queued `ApprovedCall`, with what its run needs to know of the request."""

    capabilities: Json
    """The client's, which say what it can be asked."""
    trace: Json
    turn: str | None
    """Tasks with the same one run singly, in order."""
    hides_exceptions: bool = False


class Outcome(Struct):
    """A whole result, and the marks that go with it to whoever reads it."""

    content: list[Part]
    structured: object
    meta: Json | None
    is_error: bool
    untrusted: bool
    taint: Taint = field(name="marks")
    crashed: bool
    """The tool did not report a failure of its own: it raised something unexpected, or was interrupted."""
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
    """A task as it stands."""

    id: str
    caller: str
    ttl: float
    updated: float = 0
    status: Status = "working"
    process: str | None = None
    """The process that is running it."""
    progress: str = ""
    log: list[LogLine] = []
    questions: Json = {}
    """Those that still have no answer."""
    answers: Json = {}
    taint: Taint = ()
    """The marks that come with its progress, its log and its questions."""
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
