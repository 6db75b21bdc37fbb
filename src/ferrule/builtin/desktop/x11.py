"""Send characters as real key presses on X11.

pynput sends them as synthetic events, which xterm and window managers ignore, and it never gives back
the key codes that it borrows for characters which the layout lacks.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from Xlib import XK, X
from Xlib.display import Display

from ferrule import ToolError

CATCH_UP_SECONDS = 0.3
"""A borrowed key keeps its meaning this long, since a program looks it up only when it reads the event."""
_OTHER_LAYOUT = X.Mod5Mask | 0x6000  # These state bits mean AltGr, or a layout other than the first.


class KeyboardLayout:
    """A KeyboardLayout finds each character's key, or borrows an unused key code until it closes."""

    def __init__(self) -> None:
        self._display = display = Display()
        first, last = display.display.info.min_keycode, display.display.info.max_keycode
        mapping = dict(enumerate(display.get_keyboard_mapping(first, last - first + 1), first))
        self._unused_codes = [code for code, symbols in mapping.items() if not any(symbols)]
        self._borrowed: dict[int, list[int]] = {}
        self._codes_by_symbol: dict[int, list[int]] = {}
        state = display.screen().root.query_pointer().mask
        self._caps_lock = bool(state & X.LockMask)
        self._caps_lock_off = False
        # The mapping's first two columns are of the first layout, which may not be the one in use.
        if not state & _OTHER_LAYOUT:
            shift = display.keysym_to_keycode(XK.XK_Shift_L)
            self._codes_by_symbol = {symbols[1]: [shift, code] for code, symbols in reversed(mapping.items())}
            self._codes_by_symbol |= {symbols[0]: [code] for code, symbols in reversed(mapping.items())}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            if self._caps_lock_off:
                self._toggle_caps_lock()
            await self._give_back()
        finally:
            self._display.close()

    async def prepare(self, chords: Sequence[Sequence[str]]) -> int:
        """Find keys for the characters of as many chords as possible, and return how many chords that is.

        The keys are all borrowed before any is pressed. A busy program can miss a change to the mapping that
        comes while it is reading keys.
        """
        symbols: set[int] = set()
        count = 0
        for chord in chords:
            with_chord = symbols | {_keysym(key) for key in chord if len(key) == 1}
            if len(with_chord - self._codes_by_symbol.keys()) > len(self._unused_codes):
                break
            symbols = with_chord
            count += 1
        if not count:
            characters = "".join(key for key in chords[0] if len(key) == 1)
            raise ToolError(f"The keyboard has no key, and no unused key code, for {characters!r}.")
        await self._give_back()
        for symbol, code in zip(symbols - self._codes_by_symbol.keys(), self._unused_codes, strict=False):
            self._borrowed[symbol] = [code]
            self._bind(code, symbol)
        if symbols and self._caps_lock and not self._caps_lock_off:
            self._toggle_caps_lock()
        return count

    @contextmanager
    def pressed(self, character: str) -> Iterator[None]:
        codes = self._codes_by_symbol.get(_keysym(character)) or self._borrowed[_keysym(character)]
        try:
            self._send(X.KeyPress, codes)
            yield
        finally:
            self._send(X.KeyRelease, codes[::-1])

    async def _give_back(self) -> None:
        try:
            await asyncio.sleep(CATCH_UP_SECONDS if self._borrowed else 0)
        finally:
            while self._borrowed:
                _, [code] = self._borrowed.popitem()
                self._bind(code, X.NoSymbol)

    def _toggle_caps_lock(self) -> None:
        self._caps_lock_off = not self._caps_lock_off
        for kind in (X.KeyPress, X.KeyRelease):
            self._send(kind, [self._display.keysym_to_keycode(XK.XK_Caps_Lock)])

    def _bind(self, code: int, symbol: int) -> None:
        self._display.change_keyboard_mapping(code, [(symbol, symbol)])
        self._display.sync()

    def _send(self, kind: int, codes: Sequence[int]) -> None:
        for code in codes:
            self._display.xtest_fake_input(kind, code)
        self._display.sync()


def _keysym(character: str) -> int:
    """Return a character's key symbol. Latin-1 maps to itself, and the rest starts at 0x1000000."""
    return ord(character) if ord(character) < 0x100 else 0x1000000 + ord(character)
