"""These pure functions combine a conversation's taint marks and apply the taint gate.

A taint mark records that the conversation has read untrusted input or private data. The taint gate asks for
approval of a call that could make changes or leak data after that.
"""

from functools import lru_cache

from ferrule.core.marks import Mark, MarkKind, Marks

ORIGINS_PER_SKILL = 16


def with_marks(marks: Marks, new: Marks) -> Marks:
    """Return `marks` with the new taint marks added. No mark is ever removed.

    At most `ORIGINS_PER_SKILL` marks of a kind are kept for a skill, since more would change no verdict.
    """
    for mark in new:
        if mark in marks:
            continue
        alike = [each for each in marks if each.skill == mark.skill and each.kind == mark.kind]
        if len(alike) < ORIGINS_PER_SKILL:
            marks = (*marks, mark)
    return marks


def is_inner_data(mark: Mark) -> bool:
    """Return whether a taint mark is for private data that a server read with a closed-world tool.

    All of a local server's results are private, even a web page that its browser shows. Only the mark from a
    closed-world tool, such as `read_file`, names an origin.
    """
    return mark.kind == "private" and bool(mark.origin)


def has_mark(marks: Marks, kind: MarkKind) -> bool:
    return any(mark.kind == kind for mark in marks)


@lru_cache(maxsize=256)
def gate(marks: Marks, read_only: bool, open_world: bool) -> str:
    """Return the reason why these taint marks make a call need approval, or an empty string."""
    untrusted = _name(marks, "untrusted") if open_world or not read_only else ""
    if not untrusted:
        return ""
    if open_world and (private := _name(marks, "private")):
        return f"it can send data out, after untrusted input from {untrusted} and private data from {private}"
    return "" if read_only else f"it can make changes, after untrusted input from {untrusted}"


def _name(marks: Marks, kind: str) -> str:
    by_skill: dict[str, list[str]] = {}
    for mark in marks:
        if mark.kind == kind:
            by_skill.setdefault(mark.skill, []).extend([mark.origin] if mark.origin else [])
    return ", ".join(skill + _list(origins) for skill, origins in by_skill.items())


def _list(origins: list[str]) -> str:
    return f" ({', '.join(origins[-3:])}{' and others' * (len(origins) > 3)})" if origins else ""
