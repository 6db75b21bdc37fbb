"""This module limits the number of per-caller server instances, and stops those that are idle."""

import asyncio
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from ferrule.core.errors import ToolError
from ferrule.sources.servers.supervisor import Supervisor


class Pool:
    """A Pool holds at most `capacity` instances, and stops each that has had no call for `idle` seconds."""

    def __init__(self, idle: float, capacity: int) -> None:
        self._idle = idle
        self._capacity = capacity
        self._supervisors: dict[Hashable, Supervisor] = {}
        self._keys: dict[Supervisor, Hashable] = {}
        self._users: Counter[Supervisor] = Counter()
        self._timers: dict[Supervisor, asyncio.TimerHandle] = {}
        """The stop timer of each idle instance, with the longest idle first."""
        self._stopping: dict[Hashable, asyncio.Task[None]] = {}

    def supervisors(self) -> list[Supervisor]:
        return list(self._keys)

    def get(self, key: Hashable) -> Supervisor | None:
        return self._supervisors.get(key)

    def add(self, key: Hashable, build: Callable[[], Supervisor]) -> Supervisor:
        """Start an instance. If the pool is full, stop the longest idle one first. Raises `ToolError`."""
        is_full = len(self._supervisors) >= self._capacity
        if is_full and not self._timers:
            raise ToolError(f"is busy for {self._capacity} other callers, its max_instances. Try again soon.")
        supervisor = build()
        # The new instance waits for the caller's previous one to stop, since that may still hold their files.
        # In a full pool it also waits for the instance that it replaces.
        predecessors = [self._stopping[key]] if key in self._stopping else []
        if is_full:
            predecessors.append(self._stop(next(iter(self._timers))))
        self._supervisors[key] = supervisor
        self._keys[supervisor] = key
        self._start_timer(supervisor)
        supervisor.start(predecessors)
        return supervisor

    @contextmanager
    def using(self, supervisor: Supervisor) -> Iterator[None]:
        """Keep an instance running during a call or a subscription, if it is in the pool."""
        if timer := self._timers.pop(supervisor, None):
            timer.cancel()
        self._users[supervisor] += 1
        try:
            yield
        finally:
            self._users[supervisor] -= 1
            if not self._users[supervisor]:
                del self._users[supervisor]
                if supervisor in self._keys:
                    self._start_timer(supervisor)

    async def close(self) -> None:
        for supervisor in self.supervisors():
            self._stop(supervisor)
        await asyncio.gather(*self._stopping.values())

    def _start_timer(self, supervisor: Supervisor) -> None:
        self._timers[supervisor] = asyncio.get_running_loop().call_later(self._idle, self._stop, supervisor)

    def _stop(self, supervisor: Supervisor) -> asyncio.Task[None]:
        if timer := self._timers.pop(supervisor, None):
            timer.cancel()
        key = self._keys.pop(supervisor)
        del self._supervisors[key]
        previous = self._stopping.get(key)

        async def stop() -> None:
            await supervisor.stop()
            if previous:
                await previous
            if self._stopping[key] is task:
                del self._stopping[key]

        task = asyncio.create_task(stop())
        self._stopping[key] = task
        return task
