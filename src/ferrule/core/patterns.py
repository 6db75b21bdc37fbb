"""A schema's `pattern`s, which people write for Python or JavaScript and not for JSON Schema."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ferrule.core.data import to_text

LETTERS = r"\p{L}\p{M}\p{N}_"
_CLASS_OR_ESCAPE = re.compile(r"\[(?:\\.|[^]\\])*\]|\\.")


def map_patterns(change: Callable[[str], str], node: Any) -> Any:
    """A schema with each pattern changed. It shares the parts that have none."""
    if isinstance(node, list):
        return [map_patterns(change, each) for each in node]
    if not isinstance(node, dict) or '"pattern":"' not in to_text(node):
        return node
    changed = {key: map_patterns(change, each) for key, each in node.items()}
    if isinstance(node.get("pattern"), str):
        changed["pattern"] = change(node["pattern"])
    return changed


def with_any_letters(pattern: str) -> str:
    r"""To JSON Schema, `\w` is ASCII. To Python it is any letter."""
    return _CLASS_OR_ESCAPE.sub(_widened, pattern)


def _widened(piece: re.Match[str]) -> str:
    text = r"[\w]" if piece[0] == r"\w" else piece[0]
    escapes = {r"\w": LETTERS, r"\w-": rf"{LETTERS}\-"}
    return re.sub(r"\\w-|\\.", lambda escape: escapes.get(escape[0], escape[0]), text)


@lru_cache(maxsize=4096)
def compiles(pattern: str) -> bool:
    import jsonschema_rs

    try:
        jsonschema_rs.validator_for({"pattern": with_any_letters(pattern)})
    except ValueError:
        return False
    return True
