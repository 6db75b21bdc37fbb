"""Define `Ticker`, which serves many short waits with one timer."""

import asyncio
from collections.abc import Callable, Hashable
from typing import Any

TICK_SECONDS = 0.2


class Ticker:
    """A Ticker calls a function after one or two ticks, unless that is cancelled first.

    Nearly every tool call ends within a tick, and a timer for each would cost more than the call's checks.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._new: dict[Hashable, tuple[Callable[..., object], tuple[Any, ...]]] = {}
        self._due: dict[Hashable, tuple[Callable[..., object], tuple[Any, ...]]] = {}
        self._is_ticking = False

    def start(self, key: Hashable, function: Callable[..., object], *arguments: Any) -> None:
        """Schedule a call of a function, which `cancel(key)` withdraws."""
        self._new[key] = function, arguments
        if not self._is_ticking:
            self._is_ticking = True
            self.loop.call_later(TICK_SECONDS, self._tick)

    def cancel(self, key: Hashable) -> None:
        if self._new.pop(key, None) is None:
            self._due.pop(key, None)

    def _tick(self) -> None:
        due = self._due
        self._due = self._new
        self._new = {}
        self._is_ticking = bool(self._due)
        if self._is_ticking:
            self.loop.call_later(TICK_SECONDS, self._tick)
        for function, arguments in due.values():
            function(*arguments)
