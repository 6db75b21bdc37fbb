"""This module runs a command's session, and shows its questions and progress at the terminal."""

import logging
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from ferrule.assembly import Runtime
from ferrule.cli.options import build_runtime, stdout_reserved
from ferrule.core.context import LogLevel
from ferrule.core.data import Json
from ferrule.core.errors import SetupError
from ferrule.core.masking import log, mask
from ferrule.core.verdict import Caller
from ferrule.ext.terminal import answer_in_terminal, approve_in_terminal
from ferrule.runtime.callbacks import Answer, Approval, Question
from ferrule.runtime.conversation import ONE_SHOT
from ferrule.runtime.errors import error_result
from ferrule.runtime.session import Session
from ferrule.system import loop

T = TypeVar("T")


def in_session(
    options: Namespace, work: Callable[[Session], Awaitable[T]], caller: Caller | None = None, **settings: Any
) -> T:
    """Load the sources, and run one command's work in a new session."""
    with stdout_reserved():
        return loop.run(_run_session(build_runtime(options, **settings), work, caller))


async def _run_session(runtime: Runtime, work: Callable[[Session], Awaitable[T]], caller: Caller | None) -> T:
    terminal = _Terminal()
    log.addFilter(_without_tracebacks)
    async with runtime:
        report_problems(runtime)
        session = runtime.session(
            approve=terminal.approve if is_attended() else None,
            answer=terminal.answer if is_attended() else None,
            progress=terminal.progress if sys.stderr.isatty() else None,
            log=terminal.log,
            caller=caller,
            id=ONE_SHOT,
        )
        try:
            return await work(session)
        finally:
            terminal.clear()


def report_problems(runtime: Runtime) -> None:
    """Print the sources' warnings. Raise `SetupError` if all the sources failed."""
    skills = runtime.skills.values()
    lines = "\n".join(runtime.warnings())
    if skills and all(skill.failure for skill in skills):
        raise SetupError(lines)
    if lines:
        print(mask(lines), file=sys.stderr)


def is_attended() -> bool:
    """Return whether a person can be asked at the terminal."""
    return sys.stdin.isatty() and sys.stderr.isatty()


def confirm(question: str, default: bool) -> bool:
    """Ask a yes-or-no question. The end of the input counts as no."""
    choices = "[Y/n]" if default else "[y/N]"
    print("".join(filter(str.isprintable, question)), choices, end=" ", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if answer == "\n":
        return default
    return answer.strip().lower() in ("y", "yes")


def _without_tracebacks(record: logging.LogRecord) -> bool:
    """Filter out the log record of a failed call, since the error result already says what failed."""
    return record.funcName != error_result.__name__


class _Terminal:
    """A _Terminal shows a session's progress bar, and clears it before it asks a question."""

    _bar: Any = None

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

        if self._bar is None:
            columns = BarColumn(), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True)
            self._bar.add_task("", total=None)
            self._bar.start()
        last_line = (message or "").strip().rpartition("\n")[2]
        self._bar.update(
            0, completed=done, total=total, description="".join(filter(str.isprintable, last_line))
        )

    def log(self, message: str, level: LogLevel) -> None:
        if level != "debug":
            print(message, file=sys.stderr)

    def approve(self, approval: Approval) -> Answer:
        self.clear()
        return approve_in_terminal(approval)

    def answer(self, question: Question) -> Json | None:
        self.clear()
        return answer_in_terminal(question)

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
