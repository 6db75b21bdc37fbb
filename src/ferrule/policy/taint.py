"""These pure functions combine a conversation's taint marks and apply the taint gate.

A taint mark records that the conversation has read untrusted input or private data. The taint gate asks for
approval of a call that could make changes or leak data after that.
"""

from functools import lru_cache

from ferrule.core.taint import Taint, TaintKind, TaintLabel

ORIGINS_PER_SKILL = 16


def merge_taint(taint: Taint, new: Taint) -> Taint:
    """Return `marks` with the new taint marks added. No mark is ever removed.

    At most `ORIGINS_PER_SKILL` marks of a kind are kept for a skill, since more would change no verdict.
    """
    for label in new:
        if label in taint:
            continue
        alike = [each for each in taint if each.skill == label.skill and each.kind == label.kind]
        if len(alike) < ORIGINS_PER_SKILL:
            taint = (*taint, label)
    return taint


def is_inner_data(label: TaintLabel) -> bool:
    """Return whether a taint mark is for private data that a server read with a closed-world tool.

    All of a local server's results are private, even a web page that its browser shows. Only the mark from a
    closed-world tool, such as `read_file`, names an origin.
    """
    return label.kind == "private" and bool(label.origin)


def has_label(taint: Taint, kind: TaintKind) -> bool:
    return any(label.kind == kind for label in taint)


@lru_cache(maxsize=256)
def gate(taint: Taint, read_only: bool, open_world: bool) -> str:
    """Return the reason why these taint marks make a call need approval, or an empty string."""
    untrusted = _name(taint, "untrusted") if open_world or not read_only else ""
    if not untrusted:
        return ""
    if open_world and (private := _name(taint, "private")):
        return f"it can send data out, after untrusted input from {untrusted} and private data from {private}"
    return "" if read_only else f"it can make changes, after untrusted input from {untrusted}"


def _name(taint: Taint, kind: str) -> str:
    by_skill: dict[str, list[str]] = {}
    for label in taint:
        if label.kind == kind:
            by_skill.setdefault(label.skill, []).extend([label.origin] if label.origin else [])
    return ", ".join(skill + _list(origins) for skill, origins in by_skill.items())


def _list(origins: list[str]) -> str:
    return f" ({', '.join(origins[-3:])}{' and others' * (len(origins) > 3)})" if origins else ""
