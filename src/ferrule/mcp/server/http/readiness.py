"""Run the checks behind `/ready`: of the store, of each upstream server, and each skill's own."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

from ferrule.core.data import Json
from ferrule.core.errors import ToolError
from ferrule.core.masking import log, mask
from ferrule.core.skill import Skill
from ferrule.runtime.runtime import BaseRuntime
from ferrule.system.tasks import maybe_await
from ferrule.system.threads import in_thread

CHECK_SECONDS = 3


class Readiness:
    """Readiness runs the checks. Concurrent requests share one run."""

    def __init__(self, runtime: BaseRuntime) -> None:
        self._runtime = runtime
        self._run: asyncio.Task[Json] | None = None

    async def report(self) -> Json:
        """Return the `status`, with the state of the `store` and of each of the `sources`."""
        if self._run is None or self._run.done():
            self._run = asyncio.create_task(self._check_all())
        return await asyncio.shield(self._run)

    async def _check_all(self) -> Json:
        skills = list(self._runtime.skills.values())
        store, *states = await asyncio.gather(self._check_store(), *map(self._check_skill, skills))
        status = "ok"
        if any(state["state"] == "unready" for state in (store, *states)):
            status = "unready"
        elif any(state["state"] == "failed" for state in states):
            # Every replica has the same upstreams, so taking this one out of service would help nobody.
            status = "degraded"
        sources = {skill.name: state for skill, state in zip(skills, states, strict=True)}
        return {"status": status, "store": store, "sources": sources}

    async def _check_store(self) -> Json:
        try:
            await self._runtime.store.get("", "ready")
        except ToolError as error:
            return {"state": "unready", "error": str(error)}
        return {"state": "running"}

    async def _check_skill(self, skill: Skill) -> Json:
        state = self._runtime.dispatcher.open_skills.state_of(skill)
        for check in skill.health_checks:
            if problem := await _problem_of(check, state):
                return {"state": "unready", "error": problem}
        if skill.upstream:
            status = skill.upstream.status()
            # The error is shown only in the log and the console, since it may hold a caller's data.
            return {"state": status.state, "instances": status.instances}
        if skill.failure:
            return {"state": "failed", "error": mask(skill.failure)}
        return {"state": "running"}


async def _problem_of(check: Callable[..., Any], state: Any) -> str | None:
    """Run one of a skill's health checks, and return what is wrong, or None."""
    arguments = [state] if inspect.signature(check).parameters else []
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            answer = await maybe_await(await in_thread(check, *arguments))
    except TimeoutError:
        return f"Its check took more than {CHECK_SECONDS} s."
    except ToolError as error:
        return mask(str(error))
    except Exception as error:
        log.warning("A health check failed: %r", error)
        return f"Its check raised {type(error).__name__}."
    return "Its check returned False." if answer is False else None
