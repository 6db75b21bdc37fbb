"""Changing all of an open runtime's skills at once, without failing a call."""

import asyncio

from ferrule.core.errors import SetupError
from ferrule.core.skill import Skill
from ferrule.policy.policy import Policy
from ferrule.runtime.lifespans import OpenSkill
from ferrule.runtime.runtime import BaseRuntime

DRAIN_SECONDS = 120
QUIET_SECONDS = 0.25


async def replace_skills(runtime: BaseRuntime, skills: list[Skill], policy: Policy) -> None:
    """Open the skills that are new, and then offer these in place of all others. On an error nothing changes.

    A skill with the same `base` as an open one is not opened again. The others stay open for the calls that
    they have, until `close_unused_skills`.
    """
    open_skills = runtime.open_skills
    by_base = {open_skill.skill.base: open_skill for open_skill in open_skills.values()}
    added = {skill.base: OpenSkill(skill) for skill in skills if skill.base not in by_base}
    try:
        for open_skill in added.values():
            await open_skill.open()
        await asyncio.gather(*(_until_ready(open_skill.skill) for open_skill in added.values()))
        for open_skill in added.values():
            _check_started(runtime, open_skill.skill)
        runtime.catalog.replace(skills, policy)
    except BaseException:
        await asyncio.gather(*(open_skill.close() for open_skill in added.values()))
        raise
    by_base |= added
    for skill in skills:
        displaced = open_skills.get(skill.name)
        open_skills[skill.name] = by_base[skill.base]
        if displaced and displaced not in open_skills.values():
            open_skills[f"{skill.name} ({id(displaced)})"] = displaced


async def close_unused_skills(runtime: BaseRuntime) -> None:
    """Close each skill that is open but no longer offered, once its calls have ended."""
    unused = {open_skill for open_skill in runtime.open_skills.values() if _is_unused(runtime, open_skill)}
    await asyncio.gather(*(_close_when_quiet(runtime, open_skill) for open_skill in unused))


async def _until_ready(skill: Skill) -> None:
    if skill.ready:
        await skill.ready()
    if skill.upstream:
        await skill.upstream.started()


def _check_started(runtime: BaseRuntime, skill: Skill) -> None:
    """Raise `SetupError` if a server that has failed would take the place of one that works."""
    present = runtime.skills.get(skill.name)
    if skill.upstream and skill.failure and present and not present.failure:
        raise SetupError(f"{skill.name}: {skill.failure}")


def _is_unused(runtime: BaseRuntime, open_skill: OpenSkill) -> bool:
    return all(skill.base is not open_skill.skill.base for skill in runtime.skills.values())


async def _close_when_quiet(runtime: BaseRuntime, open_skill: OpenSkill) -> None:
    base = open_skill.skill.base
    handlers = runtime.dispatcher.pipeline.handlers
    loop = asyncio.get_running_loop()
    deadline = loop.time() + DRAIN_SECONDS
    quiet_checks = 0
    while (
        quiet_checks < 2 and loop.time() < deadline
    ):  # The first may fall between two calls that take turns.
        await asyncio.sleep(QUIET_SECONDS)
        quiet_checks = 0 if handlers.is_running(base) else quiet_checks + 1
    names = [name for name, held in runtime.open_skills.items() if held is open_skill]
    if not names or not _is_unused(runtime, open_skill):  # A later change has closed it, or brought it back.
        return
    runtime.catalog.withdraw(base)
    for name in names:
        del runtime.open_skills[name]
    closing = asyncio.create_task(open_skill.close())
    try:
        await asyncio.shield(closing)
    finally:
        await closing  # Even if the server is stopping, since the runtime no longer knows of this skill.
