"""These pure functions combine a conversation's taint labels and apply the taint gate.

A taint label records that the conversation has read untrusted input or private data. The taint gate asks for
approval of a call that could make changes or leak data after that.
"""

from functools import lru_cache

from ferrule.core.taint import Taint, TaintKind, TaintLabel

ORIGINS_PER_SKILL = 16
ORIGINS_SHOWN = 3


def merge_taint(taint: Taint, new: Taint) -> Taint:
    """Return `taint` with the new taint labels added. No label is ever removed.

    At most `ORIGINS_PER_SKILL` labels of a kind are kept for a skill, since more would change no verdict.
    """
    for label in new:
        if label in taint:
            continue
        alike = [other for other in taint if other.skill == label.skill and other.kind == label.kind]
        if len(alike) < ORIGINS_PER_SKILL:
            taint = (*taint, label)
    return taint


def is_inner_data(label: TaintLabel) -> bool:
    """Return whether a taint label is for private data that a server read with a closed-world tool.

    All of a local server's results are private, even a web page that its browser shows. Only the label from
    a closed-world tool, such as `read_file`, names an origin.
    """
    return label.kind == "private" and bool(label.origin)


def has_label(taint: Taint, kind: TaintKind) -> bool:
    return any(label.kind == kind for label in taint)


@lru_cache(maxsize=256)
def taint_gate_reason(taint: Taint, read_only: bool, open_world: bool) -> str:
    """Return the reason why these taint labels make a call need approval, or an empty string."""
    if read_only and not open_world:
        return ""
    untrusted = _describe_sources(taint, "untrusted")
    if not untrusted:
        return ""
    private = _describe_sources(taint, "private")
    if open_world and private:
        return f"it can send data out, after untrusted input from {untrusted} and private data from {private}"
    if read_only:
        return ""
    return f"it can make changes, after untrusted input from {untrusted}"


def _describe_sources(taint: Taint, kind: TaintKind) -> str:
    """Name the skills that the labels of one kind came from, each with its latest origins."""
    origins_by_skill: dict[str, list[str]] = {}
    for label in taint:
        if label.kind == kind:
            origins = origins_by_skill.setdefault(label.skill, [])
            if label.origin:
                origins.append(label.origin)
    return ", ".join(_describe_source(skill, origins) for skill, origins in origins_by_skill.items())


def _describe_source(skill: str, origins: list[str]) -> str:
    if not origins:
        return skill
    latest = ", ".join(origins[-ORIGINS_SHOWN:])
    if len(origins) > ORIGINS_SHOWN:
        latest += " and others"
    return f"{skill} ({latest})"
