"""What a check answers."""

from typing import Literal

from msgspec import Struct

Effect = Literal["allow", "ask", "deny"]
Mode = Literal["default", "accept_edits", "plan", "bypass"]


class Verdict(Struct, frozen=True):
    effect: Effect
    reason: str = ""
    step: Literal["tool", "rule", "mode", "taint"] = "tool"
    """Which step of the policy decided."""
    rule: str = ""


def allow() -> Verdict:
    """Let the call run, unless the policy objects."""
    return Verdict("allow")


def ask(reason: str) -> Verdict:
    """Put the call to a person, unless an allow rule or the mode covers it."""
    return Verdict("ask", reason)


def deny(reason: str) -> Verdict:
    """Refuse the call, in every mode."""
    return Verdict("deny", reason)


class Caller(Struct, frozen=True):
    """Who is calling, as authentication established it."""

    id: str = "local"
    scopes: frozenset[str] = frozenset()
