"""Taint marks: the record that a conversation has read untrusted or private content."""

from typing import Literal

from msgspec import Struct

MarkKind = Literal["untrusted", "private"]


class Mark(Struct, frozen=True):
    """A Mark says that a skill returned content of some kind."""

    kind: MarkKind
    skill: str
    origin: str = ""
    """Where untrusted content came from, such as a host or a path."""


Marks = tuple[Mark, ...]
