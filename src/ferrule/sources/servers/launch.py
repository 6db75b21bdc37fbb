"""A server's settings, and the endpoint that they give for one caller."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from msgspec import Struct

from ferrule.core.data import digest, to_data
from ferrule.core.errors import ToolError
from ferrule.mcp.client.network import network_variables
from ferrule.sources.credentials import Credentials
from ferrule.sources.servers.placeholders import Values, filled, filled_argument, placeholders_in
from ferrule.sources.servers.supervisor import Endpoint

HEADER_VALUE = re.compile(r"[\t -~]*")


class LocalServer(Struct, frozen=True):
    """A LocalServer is a program to start."""

    command: list[str]
    env: dict[str, str]
    cwd: Path | None

    def placeholders(self) -> list[str]:
        return placeholders_in([*self.command[1:], *self.env.values()])

    def identity(self) -> str:
        """Return a hash of all that decides which server this is."""
        return digest([self.command, self.env, str((self.cwd or Path()).absolute())])

    def launch(self, values: Values, user: str | None) -> tuple[Endpoint, Credentials]:
        """Return one caller's endpoint, and the credentials that it is given. Raises `ToolError`."""
        from ferrule.mcp.client.stdio import Program

        program, *arguments = self.command
        command = [program, *(filled_argument(argument, values) for argument in arguments)]
        env = network_variables() | {name: filled(value, values) for name, value in self.env.items()}
        credentials = Credentials([*env.items(), *flags_in(command), *(("", word) for word in command)])
        return Program(command, env, self.cwd), credentials


class RemoteServer(Struct, frozen=True):
    """A RemoteServer is a URL to call."""

    url: str
    headers: dict[str, str]
    transport: Literal["http", "sse"] | None
    oauth: Mapping[str, Any] | bool | None

    def placeholders(self) -> list[str]:
        return placeholders_in(self.headers.values())

    def identity(self) -> str:
        return digest([self.url, self.headers, to_data(self.oauth)])

    def launch(self, values: Values, user: str | None) -> tuple[Endpoint, Credentials]:
        """`user` is whose login it is. None is the person at this machine."""
        from ferrule.mcp.client.oauth import Login
        from ferrule.mcp.client.remote import Remote

        headers = {name: filled(value, values).strip() for name, value in self.headers.items()}
        for name, value in headers.items():
            if not HEADER_VALUE.fullmatch(value):
                raise ToolError(f"needs the header {name!r}, which cannot hold this caller's value.")
        has_token = "authorization" in map(str.lower, headers) or urlsplit(self.url).username
        login = Login(self.url, False if has_token and self.oauth is None else self.oauth, user)
        credentials = Credentials([*headers.items(), ("", self.url)], login.client_secrets)
        return Remote(self.url, headers, self.transport, login), credentials


def flags_in(command: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each flag of a command with its value, and each `NAME=value` or `Name: value` among its words."""
    for word, following in pairwise([*command, ""]):
        if word.startswith("-"):
            flag, _, value = word.partition("=")
            yield flag, value or following
        elif setting := re.fullmatch(r"([\w-]+)(?:=|: ?)(.+)", word):  # As docker and mcp-remote take them.
            yield setting[1], setting[2]
