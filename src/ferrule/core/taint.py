"""This module defines taint, which is the record that untrusted or private content has been read."""

from typing import Literal

from msgspec import Struct

TaintKind = Literal["untrusted", "private"]


class TaintLabel(Struct, frozen=True):
    """A TaintLabel says that a skill returned content of some kind."""

    kind: TaintKind
    skill: str
    origin: str = ""
    """This is where untrusted content came from, such as a host or a path."""


Taint = tuple[TaintLabel, ...]
