"""A conversation with the person at the terminal."""

import logging
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from ferrule.core.context import LogLevel
from ferrule.core.data import Json
from ferrule.core.errors import SetupError
from ferrule.runtime.host import Answer, Approval, Question
from ferrule.runtime.masking import log, mask
from ferrule.runtime.runtime import Runtime
from ferrule.runtime.session import Session
from ferrule.runtime.terminal import answer_in_terminal, approve_in_terminal


@asynccontextmanager
async def terminal_session(runtime: Runtime) -> AsyncIterator[Session]:
    """Open the runtime for one command. It asks only if a person is there to answer."""
    screen = _Screen()
    is_attended = sys.stdin.isatty() and sys.stderr.isatty()
    log.addFilter(_without_tracebacks)
    async with runtime:
        report_problems(runtime)
        try:
            yield runtime.session(
                approve=screen.approve if is_attended else None,
                answer=screen.answer if is_attended else None,
                progress=screen.progress if sys.stderr.isatty() else None,
                log=screen.log,
                id="command-line",
            )
        finally:
            screen.clear()


def report_problems(runtime: Runtime) -> None:
    """Say what the sources left out. If none of them works, that is the command's failure."""
    skills = runtime.skills.values()
    lines = "\n".join(line for skill in skills for line in skill.troubles)
    if skills and all(skill.failure for skill in skills):
        raise SetupError(lines)
    if lines:
        print(mask(lines), file=sys.stderr)


def _without_tracebacks(record: logging.LogRecord) -> bool:
    """The error result already says what failed."""
    return record.funcName != "failure"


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
