"""Drive the mouse and keyboard. Every press is in a `with` block, so a failure or a cancel releases it."""

import asyncio
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from typing import Any

from pynput import keyboard, mouse

from ferrule import ToolError

KEY_SECONDS = 0.004
"""Programs drop input that comes much faster than a person's."""
STEP_SECONDS = 0.015
DRAG_STEPS = 20

Point = tuple[int, int]


class Devices:
    def __init__(self) -> None:
        self._mouse = mouse.Controller()
        self._keyboard = keyboard.Controller()
        self._layout: Any = None

    @classmethod
    @asynccontextmanager
    async def open(cls) -> AsyncIterator["Devices"]:
        devices = cls()
        async with AsyncExitStack() as stack:
            if sys.platform not in ("darwin", "win32"):
                from ferrule.builtin.desktop.x11 import KeyboardLayout

                devices._layout = await stack.enter_async_context(KeyboardLayout())
            yield devices

    async def move(self, point: Point) -> None:
        self._mouse.position = point
        await asyncio.sleep(STEP_SECONDS)

    async def click(self, button: str, count: int, holding: Sequence[str]) -> None:
        with self._holding(holding):
            # macOS counts a double click only if both clicks come in one call.
            self._mouse.click(mouse.Button[button], count)

    async def drag(self, start: Point, end: Point, button: str) -> None:
        await self.move(start)
        with _pressed(self._mouse, mouse.Button[button]):
            # Programs start a drag only once they have seen the pointer travel.
            for step in range(DRAG_STEPS + 1):
                x = start[0] + (end[0] - start[0]) * step // DRAG_STEPS
                y = start[1] + (end[1] - start[1]) * step // DRAG_STEPS
                await self.move((x, y))

    async def scroll(self, right: int, up: int, notches: int) -> None:
        for _ in range(notches):
            self._mouse.scroll(right, up)
            await asyncio.sleep(STEP_SECONDS)

    async def press(self, chords: Sequence[Sequence[str]]) -> None:
        """Press some chords in order. A chord is the keys that are held down together."""
        while chords:
            count = await self._layout.prepare(chords) if self._layout else len(chords)
            for chord in chords[:count]:
                with self._holding(chord):
                    await asyncio.sleep(KEY_SECONDS)
            chords = chords[count:]

    @contextmanager
    def _holding(self, keys: Sequence[str]) -> Iterator[None]:
        with ExitStack() as held:
            for key in keys:
                held.enter_context(self._key(key))
            yield

    def _key(self, key: str) -> AbstractContextManager[object]:
        if len(key) == 1:
            return self._layout.pressed(key) if self._layout else _pressed(self._keyboard, key)
        if key not in keyboard.Key.__members__:
            raise ToolError(f"This platform has no {key} key.")
        return _pressed(self._keyboard, keyboard.Key[key])


@contextmanager
def _pressed(device: Any, key: object) -> Iterator[None]:
    device.press(key)
    try:
        yield
    finally:
        device.release(key)
