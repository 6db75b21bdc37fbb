"""This module defines `mcp_server`, which turns a local or remote MCP server into a skill."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from ferrule.core.errors import DefinitionError
from ferrule.core.masking import is_secret_name, mask, secret_settings
from ferrule.core.skill import Skill
from ferrule.sources.servers.gateway import Gateway
from ferrule.sources.servers.launch import HEADER_VALUE, LocalServer, Options, RemoteServer, flags_in
from ferrule.sources.servers.objects import HEADER_NAME
from ferrule.sources.servers.placeholders import placeholders_in, unknown_placeholders
from ferrule.sources.source import split_command
from ferrule.system.sandbox.table import Sandbox

_SHELLS = ("sh", "bash", "dash", "zsh", "fish", "cmd", "powershell", "pwsh")


def mcp_server(
    name: str,
    *,
    command: str | Sequence[str | os.PathLike[str]] | None = None,
    env: Mapping[str, str] | None = None,
    cwd: str | Path | None = None,
    url: str | None = None,
    headers: Mapping[str, str] | None = None,
    transport: Literal["http", "sse"] | None = None,
    oauth: Mapping[str, Any] | bool | None = None,
    sandbox: Sandbox | Mapping[str, Any] | None = None,
    timeout: float = 120,
    wait: float | None = None,
    shared: bool = False,
    idle: float = 900,
    max_instances: int = 256,
    legacy: bool = False,
) -> Skill:
    """Return a skill with a server's tools, resources and prompts. It starts when a runtime opens it.

    Args:
        name: The prefix of its tools' names. A URL will do, and then the name is taken from its host.
        command: The program and its arguments. Text is split into words, and no shell is involved.
        env: What the program gets beyond a minimal environment.
        transport: By default Streamable HTTP is tried, and then the old SSE transport.
        oauth: Settings for a login, or False for none. By default a login starts when the server sends 401.
        sandbox: The paths and hosts that the program gets, and nothing else.
        timeout: Seconds for one call.
        wait: Seconds to wait for the server to start. A slower server's tools are added once it is ready.
            By default a Python program waits 10 seconds, and an MCP host's first list waits 2.
        shared: All callers use one process or session. Otherwise each caller with a name has their own.
        idle: Seconds without a call after which a caller's own instance stops.
        max_instances: How many callers can have an instance at once.
        legacy: Speak the legacy era, even if the server also has the modern one.
    """
    if url is None and command is None and "://" in name:
        name, url = "", name
    label = f"MCP server {name or mask(url or '')!r}"
    words = _words(command) if command is not None else []
    env, headers = dict(env or {}), dict(headers or {})
    if not all(isinstance(value, str) for value in [*env.values(), *headers.values()]):
        raise DefinitionError(label, ["each value in env and headers must be text"])
    headers = {key: value.strip() for key, value in headers.items()}
    problems = _url_problems(url, headers, transport) if url is not None else []
    has_local_settings = bool(env or cwd) or sandbox is not None
    has_remote_settings = bool(headers or transport or oauth)
    if bool(words) == (url is not None):
        problems.append("it needs either a command or a url")
    elif (words and has_remote_settings) or (url is not None and has_local_settings):
        problems.append("env, cwd and sandbox are for a command; headers, transport and oauth are for a url")
    options = Options(timeout, wait, shared, idle, max_instances, legacy)
    server: LocalServer | RemoteServer
    if url is None:
        table = None if sandbox is None else _sandbox(label, sandbox)
        directory = Path(cwd).expanduser() if cwd else None
        server = LocalServer(name, words, env, directory, table)
    else:
        server = RemoteServer(url, headers, transport, oauth)
    problems += _option_problems(options) + _placeholder_problems(server, shared)
    if problems:
        raise DefinitionError(label, problems)

    secret_settings([*env.items(), *flags_in(words)], headers.items())
    if url is not None:
        from ferrule.mcp.client.oauth import Login

        Login(url, oauth)  # This checks the settings now instead of at the first request.
    folder = "" if url else os.path.abspath(os.path.expanduser(cwd or "."))
    if url and not name:
        name = name_from_url(url)
    gateway = Gateway(name, server, options, timeout=timeout, folder=folder, **_trust(server))
    # A grant is for one server as it was set up, and outlasts only a change of its credentials.
    settings = {key: value for key, value in env.items() if not is_secret_name(key)}
    program = [_absolute_if_path(folder, word) for word in words]
    gateway.source = url or [program, settings]
    if cwd:
        tie_grants_to_folder(gateway, folder)
    if isinstance(server, LocalServer) and server.sandbox:
        gateway.confinement = server.sandbox.describe()
    return gateway


def tie_grants_to_folder(server: Skill, folder: str) -> None:
    """Make a local server's grants lapse when the folder that was chosen for it changes. It may be empty."""
    assert isinstance(server.source, list)
    program, settings, *_ = server.source
    server.source = [program, settings, {"cwd": folder}]


