"""Taint marks: the record that a conversation has read untrusted or private content."""

from typing import Literal

from msgspec import Struct

TaintKind = Literal["untrusted", "private"]


class TaintLabel(Struct, frozen=True):
    """A Mark says that a skill returned content of some kind."""

    kind: TaintKind
    skill: str
    origin: str = ""
    """Where untrusted content came from, such as a host or a path."""


Taint = tuple[TaintLabel, ...]
