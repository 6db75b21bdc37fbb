"""Write the audit trail, which has one line of JSON for each call."""

import os
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from time import monotonic
from typing import Any, Literal

import msgspec

from ferrule.core.data import Json, as_table, without_surrogates
from ferrule.core.errors import Invalid, NotFound, SetupError
from ferrule.core.masking import log, mask, mask_arguments
from ferrule.core.result import Result
from ferrule.core.schema.refs import target_of
from ferrule.core.taint import Taint
from ferrule.core.tool import Tool
from ferrule.core.verdict import Caller
from ferrule.runtime.call import Call, CallNext, CallRecord

FORMAT = 1
MAX_TEXT = 2000
_SUBSCHEMA_KEYWORDS = "anyOf", "oneOf", "allOf", "items", "prefixItems", "additionalProperties"
Outcome = Literal["ok", "error", "refused", "invalid", "cancelled", "queued"]


class Entry(msgspec.Struct, kw_only=True):
    """An Entry is one line of the audit file."""

    version: int
    time: datetime
    """This is the time at which the call ended."""
    caller: str
    caller_name: str | None = None
    """This is the caller's display name, if their token has one."""
    conversation: str
    tool: str
    arguments: Any
    outcome: Outcome
    duration_ms: float = 0
    verdict: str | None = None
    step: str | None = None
    rule: str | None = None
    approval: str | None = None
    grant: str | None = None
    """This describes the grants that covered the call."""
    taint: Taint = msgspec.field(default=(), name="marks")
    """This is the taint that the conversation had when the call was checked."""
    untrusted: bool = False
    private: bool = False
    parent: str | None = None
    task: str | None = None
    script: str | None = None
    """This id is shared by a run of a script and every call that the script makes."""
    blocked: Any = None
    """These are the hosts and paths that a sandbox blocked during the call."""


class AuditFile:
    """An AuditFile appends a line to a file for each entry. Several processes can share the file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self._is_mid_line = _ends_mid_line(self.path)
        try:
            self._append(b"")
        except OSError as error:
            raise SetupError(f"Cannot write the audit file {path}: {error.strerror}") from None

    def write(self, entry: Entry) -> None:
        self._append(msgspec.json.encode(entry) + b"\n")

    def _append(self, line: bytes) -> None:
        # A single append keeps the lines of several processes apart. Reopening follows log rotation.
        with open(self.path, "ab", 0, opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            if self._is_mid_line:
                line = b"\n" + line
            self._is_mid_line = file.write(line) < len(line)
        if self._is_mid_line:
            raise OSError("there was room for only part of its line")


def _ends_mid_line(path: str) -> bool:
    """Return whether an earlier process left half a line, which would spoil the next one too."""
    if not os.path.isfile(path):  # Opening a pipe to read it would wait.
        return False
    try:
        with open(path, "rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read(1) != b"\n"
    except OSError:  # The file is empty, or can only be written.
        return False


class Audit:
    """An Audit is middleware that gives `write` an entry when each call ends."""

    def __init__(self, write: Callable[[Entry], None]) -> None:
        self._write_entry = write
        self._passwords: dict[str, tuple[Tool, set[str]]] = {}
        """This caches, by its name, each tool and the names of its password fields."""

    async def __call__(self, call: Call, call_next: CallNext) -> Result:
        started = monotonic()
        result = None
        try:
            result = await call_next(call)
            return result
        finally:
            await call.compute(self._write, call, result, monotonic() - started)

    def _write(self, call: Call, result: Result | None, seconds: float) -> None:
        record = call.record
        verdict = record.verdict
        try:
            entry = Entry(
                version=FORMAT,
                time=datetime.now(UTC),
                caller=call.caller.id,
                caller_name=_caller_name(call.caller),
                conversation=call.conversation.id,
                tool=without_surrogates(call.name),
                arguments=mask_arguments(_by_name(record.arguments), MAX_TEXT, self._passwords_of(call.tool)),
                outcome=_outcome(record, result),
                duration_ms=round(seconds * 1000, 3),
                verdict=verdict.effect if verdict else None,
                step=verdict.step if verdict else None,
                rule=verdict.rule if verdict and verdict.rule else None,
                approval=record.approval,
                grant=without_surrogates(mask(record.grant)) if record.grant else None,
                taint=record.taint,
                untrusted=bool(result and result.untrusted),
                private=bool(result and result.private),
                parent=call.parent.name if call.parent else None,
                task=record.notes.get("task"),
                script=record.notes.get("script"),
                blocked=_blocked(result),
            )
            self._write_entry(entry)
        except (OSError, ValueError, RecursionError) as error:
            log.error("A call of %s is missing from the audit file: %s", call.name, error)

    def _passwords_of(self, tool: Tool) -> set[str]:
        known = self._passwords.get(tool.name)
        if known is None or known[0] is not tool:
            self._passwords[tool.name] = tool, _password_names(tool.schema)
        _, names = self._passwords[tool.name]
        return names


def _caller_name(caller: Caller) -> str | None:
    if not caller.claims or caller.name == caller.id:
        return None
    return without_surrogates(caller.name[:200])


def _blocked(result: Result | None) -> Any:
    if result is None or not result.meta:
        return None
    return mask_arguments(result.meta.get("ferrule/blocked"), MAX_TEXT)


def _outcome(record: CallRecord, result: Result | None) -> Outcome:
    if result is None:
        return "cancelled"
    if result.refused:
        return "refused"
    if not result.is_error:
        return "ok" if record.has_started else "queued"
    if not record.has_started and isinstance(result.error, Invalid | NotFound):
        return "invalid"
    return "error"


def _by_name(arguments: Any) -> Json | None:
    if isinstance(arguments, str):  # An invalid call may still have its arguments as raw JSON text.
        with suppress(ValueError, RecursionError):
            arguments = msgspec.json.decode(arguments)
    return arguments if isinstance(arguments, dict) else None


def _password_names(schema: Json) -> set[str]:
    """Return the names of the fields, at any depth, whose format is `password`, as `SecretStr`'s is."""
    names: set[str] = set()
    pending: list[tuple[str, Any]] = [("", schema)]
    visited: set[tuple[str, int]] = set()
    while pending:
        name, node = pending.pop()
        if (name, id(node)) in visited:  # References may form a cycle.
            continue
        visited.add((name, id(node)))
        if isinstance(node, list):
            pending += [(name, item) for item in node]
        elif isinstance(node, dict):
            if node.get("format") == "password":
                names.add(name)
            pending += as_table(node.get("properties")).items()
            pending += [(name, node[keyword]) for keyword in _SUBSCHEMA_KEYWORDS if keyword in node]
            pending.append((name, target_of(node, schema)))
    return names
