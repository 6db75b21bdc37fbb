"""Parse shortcuts and text into the names of keys."""

import re

from ferrule import ToolError

MODIFIERS = ("ctrl", "alt", "shift", "cmd")
NAMES = (
    *MODIFIERS,
    *("enter", "tab", "space", "backspace", "delete", "insert", "esc", "caps_lock", "menu", "print_screen"),
    *("up", "down", "left", "right", "home", "end", "page_up", "page_down"),
    *(f"f{number}" for number in range(1, 21)),
)
_ALIASES = {name.replace("_", ""): name for name in NAMES} | {
    **dict.fromkeys(("command", "super", "win", "windows", "meta"), "cmd"),
    **{f"arrow{name}": name for name in ("up", "down", "left", "right")},
    "control": "ctrl",
    "option": "alt",
    "return": "enter",
    "escape": "esc",
    "del": "delete",
    "pgup": "page_up",
    "pgdn": "page_down",
    "plus": "+",
    "minus": "-",
}
_TYPED_AS = {"\n": "enter", "\t": "tab"}
_UNTYPABLE = re.compile("[\0-\b\v-\x1f\x7f-\x9f\ud800-\udfff]")


def chords(keys: str) -> list[list[str]]:
    """Parse `Shift+Control+T Return` as `[[ctrl, shift, t], [enter]]`, the spelling that rules match."""
    words = re.sub(r"(?<=\w) \+ (?=\S)", "+", keys).split()
    if not words:
        raise ToolError('Name a key, such as "enter" or "ctrl+s".')
    return [_chord(word) for word in words]


def keystrokes(text: str) -> list[str]:
    """Return the key for each character."""
    text = text.replace("\r\n", "\n")
    if control := _UNTYPABLE.search(text):
        raise ToolError(f"{control[0]!r} is not text that can be typed. For keys, use press_keys.")
    return [_TYPED_AS.get(character, character) for character in text]


def _chord(word: str) -> list[str]:
    # The second plus of "ctrl++" is a key.
    keys = [_key(name) for name in re.split(r"(?<=[^+])\+", word)]
    held = [key for key in MODIFIERS if key in keys]
    return held + [key for key in keys if key not in held]


def _key(name: str) -> str:
    if len(name) == 1 and name.isprintable():
        return name.lower()[0]
    if key := _ALIASES.get(name.lower().replace("_", "")):
        return key
    raise ToolError(
        f"{name!r} is not a key. Join keys with +, and use single characters or: {', '.join(NAMES)}."
    )
