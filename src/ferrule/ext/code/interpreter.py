"""Running a script in pydantic-monty, in a process of its own, from one wait for its calls to the next."""

import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from io import StringIO
from typing import Any

import pydantic_monty as monty
from msgspec import Struct

from ferrule.core.data import Json
from ferrule.core.errors import ToolError
from ferrule.ext.code.functions import Function
from ferrule.ext.code.limits import MAX_SCRIPTS, ScriptLimits
from ferrule.ext.code.source import Span, keywords_only
from ferrule.ext.code.values import Exporter
from ferrule.system.threads import in_thread

SLEEP = "asyncio.sleep"
"""The name in a request that is for no tool, but for some time to pass."""
WAIT_FOR_PROCESS_SECONDS = 30
MAX_MESSAGE = 10_000
_SCRIPT_FILE = "<python-input-0>"
_MAX_SUSPENSIONS = 1_000_000
_ADVICE = {
    ModuleNotFoundError: "A script has only the modules that run_code's description lists.",
    NotImplementedError: "A script has only a subset of Python, so write this in a plainer way.",
    MemoryError: "Keep less data at a time.",
    TimeoutError: "Compute less in one script, or look for a loop that never ends.",
}


class ScriptError(ToolError):
    """A script has failed, and cannot go on."""


class Request(Struct):
    """A Request is a call that a script has made."""

    id: int
    name: str
    keywords: Json
    span: Span | None
    """Where the call is written, or None if it is in text that the script passed to `exec` or `eval`."""


class Waiting(Struct):
    """The script waits for the outcome of some call. It has made these new ones since it last waited."""

    requests: list[Request]


class Finished(Struct):
    value: Any
    never_awaited: list[Request]


class Outcome(Struct):
    """An Outcome is what a call returns in the script, or the exception that it raises there."""

    value: Any = None
    exception: str | None = None


class Pool:
    """A Pool keeps the interpreter's processes, the first of which starts with the first script.

    It has monty's blocking interface, used from threads. The async one is slower, and its own threads can
    abort the process as Python exits.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._monty: monty.Monty | None = None

    def checkout(self, limits: ScriptLimits) -> monty.MontySession:
        with self._lock:
            if self._monty is None:
                pool = monty.Monty(max_processes=MAX_SCRIPTS, checkout_timeout=WAIT_FOR_PROCESS_SECONDS)
                self._monty = pool.__enter__()
            return self._monty.checkout(
                limits={
                    "max_feed_duration_secs": limits.compute_seconds,
                    "max_memory": limits.memory,
                    "max_suspensions": _MAX_SUSPENSIONS + 4 * limits.calls,
                }
            )

    def close(self) -> None:
        with self._lock:
            if self._monty:
                self._monty.__exit__(None, None, None)
            self._monty = None


class Interpreter:
    """An Interpreter runs one script. Its steps raise `ScriptError`, and it must be closed."""

    def __init__(self, pool: Pool, limits: ScriptLimits, find: Callable[[str], Function | None]) -> None:
        self._pool = pool
        self._limits = limits
        self._find = find
        self._printed = StringIO()
        self._has_printed_too_much = False
        self._arguments = Exporter(limits.arguments, "the arguments of the script's calls")
        self._call_count = 0
        self.last_span: Span | None = None
        """Where the script's latest call is written."""
        self._session = ExitStack()
        self._pid: int | None = None
        self._waiting: monty.FutureSnapshot | None = None
        self._running = threading.Lock()
        self._closed = threading.Event()

    @property
    def printed(self) -> str:
        return self._printed.getvalue()

    async def start(self, code: str) -> Waiting | Finished:
        return await self._step(lambda: self._open().feed_start(code, print_callback=self._print))

    async def restore(self, dump: bytes) -> Waiting | Finished:
        """Go on from a `dump`, in place of starting."""
        return await self._step(lambda: self._open().load_snapshot(dump, print_callback=self._print))

    async def resume(self, outcomes: dict[int, Outcome]) -> Waiting | Finished:
        waiting = self._waiting
        assert waiting
        return await self._step(lambda: waiting.resume(_answers(outcomes, waiting.pending_call_ids)))

    async def dump(self) -> bytes:
        """Return the whole state of a script that is waiting."""
        assert self._waiting
        dump: bytes = await in_thread(self._guarded, self._waiting.dump)
        return dump

    async def close(self) -> None:
        self._closed.set()
        if self._running.locked():
            self._kill()
        await in_thread(self._release)

    def _kill(self) -> None:
        """Kill the script's process, since nothing else stops it in the middle of a loop."""
        if self._pid:
            with suppress(OSError):
                os.kill(self._pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def _print(self, stream: str, text: str) -> None:
        if self._has_printed_too_much:
            return
        room = self._limits.output - self._printed.tell()
        self._printed.write(text[:room])
        if len(text) > room:
            self._has_printed_too_much = True
            self._kill()

    def _release(self) -> None:
        with self._running, suppress(monty.MontyError):
            self._session.close()

    def _open(self) -> monty.MontySession:
        try:
            session = self._session.enter_context(self._pool.checkout(self._limits))
        except TimeoutError:
            raise ScriptError(f"{MAX_SCRIPTS} scripts are already running. Try again later.") from None
        self._pid = session.worker_pid
        self._check_open()
        return session

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise ScriptError("The script was stopped.")

    async def _step(self, begin: Callable[[], monty.SyncSnapshot]) -> Waiting | Finished:
        step: Waiting | Finished = await in_thread(self._guarded, lambda: self._run_until_waiting(begin()))
        return step

    def _guarded(self, work: Callable[[], Any]) -> Any:
        with self._running:
            self._check_open()
            try:
                return work()
            except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
                raise ScriptError(_describe(error)) from None
            except monty.MontyError as error:
                raise ScriptError(f"The script's process failed: {error}") from None
            finally:
                if self._has_printed_too_much:  # This is the cause of whatever else went wrong.
                    raise ScriptError(f"The script printed more than {self._limits.output:,} characters.")

    def _run_until_waiting(self, snapshot: monty.SyncSnapshot) -> Waiting | Finished:
        requests: list[Request] = []
        while not isinstance(snapshot, monty.FutureSnapshot):
            if isinstance(snapshot, monty.MontyComplete):
                return Finished(self._export_result(snapshot.output), requests)
            if isinstance(snapshot, monty.NameLookupSnapshot):
                snapshot = self._look_up(snapshot)
            else:
                snapshot = self._answer_call(snapshot, requests)
        self._waiting = snapshot
        return Waiting(requests)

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

    def _answer_call(self, snapshot: monty.FunctionSnapshot, requests: list[Request]) -> monty.SyncSnapshot:
        name = snapshot.function_name
        if snapshot.is_os_function:
            if name == "system.async_sleep":
                requests.append(Request(snapshot.call_id, SLEEP, {"delay": snapshot.args[0]}, None))
                return snapshot.resume({"future": ...})
            if name == "system.sleep":
                self._closed.wait(min(snapshot.args[0], threading.TIMEOUT_MAX))
                return snapshot.resume({"return_value": None})
            if name == "import":
                return snapshot.resume_auto()  # It has no modules to offer, and says so.
            problem = "a script has no files or environment of its own, so use a tool"
            return snapshot.resume({"exception": PermissionError(problem)})
        try:
            requests.append(self._request(snapshot))
        except (NameError, TypeError, ValueError) as error:
            return snapshot.resume({"exception": error})
        return snapshot.resume({"future": ...})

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
