"""Holding a skill open."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

from ferrule.core.errors import SetupError
from ferrule.core.masking import log, mask
from ferrule.core.skill import Skill


class OpenSkill:
    """A skill's lifespans, in a task of their own: task groups must be left by the task that entered them."""

    def __init__(self, skill: Skill) -> None:
        self.skill = skill
        self.state: Any = None
        self._opened, self._closing = asyncio.Event(), asyncio.Event()
        self._failure: BaseException | None = None
        self._task: asyncio.Task[None] | None = None

    async def open(self) -> None:
        if not self.skill.lifespans:
            return
        self._task = asyncio.create_task(self._live())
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

    async def _live(self) -> None:
        try:
            async with AsyncExitStack() as stack:
                for lifespan in self.skill.lifespans:
                    manager = lifespan()
                    if hasattr(manager, "__aenter__"):
                        state = await stack.enter_async_context(manager)
                    else:
                        state = stack.enter_context(manager)
                    self.state = self.state if state is None else state
                self._opened.set()
                await self._closing.wait()
        except (Exception, SystemExit) as error:
            self._failure = error
            if self._opened.is_set():
                log.exception("Skill %r failed to close", self.skill.name)
        finally:
            self._opened.set()
