"""This module runs a command's session, with prompts and progress shown at the terminal."""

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
        return loop.run(_converse(build_runtime(options, **settings), work, caller))


async def _converse(runtime: Runtime, work: Callable[[Session], Awaitable[T]], caller: Caller | None) -> T:
    screen = _Screen()
    is_attended = sys.stdin.isatty() and sys.stderr.isatty()
    log.addFilter(_without_tracebacks)
    async with runtime:
        report_problems(runtime)
        session = runtime.session(
            approve=screen.approve if is_attended else None,
            answer=screen.answer if is_attended else None,
            progress=screen.progress if sys.stderr.isatty() else None,
            log=screen.log,
            caller=caller,
            id=ONE_SHOT,
        )
        try:
            return await work(session)
        finally:
            screen.clear()


def report_problems(runtime: Runtime) -> None:
    """Print the sources' warnings. Raise `SetupError` if all the sources failed."""
    skills = runtime.skills.values()
    lines = "\n".join(runtime.warnings())
    if skills and all(skill.failure for skill in skills):
        raise SetupError(lines)
    if lines:
        print(mask(lines), file=sys.stderr)


def _without_tracebacks(record: logging.LogRecord) -> bool:
    """Filter out the log record of a failed call, since the error result already says what failed."""
    return record.funcName != error_result.__name__


class _Screen:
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
