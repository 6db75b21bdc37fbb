"""Reload changed sources while the server runs."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

from ferrule.core.errors import SetupError
from ferrule.core.masking import log, mask
from ferrule.core.skill import Skill
from ferrule.mcp.server.sighup import sighup_on_loop
from ferrule.policy.policy import Policy
from ferrule.runtime.catalog import Catalog
from ferrule.runtime.runtime import BaseRuntime
from ferrule.system.threads import in_thread

WATCH_SECONDS = 0.3


class Config(NamedTuple):
    """A Config is all that a reload can change."""

    skills: list[Skill]
    policy: Policy
    auth: Any = None
    version: object = None
    """This is equal for two processes that have read the same files."""


class ConfigSource(NamedTuple):
    """A ConfigSource gives a running server its next config."""

    load: Callable[[], Config]
    """This reads the config again. It blocks, and returns the same skills for unchanged sources."""
    has_changed: Callable[[], bool] | None = None
    """This returns whether a source has changed. Without it, only a signal causes a reload."""
    names: Sequence[str] = ()
    """These name the sources, whatever skills they hold. With them a restarted server finds its tasks."""


Prepare = Callable[[Config], Callable[[], None]]
"""With this function a transport checks a new config. It returns a function to call after the swap."""
Agree = Callable[[Config], Awaitable[None]]
"""This function is called when only the swap is left to do. It raises to keep the old config."""


class Reloader:
    """A Reloader swaps a runtime's config in one step, or else logs what is wrong and keeps the old one."""

    def __init__(self, runtime: BaseRuntime, source: ConfigSource, prepare: Prepare) -> None:
        self._runtime = runtime
        self.source = source
        self._prepare = prepare
        self._is_wanted = asyncio.Event()
        self._closing: set[asyncio.Task[None]] = set()

    def request(self) -> None:
        """Reload soon. Requests that come during a reload lead to one more."""
        self._is_wanted.set()

    @asynccontextmanager
    async def running(
        self, driver: Callable[[], Coroutine[Any, Any, None]] | None = None
    ) -> AsyncIterator[None]:
        """Until the block ends, reload at each `request` or change, unless `driver` decides when."""
        reloading = asyncio.create_task(driver() if driver else self._reload_when_wanted())
        try:
            yield
        finally:
            tasks = [reloading, *self._closing]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    @asynccontextmanager
    async def running_with_sighup(self) -> AsyncIterator[None]:
        """Until the block ends, reload at each SIGHUP or change."""
        async with self.running():
            with sighup_on_loop(self.request):
                yield

    def swap_closed(self, config: Config) -> None:
        """Give a config to a runtime that is not open, such as the one from which workers are forked."""
        finish = self._check(config)
        self._runtime.catalog.replace(config.skills, config.policy)
        finish()

    async def reload(self, agree: Agree | None = None) -> str | None:
        """Reload now. If that fails, log the problem and return it."""
        try:
            await self._reload(agree)
        except Exception as error:
            is_expected = isinstance(error, SetupError)
            problem = mask(str(error))
            log.error("The reload failed, so the old config stays: %s", problem, exc_info=not is_expected)
            return problem
        return None

    async def _reload_when_wanted(self) -> None:
        while True:
            await self._until_wanted()
            await self.reload()

    async def _until_wanted(self) -> None:
        if has_changed := self.source.has_changed:
            while not (self._is_wanted.is_set() or has_changed()):
                await asyncio.sleep(WATCH_SECONDS)
            await asyncio.sleep(WATCH_SECONDS)  # An editor may still be writing.
        else:
            await self._is_wanted.wait()
        self._is_wanted.clear()

    async def _reload(self, agree: Agree | None) -> None:
        config = await in_thread(self.source.load)
        finish = self._check(config)
        before_swap = partial(_agree_if_valid, agree, config) if agree else None
        await self._runtime.replace_skills(config.skills, config.policy, before_swap)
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


async def _agree_if_valid(agree: Agree, config: Config) -> None:
    """Look for names that clash before agreeing, since the swap must not fail after that."""
    trial = Catalog(config.policy)
    try:
        for skill in config.skills:
            trial.add(skill)
    finally:
        for name in list(trial.skills):
            trial.remove(name)
    await agree(config)
