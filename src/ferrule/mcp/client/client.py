"""This module holds the capabilities that Ferrule declares to one server, and the secrets it masks."""

from msgspec import Struct

from ferrule.core.data import Json
from ferrule.core.masking import Credentials


class Client(Struct):
    """A Client holds the state that is shared by successive connections to one server."""

    capabilities: Json
    """The capabilities sent to a legacy server when its session opens. A modern server gets them per call."""
    credentials: Credentials
