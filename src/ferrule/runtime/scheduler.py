"""This module decides which calls run together, and which run one at a time."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import TypeVar

from ferrule.core.masking import log
from ferrule.core.result import Result
from ferrule.runtime.call import Call, CallNext
from ferrule.runtime.slot import Slot

T = TypeVar("T")
SLOW_WAIT_SECONDS = 1
_NESTED_WAIT_LOCK = "\0nested"  # No skill's lock has this name.


class Scheduler:
    """A Scheduler gives each call a slot. Concurrency-safe calls share their skill's lock."""

    def __init__(self) -> None:
        self._reported_skills: set[str] = set()

    def slot(self, call: Call) -> Slot:
        """Return the slot for a call whose arguments are valid."""
        return Slot(call.lock, call.is_concurrency_safe(), call.slot, partial(self._wait, call))

    async def keep_place(self, call: Call, call_next: CallNext) -> Result:
        """Take a large call's slot before it is checked in a thread, so that no later call overtakes it."""
        is_always_safe = call.skill.concurrency_flag(call.tool) is True
        async with Slot(call.lock, is_always_safe, call.slot, partial(self._wait, call)) as slot:
            return await call_next(call.in_slot(slot))

    async def _wait(self, call: Call, slot: Slot) -> None:
        timer = asyncio.get_running_loop().call_later(SLOW_WAIT_SECONDS, self._report_slow_wait, call)
        try:
            if slot.parent:
                await slot.acquire_nested(call.conversation.lock(_NESTED_WAIT_LOCK))
            else:
                await slot.acquire()
        finally:
            timer.cancel()

    def _report_slow_wait(self, call: Call) -> None:
        if call.skill.name not in self._reported_skills:
            self._reported_skills.add(call.skill.name)
            log.warning("%s", _slow_wait_advice(call))


def _slow_wait_advice(call: Call) -> str:
    skill = call.skill.name
    return (
        f"A call of {call.name} has waited {SLOW_WAIT_SECONDS} s to start, because one conversation's calls "
        f"to the skill {skill!r} run one at a time. To let a tool's calls overlap, give it read_only=True if "
        "it only reads, or concurrency_safe=True. For the whole skill, write "
        f"Skill(..., concurrency_safe=True), or concurrency_safe = true under [skills.{skill}] in the config."
    )


def batches(items: Iterable[T], runs_together: Callable[[T], bool]) -> Iterator[list[T]]:
    """Yield the neighbouring items that run together as one batch, and each other item as its own batch.

    No item after one that runs alone is examined until that one has run, since it may change the answer.
    """
    for together, neighbours in groupby(items, runs_together):
        if together:
            yield list(neighbours)
        else:
            for item in neighbours:
                yield [item]
