"""This module adapts a schema's `pattern`s, which people write for Python or JavaScript, to JSON Schema."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from ferrule.core.data import to_text

_LETTERS = r"\p{L}\p{M}\p{N}_"
# The engine copies a class for each count of a repeat, and a copy of Unicode's letters takes 0.5 ms.
_LETTERS_ROUGHLY = r"0-9A-Za-z\u00c0-\u1fff\u3040-\ud7ff_"
_LONG_REPEAT = re.compile(r"\{\d*,?\d\d+,?\}")
_CLASS_OR_ESCAPE = re.compile(r"\[(?:\\.|[^]\\])*\]|\\.")


def map_patterns(change: Callable[[str], str], node: Any) -> Any:
    """Return a schema with each pattern changed. It shares the parts that have none."""
    if isinstance(node, list):
        return [map_patterns(change, item) for item in node]
    if not isinstance(node, dict) or '"pattern":"' not in to_text(node):
        return node
    changed = {key: map_patterns(change, value) for key, value in node.items()}
    if isinstance(node.get("pattern"), str):
        changed["pattern"] = change(node["pattern"])
    return changed


def with_any_letters(pattern: str) -> str:
    r"""Return a pattern whose `\w` matches any letter, as in Python. In JSON Schema it matches ASCII."""
    letters = _LETTERS_ROUGHLY if _LONG_REPEAT.search(pattern) else _LETTERS
    return _CLASS_OR_ESCAPE.sub(partial(_widened, {r"\w": letters, r"\w-": rf"{letters}\-"}), pattern)


def as_written(message: str) -> str:
    """Undo `with_any_letters` in an error message that quotes a pattern."""
    for letters in (_LETTERS, _LETTERS_ROUGHLY):
        message = message.replace(f"[{letters}]", r"\w").replace(letters, r"\w")
    return message


def _widened(escapes: dict[str, str], piece: re.Match[str]) -> str:
    text = r"[\w]" if piece[0] == r"\w" else piece[0]
    return re.sub(r"\\w-|\\.", lambda escape: escapes.get(escape[0], escape[0]), text)


@lru_cache(maxsize=4096)
def compiles(pattern: str) -> bool:
    import jsonschema_rs

    try:
        jsonschema_rs.validator_for({"pattern": with_any_letters(pattern)})
    except ValueError:
        return False
    return True
