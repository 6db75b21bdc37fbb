"""What is stored of a task, as JSON."""

import time
from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from ferrule.core.content import Part
from ferrule.core.data import Json
from ferrule.core.result import Result
from ferrule.core.verdict import Caller, Verdict
from ferrule.runtime.taint import Marks

FORMAT = 1
"""A process takes only the tasks of its own format from the queue."""
Status = Literal["working", "input_required", "completed", "failed", "cancelled"]


class Job(Struct):
    """A call that has been validated, judged and approved."""

    tool: str
    arguments: Json
    caller: Caller
    conversation: str
    verdict: Verdict
    marks: Marks
    capabilities: Json
    """The client's, which say what it can be asked."""
    trace: Json


class Outcome(Struct):
    """A whole result, and the marks that go with it to whoever reads it."""

    content: list[Part]
    structured: object
    meta: Json | None
    is_error: bool
    untrusted: bool
    marks: Marks
    crashed: bool
    """The tool did not report a failure of its own: it raised something unexpected, or was interrupted."""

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
    created: datetime
    updated: datetime
    status: Status = "working"
    process: str | None = None
    """The process that is running it."""
    progress: str = ""
    questions: Json = {}
    """Those that still have no answer."""
    answers: Json = {}
    outcome: Outcome | None = None

    @property
    def tool(self) -> str:
        return self.id.partition(".")[0]

    @property
    def has_expired(self) -> bool:
        return time.time() > self.created.timestamp() + self.ttl


def moment(milliseconds: int | None) -> datetime:
    return datetime.fromtimestamp((milliseconds or 0) / 1000, UTC)
