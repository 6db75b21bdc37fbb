"""This module runs the lifespans of a runtime's skills, and keeps track of which skills are open."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from typing import Any

from ferrule.core.errors import SetupError
from ferrule.core.masking import log, mask
from ferrule.core.skill import Skill
from ferrule.runtime.scheduler import batches


class OpenSkills:
    """OpenSkills holds a runtime's skills open. All the views of one skill share one run of its lifespans."""

    def __init__(self, before_open: Callable[[Skill], None]) -> None:
        self._before_open = before_open
        self._runs: dict[Skill, _LifespanRun] = {}

    def __contains__(self, skill: Skill) -> bool:
        return skill.base in self._runs

    @property
    def skills(self) -> list[Skill]:
        """Return the open skills, in the order in which they opened."""
        return list(self._runs)

    def state_of(self, skill: Skill) -> Any:
        """Return the value that a skill's lifespan yielded, or None."""
        run = self._runs.get(skill.base)
        return run.state if run else None

    async def open(self, skills: Iterable[Skill]) -> list[Skill]:
        """Open the skills that are not open yet, and return those. If one fails, none of them stays open."""
        opened = []
        try:
            for skill in skills:
                if skill not in self:
                    self._before_open(skill)
                    self._runs[skill.base] = _LifespanRun(skill)
                    opened.append(skill)
                    await self._runs[skill.base].open()
            await asyncio.gather(*(skill.ready() for skill in opened if skill.ready))
        except BaseException:
            await self.close(opened)
            raise
        return opened

    async def close(self, skills: Sequence[Skill]) -> None:
        """Close those of the skills that are open, in reverse order."""
        runs = [self._runs.pop(skill.base) for skill in reversed(skills) if skill in self]
        # Skills that started side by side depend on no order among themselves, and may be slow to stop.
        for batch in batches(runs, lambda run: bool(run.skill.ready)):
            await asyncio.gather(*(run.close() for run in batch))


class _LifespanRun:
    """A _LifespanRun runs one skill's lifespans.

    It has a task of its own, because a task group must be left by the task that entered it.
    """

    def __init__(self, skill: Skill) -> None:
        self.skill = skill
        self.state: Any = None
        self._opened = asyncio.Event()
        self._closing = asyncio.Event()
        self._failure: BaseException | None = None
        self._task: asyncio.Task[None] | None = None

    async def open(self) -> None:
        if not self.skill.lifespans:
            return
        self._task = asyncio.create_task(self._run())
        try:
            await self._opened.wait()
        except asyncio.CancelledError:
            self._task.cancel()
            raise
        if self._failure:
            problem = mask(f"{type(self._failure).__name__}: {self._failure}")
            raise SetupError(f"Skill {self.skill.name!r} failed to open: {problem}") from self._failure

    async def close(self) -> None:
        self._closing.set()
        if self._task:
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        try:
            async with AsyncExitStack() as stack:
                for lifespan in self.skill.lifespans:
                    manager = lifespan()
                    if hasattr(manager, "__aenter__"):
                        state = await stack.enter_async_context(manager)
                    else:
                        state = stack.enter_context(manager)
                    if state is not None:
                        self.state = state
                self._opened.set()
                await self._closing.wait()
        except (Exception, SystemExit) as error:
            self._failure = error
            if self._opened.is_set():
                log.exception("Skill %r failed to close", self.skill.name)
        finally:
            self._opened.set()
