"""This module holds a server's settings, and builds an endpoint from them for one caller."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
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
from ferrule.policy.rules import Rule
from ferrule.sources.servers.placeholders import (
    LISTING_CALLER,
    Values,
    fill_argument,
    fill_placeholders,
    placeholders_in,
)
from ferrule.system.sandbox.table import Sandbox

if TYPE_CHECKING:
    from ferrule.mcp.client.oauth import Login
    from ferrule.workspace.confinement import Confinement

DEFAULT_WAIT_SECONDS = 10
HEADER_VALUE = re.compile(r"[\t -~]*")


class Options(Struct, frozen=True):
    """Options holds the arguments of `mcp_server` that control how a server's instances run."""

    timeout: float
    wait: float | None
    shared: bool
    idle: float
    max_instances: int
    legacy: bool

    @property
    def start_seconds(self) -> float:
        return DEFAULT_WAIT_SECONDS if self.wait is None else self.wait


class Endpoint(Protocol):
    """An Endpoint starts or reaches a server, and opens connections to it."""

    connection: Connection | None
    """The most recent connection, even if it is still opening or failed to open."""

    @property
    def logs_in(self) -> bool:
        """Return whether the server is reached with an OAuth login."""

    @property
    def is_logging_in(self) -> bool:
        """Return whether a login is waiting for the user's browser."""

    async def connect(self, client: Client) -> Connection: ...


class Launch(Struct, frozen=True):
    """A Launch holds the endpoint, credentials, sandbox and login of one instance of a server."""

    endpoint: Endpoint
    credentials: Credentials
    confinement: "Confinement | None" = None
    login: "Login | None" = None
    scratch_folders: tuple[Path, ...] = ()
    """The folders that were made only so that the server could be listed."""

    def remove_scratch_folders(self) -> None:
        for folder in self.scratch_folders:
            with suppress(OSError):  # A folder that the server has written to is kept.
                folder.rmdir()


class LocalServer(Struct):
    """A LocalServer holds the settings of a server that runs as a child process."""

    name: str
    command: list[str]
    env: dict[str, str]
    cwd: Path | None
    sandbox: Sandbox | None
    workspace: tuple[Path, Callable[[str], Sequence[Rule]]] | None = None
    """This holds the runtime's root, and the function that returns the rules on a tool."""

    def placeholders(self) -> list[str]:
        paths = [*self.sandbox.read, *self.sandbox.write] if self.sandbox else []
        return placeholders_in([*self.command[1:], *self.env.values(), *paths])

    def identity(self) -> str:
        """Return a hash of the settings that identify this server."""
        return digest([self.command, self.env, str((self.cwd or Path()).absolute()), self.sandbox])

    def launch(self, values: Values, user: str | None) -> Launch:
        """Return the launch for a caller's id, or for the local user if it is None. Raises `ToolError`."""
        from ferrule.mcp.client.stdio import Program

        command = self.command[:1] + [fill_argument(argument, values) for argument in self.command[1:]]
        env = {name: fill_placeholders(value, values) for name, value in self.env.items()}
        if self.sandbox is None:  # A sandbox has its own proxy, so it does not get the user's.
            env = network_variables() | env
        unnamed_words = [("", word) for word in command]
        credentials = Credentials([*env.items(), *flags_in(command), *unnamed_words])
        if self.sandbox is None:
            return Launch(Program(command, env, self.cwd, None), credentials)
        try:
            folders = self._make_callers_folders(self.sandbox, values)
            sandbox = Sandbox(
                _fill_paths(self.sandbox.read, values),
                _fill_paths(self.sandbox.write, values),
                self.sandbox.hosts,
            )
        except (OSError, ValueError) as error:
            raise ToolError(f"cannot have a sandbox for this caller: {error}") from None
        confinement = self._confinement(sandbox, user)
        if self.workspace:
            confinement.add_rules(*self.workspace)
        program = Program(command, env, self.cwd, confinement)
        scratch_folders = folders if user == LISTING_CALLER else ()
        return Launch(program, credentials, confinement, scratch_folders=scratch_folders)

    def _make_callers_folders(self, sandbox: Sandbox, values: Values) -> tuple[Path, ...]:
        """Create the writable folders that are named after the caller, and return them.

        A sandbox creates missing folders itself, but would mistake a name like ann@example.com for a file.
        """
        folders = []
        for template, path in zip(sandbox.write, _fill_paths(sandbox.write, values), strict=True):
            without_dots = fill_placeholders(template, dict.fromkeys(values, "name"))
            if path != template and not Path(without_dots).suffix:
                folder = Path(self.cwd or ".", os.path.expanduser(path))
                folder.mkdir(parents=True, exist_ok=True)
                folders.append(folder)
        return tuple(folders)

    def _confinement(self, sandbox: Sandbox, user: str | None) -> "Confinement":
        from ferrule.workspace.confinement import Confinement

        # The name chooses the folder for the program's caches, which callers must not share.
        name = self.name if user is None else f"{self.name} for {user}"
        return Confinement(name, sandbox, str(self.cwd or "."))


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

        headers = {name: fill_placeholders(value, values).strip() for name, value in self.headers.items()}
        for name, value in headers.items():
            if not HEADER_VALUE.fullmatch(value):
                raise ToolError(f"needs the header {name!r}, which cannot hold this caller's value.")
        has_token = "authorization" in map(str.lower, headers) or bool(urlsplit(self.url).username)
        oauth = self.oauth
        if has_token and oauth is None:
            oauth = False
        try:
            login = Login(self.url, oauth, user)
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


def _fill_paths(templates: tuple[str, ...], values: Values) -> tuple[str, ...]:
    return tuple(fill_placeholders(template, values, is_path=True) for template in templates)
