"""Reload changed sources while the server runs."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from ferrule.core.errors import SetupError
from ferrule.core.masking import log, mask
from ferrule.core.skill import Skill
from ferrule.policy.policy import Policy
from ferrule.runtime.runtime import BaseRuntime
from ferrule.system.threads import in_thread

WATCH_SECONDS = 0.3


class Config(NamedTuple):
    """A Config is all that a reload can change."""

    skills: list[Skill]
    policy: Policy
    auth: Any = None


class ConfigSource(NamedTuple):
    """A ConfigSource gives a running server its next config."""

    load: Callable[[], Config]
    """This reads the config again. It blocks, and returns the same skills for unchanged sources."""
    has_changed: Callable[[], bool] | None = None
    """This returns whether a source has changed. Without it, only a signal causes a reload."""


Prepare = Callable[[Config], Callable[[], None]]
"""With this function a transport checks a new config. It returns a function to call after the swap."""


class Reloader:
    """A Reloader swaps a runtime's config in one step, or else logs what is wrong and keeps the old one."""

    def __init__(self, runtime: BaseRuntime, source: ConfigSource, prepare: Prepare) -> None:
        self._runtime = runtime
        self._source = source
        self._prepare = prepare
        self._is_wanted = asyncio.Event()
        self._closing: set[asyncio.Task[None]] = set()

    def request(self) -> None:
        """Reload soon. Requests that come during a reload lead to one more."""
        self._is_wanted.set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Until the block ends, reload whenever `request` is called or the source changes."""
        reloading = asyncio.create_task(self._reload_when_wanted())
        try:
            yield
        finally:
            tasks = [reloading, *self._closing]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def reload_closed(self) -> None:
        """Reload a runtime that is not open, such as the one from which new workers are forked."""
        try:
            config = self._source.load()
            finish = self._check(config)
            self._runtime.catalog.replace(config.skills, config.policy)
        except Exception:
            return  # Each worker meets the same error, and logs it.
        finish()

    async def _reload_when_wanted(self) -> None:
        while True:
            await self._until_wanted()
            try:
                await self._reload()
            except Exception as error:
                is_expected = isinstance(error, SetupError)
                problem = mask(str(error))
                log.error("The reload failed, so the old config stays: %s", problem, exc_info=not is_expected)

    async def _until_wanted(self) -> None:
        if has_changed := self._source.has_changed:
            while not (self._is_wanted.is_set() or has_changed()):
                await asyncio.sleep(WATCH_SECONDS)
            await asyncio.sleep(WATCH_SECONDS)  # An editor may still be writing.
        else:
            await self._is_wanted.wait()
        self._is_wanted.clear()

    async def _reload(self) -> None:
        config = await in_thread(self._source.load)
        finish = self._check(config)
        await self._runtime.replace_skills(config.skills, config.policy)
        finish()
        closing = asyncio.create_task(self._runtime.close_unused_skills())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
        for line in ("The config is reloaded.", *self._runtime.warnings()):
            log.warning("%s", line)

    def _check(self, config: Config) -> Callable[[], None]:
        for skill in config.skills:
            if not skill.upstream:  # A server is checked once it has started.
                self._runtime.check_replacement(skill)
        return self._prepare(config)
