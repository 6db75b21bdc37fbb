"""This module makes names that every host and provider accepts, and suggests fixes for misspelt ones."""

import re
from collections.abc import Iterable

MAX_LENGTH = 64
_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")


def is_well_formed(name: str) -> bool:
    return bool(name) and name[0] not in "0123456789-" and not _ILLEGAL.search(name)


def legal_name(name: str) -> str:
    """Fit a name to `[A-Za-z_][A-Za-z0-9_-]{0,63}`. The result depends on nothing but the name."""
    legal = _ILLEGAL.sub("_", name)
    if not is_well_formed(legal):
        legal = f"_{legal}"
    return legal if len(legal) <= MAX_LENGTH else distinct_name(legal, name)


def distinct_name(name: str, identity: str) -> str:
    """End a legal name with a short hash of what it stands for."""
    from hashlib import sha256

    return f"{name[: MAX_LENGTH - 9]}_{sha256(identity.encode()).hexdigest()[:8]}"


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a space and a sentence that suggests the nearest known name, or nothing if none is near."""
    from difflib import get_close_matches

    by_lower = {known_name.lower(): known_name for known_name in known}
    nearest = get_close_matches(name[:200].lower(), by_lower, n=1)
    return f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