def _sandbox(label: str, table: Sandbox | Mapping[str, Any]) -> Sandbox:
    try:
        return Sandbox.of(table)
    except ValueError as error:
        raise DefinitionError(label, [str(error)]) from None


def _trust(server: LocalServer | RemoteServer) -> dict[str, Any]:
    """Return the tool options that follow from what a server can reach, regardless of its hints."""
    if isinstance(server, RemoteServer):  # A remote server knows the user only through credentials.
        return {"private": bool(server.headers) or mask(server.url) != server.url}
    if server.sandbox is None:  # An unconfined server can read whatever the user can.
        return {"private": True}
    from ferrule.workspace.confinement import trust_flags

    has_credentials = any(mask(text) != text for text in [*server.command, *server.env.values()])
    return trust_flags(server.sandbox, has_credentials)


def _absolute_if_path(folder: str, word: str) -> str:
    """Return a word of a command as a full path if it names something in `folder`, or else unchanged.

    This tells servers apart: `python server.py` is a different program in a different folder.
    """
    path = os.path.join(folder, word)
    return os.path.normpath(path) if os.path.exists(path) else word


def name_from_url(url: str) -> str:
    """Derive a server's name from its URL.

    For example, https://mcp.linear.app/mcp gives `linear`, and http://localhost:8000 gives `local_8000`.
    """
    parts = urlsplit(url)
    host = parts.hostname or ""
    if host in ("localhost", "127.0.0.1", "::1"):
        return f"local_{parts.port}" if parts.port else "local"
    if host.replace(".", "").isdigit() or ":" in host:
        return f"host_{re.sub('[.:]', '_', host)}"
    labels = host.split(".")
    return next((label for label in labels[:-1] if label not in ("mcp", "api", "www")), labels[0])


def _words(command: str | Sequence[str | os.PathLike[str]]) -> list[str]:
    if not isinstance(command, str):
        return list(map(str, command))
    try:
        return split_command(command)
    except ValueError as error:
        raise DefinitionError(f"Command {mask(command)!r}", [str(error)]) from None


def _url_problems(url: str, headers: Mapping[str, str], transport: str | None) -> list[str]:
    import httpx2

    problems = [
        f"the header {key!r} has a character that a header cannot hold"
        for key, value in headers.items()
        if not (HEADER_NAME.fullmatch(key) and HEADER_VALUE.fullmatch(value))
    ]
    try:
        parsed = httpx2.URL(url)
        if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
            problems.append("a url is http:// or https://, a host, and a port up to 65535")
    except httpx2.InvalidURL as error:
        problems.append(f"its url is not valid: {mask(str(error))}")
    if transport not in (None, "http", "sse"):
        problems.append(f"transport is 'http' or 'sse', not {transport!r}")
    return problems


def _option_problems(options: Options) -> list[str]:
    problems = []
    for name in ("timeout", "idle", "max_instances"):
        value = getattr(options, name)
        if not (isinstance(value, int | float) and value > 0):
            problems.append(f"{name} must be a positive number")
    if options.wait is not None and not (isinstance(options.wait, int | float) and options.wait >= 0):
        problems.append("wait must be a number of seconds that is not negative")
    for name in ("shared", "legacy"):
        if not isinstance(getattr(options, name), bool):
            problems.append(f"{name} must be True or False")
    return problems


def _placeholder_problems(server: LocalServer | RemoteServer, shared: bool) -> list[str]:
    problems = unknown_placeholders(server.placeholders())
    if problems:
        return problems
    if shared and server.placeholders():
        problems.append("a shared server runs once for all callers, so it cannot use ${caller...}")
    if isinstance(server, RemoteServer):
        fixed_texts = [server.url]
    else:
        fixed_texts = [*server.command[:1], str(server.cwd)]
        has_shell = any(Path(word).stem.lower() in _SHELLS for word in server.command)
        if has_shell and placeholders_in(server.command):
            problems.append("a shell would run ${caller...} in its arguments as code. Pass it in env")
    for name in placeholders_in(fixed_texts):
        problems.append(f"${{{name}}} cannot be used in the url, the program's name or cwd")
    return problems
