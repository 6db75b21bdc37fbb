"""Taking up a changed config while the server runs."""

import asyncio
from collections.abc import Callable
from typing import Any, NamedTuple

from ferrule.core.errors import SetupError
from ferrule.core.masking import log, mask
from ferrule.core.skill import Skill
from ferrule.mcp.server.http.app import App
from ferrule.mcp.server.http.login import Login, login_for
from ferrule.policy.policy import Policy
from ferrule.runtime.replacing import close_unused_skills, replace_skills
from ferrule.runtime.upstreams import expect_hosts
from ferrule.system.threads import in_thread


class Config(NamedTuple):
    """A Config is all that a reload can change."""

    skills: list[Skill]
    policy: Policy
    auth: Any


class Reloader:
    """A Reloader swaps an app's config in one step, or else logs what is wrong and keeps the old one.

    Args:
        load: Reads the config again. It blocks, and returns the same skills for sources that are unchanged.
        printed_token: The auth that the server made up at its start, which stays while a config has none.
    """

    def __init__(self, app: App, load: Callable[[], Config], printed_token: Any = None) -> None:
        self._app = app
        self._printed_token = printed_token
        self._load = load
        self._is_wanted = False
        self._task: asyncio.Task[None] | None = None
        self._closing: set[asyncio.Task[None]] = set()

    def request(self) -> None:
        """Reload soon. Requests that come during a reload lead to one more."""
        self._is_wanted = True
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._reload_while_wanted())

    async def stop(self) -> None:
        tasks = [task for task in (self._task, *self._closing) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def reload_closed(self) -> None:
        """Reload an app that is not open, as is the one from which new workers are forked."""
        try:
            config = self._load()
            login = self._checked_login(config)
            self._app.runtime.catalog.replace(config.skills, config.policy)
        except Exception:
            return  # Each worker meets the same error, and logs it.
        self._app.set_login(login)

    async def _reload_while_wanted(self) -> None:
        runtime = self._app.runtime
        while self._is_wanted:
            self._is_wanted = False
            try:
                config = await in_thread(self._load)
                login = self._checked_login(config)
                await replace_skills(runtime, config.skills, config.policy)
            except Exception as error:
                is_expected = isinstance(error, SetupError)
                problem = mask(str(error))
                log.error("The reload failed, so the old config stays: %s", problem, exc_info=not is_expected)
                continue
            self._app.set_login(login)
            closing = asyncio.create_task(close_unused_skills(runtime))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
            for line in ("The config is reloaded.", *runtime.warnings()):
                log.warning("%s", line)

    def _checked_login(self, config: Config) -> Login | None:
        """Return the login of a config that can take the present one's place. Raises `SetupError`."""
        login = login_for(config.skills, config.auth or self._printed_token)
        if bool(login) != self._app.has_login:
            raise SetupError("Turning auth on or off takes a restart.")
        present = self._app.runtime.skills
        for skill in config.skills:
            # At a start, a source that will not load is only reported. Here a working one would be lost.
            was_working = skill.name in present and not present[skill.name].failure
            if skill.failure and not skill.upstream and was_working:
                raise SetupError(f"{skill.name}: {skill.failure}")
        expect_hosts(config.skills, has_auth=bool(login) and not self._printed_token)
        return login
