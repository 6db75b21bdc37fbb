"""Any MCP server as a skill: a program to start, or a URL."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from ferrule.core.errors import DefinitionError
from ferrule.core.masking import is_secret_name, mask, secret, secret_header
from ferrule.core.skill import Skill
from ferrule.sources.credentials import Credentials
from ferrule.sources.servers.gateway import Gateway
from ferrule.sources.servers.objects import HEADER_NAME
from ferrule.sources.servers.supervisor import Endpoint
from ferrule.sources.source import split_command

_HEADER_VALUE = re.compile(r"[\t -~]*")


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
    timeout: float = 120,
    wait: float = 10,
) -> Skill:
    """A skill whose tools, resources and prompts are a server's. The server starts when a runtime opens it.

    Args:
        name: The prefix of its tools' names. A URL will do, and then the name is taken from its host.
        command: The program and its arguments. Text is split into words, and no shell is involved.
        env: What the program gets beyond a minimal environment.
        transport: Left out, Streamable HTTP is tried, and then the old SSE transport.
        oauth: Settings for a login, or False for none. Left out, a login follows a 401.
        timeout: Seconds for one call.
        wait: Seconds for which the runtime waits for the server to start. A later one joins by itself.
    """
    if url is None and command is None and "://" in name:
        name, url = "", name
    label = f"MCP server {name or mask(url or '')!r}"
    words = _words(command) if command is not None else []
    env, headers = dict(env or {}), dict(headers or {})
    if not all(isinstance(each, str) for each in [*env.values(), *headers.values()]):
        raise DefinitionError(label, ["each value in env and headers must be text"])
    headers = {key: value.strip() for key, value in headers.items()}
    problems = _url_problems(url, headers, transport) if url is not None else []
    if bool(words) == (url is not None):
        problems.append("it needs either a command or a url")
    elif (headers or transport or oauth) if words else (env or cwd):
        problems.append("env and cwd are for a command; headers, transport and oauth are for a url")
    if not (isinstance(timeout, int | float) and timeout > 0 and isinstance(wait, int | float) and wait >= 0):
        problems.append("timeout must be a positive number of seconds, and wait must not be negative")
    if problems:
        raise DefinitionError(label, problems)

    name = name or (name_from_url(url) if url else "")
    settings = [*env.items(), *_flags(words)]
    _mask_in_errors(settings, headers)
    # A local program can read whatever the user can. A remote server knows the user only by credentials.
    private = url is None or bool(headers) or mask(url) != url
    credentials = Credentials([*settings, *headers.items()])
    endpoint: Endpoint
    if url is None:
        from ferrule.mcp.client.stdio import Program

        endpoint = Program(words, env, Path(cwd).expanduser() if cwd else None)
    else:
        from ferrule.mcp.client.oauth import Login
        from ferrule.mcp.client.remote import Remote

        has_token = "authorization" in map(str.lower, headers) or urlsplit(url).username
        login = Login(url, False if has_token and oauth is None else oauth)
        endpoint = Remote(url, headers, transport, login)
    folder = "" if url else os.path.abspath(os.path.expanduser(cwd or "."))
    gateway = Gateway(
        name,
        endpoint,
        credentials,
        over_http=bool(url),
        wait=wait,
        private=private,
        timeout=timeout,
        folder=folder,
    )
    gateway.source = url or [_as_found_from(folder, word) for word in words]
    return gateway


def _as_found_from(folder: str, word: str) -> str:
    """`python server.py` is another program in another folder."""
    path = os.path.join(folder, word)
    return os.path.normpath(path) if os.path.exists(path) else word


def name_from_url(url: str) -> str:
    """`linear` for https://mcp.linear.app/mcp, and `local_8000` for a port of this machine."""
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
        return [*map(str, command)]
    try:
        return split_command(command)
    except ValueError as error:
        raise DefinitionError(f"Command {mask(command)!r}", [str(error)]) from None


def _url_problems(url: str, headers: Mapping[str, str], transport: str | None) -> list[str]:
    import httpx2

    problems = [
        f"the header {key!r} has a character that a header cannot hold"
        for key, value in headers.items()
        if not (HEADER_NAME.fullmatch(key) and _HEADER_VALUE.fullmatch(value))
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


def _flags(words: list[str]) -> Iterator[tuple[str, str]]:
    for word, following in pairwise([*words, ""]):
        flag, _, value = word.partition("=")
        if flag.startswith("-"):
            yield flag, value or following


def _mask_in_errors(settings: list[tuple[str, str]], headers: Mapping[str, str]) -> None:
    for name, value in settings:
        if is_secret_name(name):
            secret(value)
    for name, value in headers.items():
        if is_secret_name(name) or len(value) >= 8:  # Any header may be a credential.
            secret_header(value)
