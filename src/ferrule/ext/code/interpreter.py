"""Run a script in pydantic-monty, in steps that each end when the script waits for its calls."""

import threading
from collections.abc import Callable
from functools import partial
from io import StringIO
from typing import Any, TypeVar

import pydantic_monty as monty
from msgspec import Struct

from ferrule.core.data import Json
from ferrule.ext.code.functions import Function
from ferrule.ext.code.imports import importable_files
from ferrule.ext.code.limits import MODULES, ScriptLimits
from ferrule.ext.code.source import Source, Span, keywords_only
from ferrule.ext.code.values import Exporter
from ferrule.ext.code.worker import Pool, ScriptError, Worker

T = TypeVar("T")
SLEEP = "asyncio.sleep"
"""A request with this name asks for a delay, not for a tool call."""
MAX_MESSAGE = 10_000
_SCRIPT_FILE = "<python-input-0>"
_PENDING: Any = {"future": ...}
"""This answer gives the script a future, and lets it run on until it awaits one."""
_ADVICE = {
    ModuleNotFoundError: (
        f"A script has only these modules: {MODULES}. "
        "In place of io.StringIO(text), use text.splitlines(keepends=True)."
    ),
    NotImplementedError: "A script has only a subset of Python, so write this in a plainer way.",
    MemoryError: "Keep less data at a time.",
    TimeoutError: "Compute less in one script, or look for a loop that never ends.",
}


class Request(Struct):
    """A Request is a call that a script has made."""

    id: int
    name: str
    keywords: Json
    span: Span | None
    """This is where the call is written, or None if it is in text passed to `exec` or `eval`."""


class Suspended(Struct):
    """Suspended means that the script awaits a call. `requests` are the calls made since its last wait."""

    requests: list[Request]


class Finished(Struct):
    """Finished means that the script has run to its end."""

    value: Any
    never_awaited: list[Request]


class Outcome(Struct):
    """An Outcome is what a call returns in the script, or the exception that it raises there."""

    value: Any = None
    """This is the call's value, or the message of its exception."""
    exception: str | None = None
    """This is the name of a built-in exception."""


