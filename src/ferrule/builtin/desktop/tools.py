"""Define the desktop skill's tools."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Annotated, Any, Literal

from msgspec import Meta

from ferrule import Context, Image, Result, Subject, Tool, ask
from ferrule.builtin.desktop.keys import MODIFIERS, chords, keystrokes
from ferrule.builtin.desktop.view import Across, Down, Region, View, screens

if TYPE_CHECKING:
    from ferrule.builtin.desktop.devices import Devices

Screen = Annotated[int, Meta(ge=1, description="Which screen, from 1.")]
Within = Annotated[
    Region | None, Meta(description="The screenshot's `region`, if the position is in a picture of one.")
]
Button = Annotated[Literal["left", "right", "middle"], Meta(description="The mouse button.")]

_WHEEL = {"up": (0, 1), "down": (0, -1), "left": (-1, 0), "right": (1, 0)}


def screenshot(screen: Screen = 1, region: Region | None = None) -> Result:
    """Take a picture of a screen. The other tools take positions as pixels of this picture.

    Args:
        region: Show only this part, in full detail. To act on a pixel of such a picture, give the
            other tools the same region.
    """
    view = View.of(screen, region)
    width, height = view.size
    subject = "Part of screen" if region else "Screen"
    line = f"{subject} {screen} of {len(screens())}, {width} by {height} pixels."
    return Result(Image(view.capture(), "image/png"), line)


class InputTools:
    """InputTools share one mouse and keyboard, so every conversation waits for the same lock."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    @asynccontextmanager
    async def _devices(self) -> AsyncIterator["Devices"]:
        from ferrule.builtin.desktop.devices import Devices  # pynput needs a display to be imported.

        async with self._lock, Devices.open() as devices:
            yield devices

    async def click(
        self,
        x: Across,
        y: Down,
        button: Button = "left",
        count: Annotated[int, Meta(ge=1, le=3)] = 1,
        holding: tuple[Literal["ctrl", "alt", "shift", "cmd"], ...] = (),
        screen: Screen = 1,
        region: Within = None,
    ) -> Result:
        """Click at a pixel of the screenshot.

        Args:
            count: 2 for a double click.
            holding: Keys to hold down meanwhile.
        """
        point = View.of(screen, region).point(x, y)
        async with self._devices() as devices:
            await devices.move(point)
            await devices.click(button, count, holding)
        return Result(f"Clicked at ({x}, {y}).")

    async def move(self, x: Across, y: Down, screen: Screen = 1, region: Within = None) -> Result:
        """Move the pointer to a pixel of the screenshot, to hover there."""
        point = View.of(screen, region).point(x, y)
        async with self._devices() as devices:
            await devices.move(point)
        return Result(f"Moved to ({x}, {y}).")

    async def drag(
        self,
        x: Across,
        y: Down,
        to_x: Across,
        to_y: Down,
        button: Button = "left",
        screen: Screen = 1,
        region: Within = None,
    ) -> Result:
        """Press a mouse button at one pixel of the screenshot, move to another, and let go."""
        view = View.of(screen, region)
        start, end = view.point(x, y), view.point(to_x, to_y)
        async with self._devices() as devices:
            await devices.drag(start, end, button)
        return Result(f"Dragged from ({x}, {y}) to ({to_x}, {to_y}).")

    async def scroll(
        self,
        x: Across,
        y: Down,
        direction: Literal["up", "down", "left", "right"],
        notches: Annotated[int, Meta(ge=1, le=100)] = 3,
        screen: Screen = 1,
        region: Within = None,
    ) -> Result:
        """Turn the mouse wheel over a pixel of the screenshot.

        Args:
            direction: Where to go in the content.
            notches: How far to turn the wheel.
        """
        point = View.of(screen, region).point(x, y)
        async with self._devices() as devices:
            await devices.move(point)
            await devices.scroll(*_WHEEL[direction], notches)
        return Result(f"Scrolled {direction} by {notches}.")

    async def type_text(self, text: Annotated[str, Meta(min_length=1, max_length=2000)]) -> Result:
        """Type any Unicode text where the keyboard focus is.

        Args:
            text: A new line in it presses Enter, and a tab Tab.
        """
        keys = keystrokes(text)
        async with self._devices() as devices:
            await devices.press([[key] for key in keys])
        noun = "character" if len(keys) == 1 else "characters"
        return Result(f"Typed {len(keys)} {noun}.")

    async def press_keys(self, keys: Annotated[str, Meta(max_length=500)]) -> Result:
        """Press a key, a shortcut, or several in order.

        Args:
            keys: Such as "enter", "ctrl+shift+t" or "ctrl+a delete". "cmd" is the Command or Windows key.
        """
        pressed = chords(keys)
        async with self._devices() as devices:
            await devices.press(pressed)
        shortcuts = ["+".join(chord) for chord in pressed]
        return Result(f"Pressed {' '.join(shortcuts)}.")


def tools() -> list[Tool]:
    actions = InputTools()
    return [
        Tool.from_function(screenshot, read_only=True, private=True, untrusted=True),
        _input_tool(actions.click, "mouse"),
        _input_tool(actions.move, "mouse"),
        _input_tool(actions.drag, "mouse"),
        _input_tool(actions.scroll, "mouse"),
        # The person approves the whole text, however long.
        _input_tool(actions.type_text, "keyboard", describe=lambda arguments: f"type {arguments['text']!r}"),
        _input_tool(actions.press_keys, "keyboard", subject=_shortcuts),
    ]


def _input_tool(function: Callable[..., Any], device: str, **options: Any) -> Tool:
    # Input can do whatever the user can, which includes sending data anywhere.
    verdict = ask(f"it uses your {device}")
    return Tool.from_function(function, open_world=True, permission=lambda *_: verdict, **options)


def _shortcuts(arguments: dict[str, Any], ctx: Context) -> list[Subject]:
    """Return each shortcut as a subject. A program takes ctrl+q+a as ctrl+q and ctrl+a, so rules do too."""
    subjects = []
    for chord in chords(arguments["keys"]):
        held = [key for key in chord if key in MODIFIERS]
        shortcuts = [[*held, key] for key in chord if key not in held] or [held]
        subjects += [Subject("+".join(keys)) for keys in shortcuts]
    return subjects
