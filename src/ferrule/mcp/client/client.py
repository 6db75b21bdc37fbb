"""This module holds the capabilities that Ferrule declares to one server, and the secrets it masks."""

from typing import Any, Protocol

from msgspec import Struct

from ferrule.core.data import Json


class Secrets(Protocol):
    """Secrets holds the credentials that a server has been given, and masks them in data."""

    def add(self, credential: str) -> None: ...

    def hidden_in(self, data: Any) -> Any: ...


class Client(Struct):
    """A Client holds the state that is shared by successive connections to one server."""

    capabilities: Json
    """The capabilities sent to a legacy server when its session opens. A modern server gets them per call."""
    secrets: Secrets
