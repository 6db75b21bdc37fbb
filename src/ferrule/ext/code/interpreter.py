"""Run a script in pydantic-monty, in steps that each end when the script waits for its calls."""

import threading
from collections.abc import Callable
from io import StringIO
from typing import Any, TypeVar, cast

import pydantic_monty as monty
from msgspec import Struct

from ferrule.core.data import Json
from ferrule.ext.code.functions import Function
from ferrule.ext.code.limits import ScriptLimits
from ferrule.ext.code.source import Span, keywords_only
from ferrule.ext.code.values import Exporter
from ferrule.ext.code.worker import Pool, ScriptError, Worker

T = TypeVar("T")
SLEEP = "asyncio.sleep"
"""A request with this name asks for a delay, not for a tool call."""
MAX_MESSAGE = 10_000
_SCRIPT_FILE = "<python-input-0>"
_ADVICE = {
    ModuleNotFoundError: "A script has only the modules that run_code's description lists.",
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


class Waiting(Struct):
    """Waiting means that the script awaits a call. `requests` are the calls made since its last wait."""

    requests: list[Request]


class Finished(Struct):
    value: Any
    never_awaited: list[Request]


class Outcome(Struct):
    """An Outcome is what a call returns in the script, or the exception that it raises there."""

    value: Any = None
    exception: str | None = None


class Interpreter:
    """An Interpreter runs one script. Its steps raise `ScriptError`, and it must be closed."""

    def __init__(self, pool: Pool, limits: ScriptLimits, find: Callable[[str], Function | None]) -> None:
        self._limits = limits
        self._find = find
        self._printed = StringIO()
        self._has_printed_too_much = False
        self._arguments = Exporter(limits.arguments, "the arguments of the script's calls")
        self._call_count = 0
        self.last_span: Span | None = None
        """This is where the script's latest call is written."""
        self._waiting: monty.FutureSnapshot | monty.FunctionSnapshot | Exception | None = None
        self._worker = Worker(pool, limits, after_job=self._reach_wait)

    @property
    def printed(self) -> str:
        return self._printed.getvalue()

    async def start(self, code: str) -> Waiting | Finished:
        def start() -> Waiting | Finished:
            session = self._worker.open_session()
            return self._run_until_waiting(session.feed_start(code, print_callback=self._print))

        return await self._run(start)

    async def restore(self, dump: bytes) -> Waiting | Finished:
        """Resume a script from the state that `dump` returned, instead of starting it."""

        def restore() -> Waiting | Finished:
            session = self._worker.open_session()
            return self._run_until_waiting(session.load_snapshot(dump, print_callback=self._print))

        return await self._run(restore)

    async def resume(self, outcomes: dict[int, Outcome]) -> Waiting | Finished:
        def resume() -> Waiting | Finished:
            wait = self._current_wait()
            return self._run_until_waiting(wait.resume(_answers(outcomes, wait.pending_call_ids)))

        return await self._run(resume)

    async def dump(self) -> bytes:
        """Return the whole state of a script that is waiting."""
        return await self._run(lambda: self._current_wait().dump())

    async def close(self) -> None:
        await self._worker.close()

    async def _run(self, job: Callable[[], T]) -> T:
        try:
            return await self._worker.run(job)
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            raise ScriptError(_describe(error)) from None
        except monty.MontyError as error:
            raise ScriptError(f"The script's process failed: {error}") from None
        finally:
            if self._has_printed_too_much:  # This is the cause of whatever else went wrong.
                raise ScriptError(f"The script printed more than {self._limits.output:,} characters.")

    # The methods below run on the worker's thread.

    def _run_until_waiting(self, snapshot: monty.SyncSnapshot) -> Waiting | Finished:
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
                if snapshot.allow_eager_await:
                    break  # The script's next step is to await this call, so the call can start now.
                snapshot = snapshot.resume({"future": ...})
        self._waiting = snapshot
        return Waiting(requests)

    def _reach_wait(self) -> None:
        """Advance a script that has stopped just before an `await` to that `await`."""
        if isinstance(self._waiting, monty.FunctionSnapshot):
            try:
                self._waiting = cast(monty.FutureSnapshot, self._waiting.resume({"future": ...}))
            except Exception as error:
                self._waiting = error

    def _current_wait(self) -> monty.FutureSnapshot:
        if isinstance(self._waiting, Exception):
            raise self._waiting
        assert isinstance(self._waiting, monty.FutureSnapshot)
        return self._waiting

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
            return Exporter(self._limits.output, "it").export(value)
        except ValueError as error:
            raise ScriptError(f"The script ran to its end, but its result is lost: {error}.") from None

    def _look_up(self, snapshot: monty.NameLookupSnapshot) -> monty.SyncSnapshot:
        if not self._find(snapshot.variable_name):
            return snapshot.resume()

        def stand_in() -> None:
            """The script gets only this function's name, under which its calls come back here."""

        stand_in.__name__ = snapshot.variable_name
        return snapshot.resume(value=stand_in)

    def _answer_system_call(
        self, snapshot: monty.FunctionSnapshot, requests: list[Request]
    ) -> monty.SyncSnapshot:
        name = snapshot.function_name
        if name == "system.async_sleep":
            requests.append(Request(snapshot.call_id, SLEEP, {"delay": snapshot.args[0]}, None))
            return snapshot.resume({"future": ...})
        if name == "system.sleep":
            self._worker.closed.wait(min(snapshot.args[0], threading.TIMEOUT_MAX))
            return snapshot.resume({"return_value": None})
        if name == "import":
            return snapshot.resume_auto()  # There are no modules to offer, so this fails the import.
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


def _answers(outcomes: dict[int, Outcome], awaited_ids: list[int]) -> dict[int, Any]:
    answers: dict[int, Any] = {}
    for id in outcomes.keys() & awaited_ids:
        outcome = outcomes[id]
        if outcome.exception:
            answers[id] = {"exc_type": outcome.exception, "message": outcome.value}
        else:
            answers[id] = {"return_value": outcome.value}
    return answers


def _describe(error: monty.MontyRuntimeError | monty.MontySyntaxError) -> str:
    frames = [frame for frame in error.traceback() if frame.filename == _SCRIPT_FILE]
    lines = [f"Line {frame.line}: {(frame.source_line or '').strip()[:200]}" for frame in frames[-3:]]
    message = error.display("type-msg")
    lines.append(message if len(message) <= MAX_MESSAGE else f"{message[:MAX_MESSAGE]}…")
    if advice := _ADVICE.get(type(error.exception())):
        lines.append(advice)
    return "\n".join(lines)