class Interpreter:
    """An Interpreter runs one script. Its steps raise `ScriptError`, and it must be closed."""

    _source: Source
    _snapshot: monty.FutureSnapshot | monty.FunctionSnapshot

    def __init__(self, pool: Pool, limits: ScriptLimits, find: Callable[[str], Function | None]) -> None:
        self._limits = limits
        self._find = find
        self._printed = StringIO()
        self._has_printed_too_much = False
        self._arguments = Exporter(limits.arguments, "the arguments of the script's calls")
        self._call_count = 0
        self._calls_block = False
        """This is true if the script runs as `Source.with_blocking_calls` has rewritten it."""
        self.last_span: Span | None = None
        """This is where the script's latest call is written."""
        self._worker = Worker(pool, limits)

    @property
    def printed(self) -> str:
        return self._printed.getvalue()

    async def start(self, source: Source) -> Suspended | Finished:
        self._source = source
        return await self._run(self._start)

    async def restore(self, source: Source, dump: bytes) -> Suspended:
        """Load a script from the state that `dump` returned, instead of starting it."""
        self._source = source
        await self._run(partial(self._restore, dump))
        return Suspended([])

    async def resume(self, outcomes: dict[int, Outcome]) -> Suspended | Finished:
        return await self._run(partial(self._resume, outcomes))

    async def dump(self) -> bytes:
        """Return the whole state of a script that is waiting."""
        return await self._run(self._snapshot.dump)

    def close(self) -> None:
        self._worker.close()

    async def wait_closed(self) -> None:
        await self._worker.wait_closed()

    async def _run(self, job: Callable[[], T]) -> T:
        try:
            return await self._worker.run(job)
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            raise ScriptError(_describe(error, self._source)) from None
        except monty.MontyError as error:
            raise ScriptError(f"The script's process failed: {error}") from None
        finally:
            if self._has_printed_too_much:  # This is the cause of whatever else went wrong.
                raise ScriptError(f"The script printed more than {self._limits.output:,} characters.")

    # The methods below run on the worker's thread, which talks to the interpreter's process.

    def _start(self) -> Suspended | Finished:
        rewritten = self._source.with_blocking_calls(self._find)
        self._calls_block = rewritten is not None
        code = rewritten or self._source.code
        session = self._worker.open_session()
        snapshot = session.feed_start(code, print_callback=self._print, os=importable_files())
        return self._run_until_waiting(snapshot)

    def _restore(self, dump: bytes) -> None:
        session = self._worker.open_session()
        snapshot = session.load_snapshot(dump, print_callback=self._print, os=importable_files())
        assert isinstance(snapshot, monty.FutureSnapshot | monty.FunctionSnapshot)
        self._calls_block = isinstance(snapshot, monty.FunctionSnapshot)
        self._snapshot = snapshot

    def _resume(self, outcomes: dict[int, Outcome]) -> Suspended | Finished:
        snapshot = self._snapshot
        if isinstance(snapshot, monty.FunctionSnapshot):
            return self._run_until_waiting(snapshot.resume(_as_answer(outcomes[snapshot.call_id])))
        ids = outcomes.keys() & snapshot.pending_call_ids
        return self._run_until_waiting(snapshot.resume({id: _as_answer(outcomes[id]) for id in ids}))

    def _run_until_waiting(self, snapshot: monty.SyncSnapshot) -> Suspended | Finished:
        requests: list[Request] = []
        while not isinstance(snapshot, monty.FutureSnapshot):
            if isinstance(snapshot, monty.MontyComplete):
                return Finished(self._export_result(snapshot.output), requests)
            if isinstance(snapshot, monty.NameLookupSnapshot):
                snapshot = self._look_up(snapshot)
            elif snapshot.is_os_function:
                snapshot = self._answer_system_call(snapshot, requests)
            else:
                try:
                    requests.append(self._request(snapshot))
                except (NameError, TypeError, ValueError) as error:
                    snapshot = snapshot.resume({"exception": error})
                    continue
                if self._calls_block:
                    break
                snapshot = snapshot.resume(_PENDING)
        self._snapshot = snapshot
        return Suspended(requests)

    def _print(self, stream: str, text: str) -> None:
        if self._has_printed_too_much:
            return
        room = self._limits.output - self._printed.tell()
        self._printed.write(text[:room])
        if len(text) > room:
            self._has_printed_too_much = True
            self._worker.kill()

    def _export_result(self, value: Any) -> Any:
        try:
            return Exporter(self._limits.output, "it", is_for_reading=True).export(value)
        except ValueError as error:
            raise ScriptError(f"The script ran to its end, but its result is lost: {error}.") from None

    def _look_up(self, snapshot: monty.NameLookupSnapshot) -> monty.SyncSnapshot:
        if not self._find(snapshot.variable_name):
            return snapshot.resume()

        def stand_in() -> None:
            """The interpreter takes only the name of this function, and reports each call by that name."""

        stand_in.__name__ = snapshot.variable_name
        return snapshot.resume(value=stand_in)

    def _answer_system_call(
        self, snapshot: monty.FunctionSnapshot, requests: list[Request]
    ) -> monty.SyncSnapshot:
        name = snapshot.function_name
        if name == "system.async_sleep":
            requests.append(Request(snapshot.call_id, SLEEP, {"delay": snapshot.args[0]}, None))
            return snapshot.resume(_PENDING)
        if name == "system.sleep":
            self._worker.closed.wait(min(snapshot.args[0], threading.TIMEOUT_MAX))
            return snapshot.resume({"return_value": None})
        if name == "import":
            return snapshot.resume_auto()  # This fails, unless the module is one of `importable_files`.
        problem = "a script has no files or environment of its own, so use a tool"
        return snapshot.resume({"exception": PermissionError(problem)})

    def _request(self, snapshot: monty.FunctionSnapshot) -> Request:
        name, position = snapshot.function_name, snapshot.position
        function = self._find(name)
        if function is None:
            raise NameError(f"name {name!r} is not defined")
        if snapshot.args:
            raise TypeError(keywords_only(function))
        span = (position.start, position.end) if position.filename == _SCRIPT_FILE else None
        self.last_span = span
        self._call_count += 1
        if self._call_count > self._limits.calls:
            limit = f"a script can make {self._limits.calls:,} calls"
            raise ScriptError(f"The script was stopped at a call of {name}: {limit}. Split up the work.")
        return Request(snapshot.call_id, name, self._arguments.export(snapshot.kwargs), span)


def _as_answer(outcome: Outcome) -> Any:
    if outcome.exception:
        return {"exc_type": outcome.exception, "message": outcome.value}
    return {"return_value": outcome.value}


def _describe(error: monty.MontyRuntimeError | monty.MontySyntaxError, source: Source) -> str:
    frames = [frame for frame in error.traceback() if frame.filename == _SCRIPT_FILE]
    lines = [f"Line {frame.line}: {source.text_of_line(frame.line)[:200]}" for frame in frames[-3:]]
    message = error.display("type-msg")
    if len(message) > MAX_MESSAGE:
        message = f"{message[:MAX_MESSAGE]}…"
    lines.append(message)
    advice = _ADVICE.get(type(error.exception()))
    if advice:
        lines.append(advice)
    return "\n".join(lines)
