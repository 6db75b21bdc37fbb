"""What Ferrule is to one server: the capabilities that it declares, and the secrets that it hides."""

from typing import Any, Protocol

from msgspec import Struct

from ferrule.core.data import Json


class Secrets(Protocol):
    """Secrets are the credentials that a server has been given."""

    def add(self, credential: str) -> None: ...

    def hidden_in(self, data: Any) -> Any: ...


class Client(Struct):
    """A Client holds what outlasts the connections to one server."""

    capabilities: Json
    """What a legacy server is told when its session opens. A modern one is told with each call."""
    secrets: Secrets
