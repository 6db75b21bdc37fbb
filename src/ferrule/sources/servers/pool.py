"""The instances that callers have to themselves, which stop when they are idle and are capped."""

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
        self._calls: Counter[Supervisor] = Counter()
        self._timers: dict[Supervisor, asyncio.TimerHandle] = {}
        """One for each instance that has no call, the longest idle first."""
        self._stopping: dict[Hashable, asyncio.Task[None]] = {}

    def supervisors(self) -> list[Supervisor]:
        return list(self._keys)

    def get(self, key: Hashable) -> Supervisor | None:
        return self._supervisors.get(key)

    def add(self, key: Hashable, build: Callable[[], Supervisor]) -> Supervisor:
        """Start an instance, in place of the longest idle if the pool is full. Raises `ToolError`."""
        is_full = len(self._supervisors) >= self._capacity
        if is_full and not self._timers:
            raise ToolError(f"is busy for {self._capacity} other callers, its max_instances. Try again soon.")
        supervisor = build()
        # The caller's last instance may still hold their files, and a full pool has no room for one more.
        predecessors = [self._stopping[key]] if key in self._stopping else []
        if is_full:
            predecessors.append(self._retire(next(iter(self._timers))))
        self._supervisors[key] = supervisor
        self._keys[supervisor] = key
        self._start_timer(supervisor)
        supervisor.start(predecessors)
        return supervisor

    @contextmanager
    def using(self, supervisor: Supervisor) -> Iterator[None]:
        """Keep an instance for the length of a call. One that is not the pool's needs no keeping."""
        if timer := self._timers.pop(supervisor, None):
            timer.cancel()
        self._calls[supervisor] += 1
        try:
            yield
        finally:
            self._calls[supervisor] -= 1
            if not self._calls[supervisor]:
                del self._calls[supervisor]
                if supervisor in self._keys:
                    self._start_timer(supervisor)

    async def close(self) -> None:
        for supervisor in self.supervisors():
            self._retire(supervisor)
        await asyncio.gather(*self._stopping.values())

    def _start_timer(self, supervisor: Supervisor) -> None:
        self._timers[supervisor] = asyncio.get_running_loop().call_later(self._idle, self._retire, supervisor)

    def _retire(self, supervisor: Supervisor) -> asyncio.Task[None]:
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

        task = self._stopping[key] = asyncio.create_task(stop())
        return task
