"""This module holds a server's settings, and builds an endpoint from them for one caller."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol
from urllib.parse import urlsplit

from msgspec import Struct

from ferrule.core.data import digest, to_data
from ferrule.core.errors import SetupError, ToolError
from ferrule.core.masking import Credentials
from ferrule.mcp.client.client import Client
from ferrule.mcp.client.connection import Connection
from ferrule.mcp.client.network import network_variables
from ferrule.sources.servers.placeholders import STAND_IN, Values, filled, filled_argument, placeholders_in
from ferrule.system.sandbox.table import Sandbox

if TYPE_CHECKING:
    from ferrule.mcp.client.oauth import Login
    from ferrule.workspace.confinement import Confinement

HEADER_VALUE = re.compile(r"[\t -~]*")


class Endpoint(Protocol):
    """An Endpoint starts or reaches a server, and opens connections to it."""

    connection: Connection | None
    """The most recent connection, even if it is still opening or failed to open."""

    @property
    def logs_in(self) -> bool: ...

    @property
    def logging_in(self) -> bool: ...

    async def connect(self, client: Client) -> Connection: ...


class Launch(Struct, frozen=True):
    """A Launch holds the endpoint, credentials, sandbox and login of one instance of a server."""

    endpoint: Endpoint
    credentials: Credentials
    confinement: "Confinement | None" = None
    login: "Login | None" = None


class LocalServer(Struct, frozen=True):
    """A LocalServer holds the settings of a server that runs as a child process."""

    name: str
    command: list[str]
    env: dict[str, str]
    cwd: Path | None
    sandbox: Sandbox | None

    def placeholders(self) -> list[str]:
        paths = [*self.sandbox.read, *self.sandbox.write] if self.sandbox else []
        return placeholders_in([*self.command[1:], *self.env.values(), *paths])

    def identity(self) -> str:
        """Return a hash of the settings that identify this server."""
        return digest([self.command, self.env, str((self.cwd or Path()).absolute()), self.sandbox])

    def launch(self, values: Values, user: str | None) -> Launch:
        """Return the launch for a caller's id, or for the local user if it is None. Raises `ToolError`."""
        from ferrule.mcp.client.stdio import Program

        program, *arguments = self.command
        command = [program, *(filled_argument(argument, values) for argument in arguments)]
        env = {name: filled(value, values) for name, value in self.env.items()}
        confinement = None
        if self.sandbox is None:
            env = network_variables() | env
        else:  # A sandbox has its own proxy, so it does not get the user's network variables.
            confinement = self._confinement(self.sandbox, values, user)
        credentials = Credentials([*env.items(), *flags_in(command), *(("", word) for word in command)])
        return Launch(Program(command, env, self.cwd, confinement), credentials, confinement)

    def _confinement(self, sandbox: Sandbox, values: Values, user: str | None) -> "Confinement":
        from ferrule.workspace.confinement import Confinement

        folder = str(self.cwd or ".")
        read = tuple(filled(path, values, is_path=True) for path in sandbox.read)
        write = tuple(filled(path, values, is_path=True) for path in sandbox.write)
        try:
            for template, path in zip(sandbox.write, write, strict=True):
                # A sandbox creates missing folders, but it would mistake a name like ann@example.com for a
                # file.
                plain_path = filled(template, dict.fromkeys(values, STAND_IN))
                if path != template and not Path(plain_path).suffix:
                    os.makedirs(os.path.join(folder, os.path.expanduser(path)), exist_ok=True)
            own_sandbox = Sandbox(read, write, sandbox.hosts)
        except (OSError, ValueError) as error:
            raise ToolError(f"cannot have a sandbox for this caller: {error}") from None
        # The name chooses the folder for the program's caches, which callers must not share.
        return Confinement(self.name if user is None else f"{self.name} for {user}", own_sandbox, folder)


class RemoteServer(Struct, frozen=True):
    """A RemoteServer holds the settings of a server that is reached at a URL."""

    url: str
    headers: dict[str, str]
    transport: Literal["http", "sse"] | None
    oauth: Mapping[str, Any] | bool | None

    def placeholders(self) -> list[str]:
        return placeholders_in(self.headers.values())

    def identity(self) -> str:
        return digest([self.url, self.headers, to_data(self.oauth)])

    def launch(self, values: Values, user: str | None) -> Launch:
        from ferrule.mcp.client.oauth import Login
        from ferrule.mcp.client.remote import Remote

        headers = {name: filled(value, values).strip() for name, value in self.headers.items()}
        for name, value in headers.items():
            if not HEADER_VALUE.fullmatch(value):
                raise ToolError(f"needs the header {name!r}, which cannot hold this caller's value.")
        has_token = "authorization" in map(str.lower, headers) or urlsplit(self.url).username
        try:
            login = Login(self.url, False if has_token and self.oauth is None else self.oauth, user)
        except SetupError as error:
            raise ToolError(f"cannot log in: {error}") from None
        credentials = Credentials([*headers.items(), ("", self.url)], login.client_secrets)
        return Launch(Remote(self.url, headers, self.transport, login), credentials, login=login)


def flags_in(command: list[str]) -> Iterator[tuple[str, str]]:
    """Yield each flag of a command with its value, and each `NAME=value` or `Name: value` among its words."""
    for word, following in pairwise([*command, ""]):
        if word.startswith("-"):
            flag, _, value = word.partition("=")
            yield flag, value or following
        # Docker and mcp-remote take settings in these forms.
        elif setting := re.fullmatch(r"([\w-]+)(?:=|: ?)(.+)", word):
            yield setting[1], setting[2]
