"""Open the HTTP server's port, after checking that its address has the auth that it needs."""

import asyncio
import os
import shlex
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from ferrule.core.errors import SetupError
from ferrule.core.verdict import Caller
from ferrule.mcp.server.http.app import App
from ferrule.mcp.server.http.auth import Tokens
from ferrule.mcp.server.http.exchange import is_loopback
from ferrule.mcp.server.http.login import login_for
from ferrule.mcp.server.http.uvicorn_server import HttpServer
from ferrule.mcp.server.reloading import Config, ConfigSource, Reloader
from ferrule.mcp.server.server import OpenServer
from ferrule.runtime.runtime import BaseRuntime
from ferrule.runtime.upstreams import expect_hosts
from ferrule.system.loop import run

OPEN_FILES = 65_536
ANNOUNCED_TOOLS = 30


class Listener(NamedTuple):
    """A Listener is an app with its open port, ready to be served."""

    app: App
    port: socket.socket
    announce: Callable[[], None]
    reloader: Reloader | None

    def serve(self, workers: int, on_stop: Callable[[], None]) -> None:
        """Serve until a signal, in this process or in several workers."""
        if workers == 1:
            return run(self._server().run_app(self.port))
        from ferrule.mcp.server.http.workers import serve_workers

        return serve_workers(self.app, self.port, self.announce, on_stop, self.reloader, workers)

    async def serve_on_this_loop(self) -> None:
        """Serve until a signal, or until the task is cancelled. Either lets the running calls finish."""
        server = self._server()
        serving = asyncio.create_task(server.run_app(self.port))
        try:
            await asyncio.shield(serving)
        finally:
            server.should_exit = True
            await asyncio.wait([serving])

    def _server(self) -> HttpServer:
        reloading = self.reloader.running_with_sighup if self.reloader else None
        return HttpServer(self.app, self.announce, reloading)


@contextmanager
def listening(
    runtime: BaseRuntime,
    open_server: OpenServer,
    address: str,
    auth: Any,
    hosts: Iterable[str],
    origins: Iterable[str],
    reload: ConfigSource | None = None,
) -> Iterator[Listener]:
    """Check that an address has the auth that it needs, and hold its port open."""
    host, port = parse_address(address)
    skills = runtime.skills.values()
    if auth is None:
        auth = Tokens.from_text(os.environ.get("FERRULE_TOKEN", ""))
    has_auth = auth is not None or any(skill.auth is not None for skill in skills)
    if not has_auth and "FERRULE_TOKEN" in os.environ:
        raise SetupError("FERRULE_TOKEN is set, but holds no token. To serve with no login, unset it.")
    if not has_auth and not is_loopback(host):
        raise SetupError(f"Serving on {host} needs auth: set FERRULE_TOKEN, or use --issuer and --audience.")
    token = None
    generated_auth = None
    if not has_auth and any(skill.needs_token for skill in skills):
        token = os.urandom(24).hex()
        # The caller is the same at each start, so it keeps its notes.
        auth = generated_auth = Tokens({token: Caller()})
    app = App(runtime, open_server, login_for(skills, auth), hosts, origins)
    expect_hosts(skills, has_auth=has_auth)

    reloader = None
    if reload:
        reloader = Reloader(runtime, reload, partial(_prepare_reload, app, generated_auth))
    _raise_file_limit()
    with _listen(host, port) as listener:
        announce = partial(_announce, runtime, host, listener.getsockname()[1], token)
        yield Listener(app, listener, announce, reloader)


def parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if "/" in host or not (port.isascii() and port.isdigit() and int(port) < 2**16):
        raise SetupError(f"An address is PORT or HOST:PORT, not {address!r}.")
    return host.strip("[]") or "127.0.0.1", int(port)


def _prepare_reload(app: App, generated_auth: Tokens | None, config: Config) -> Callable[[], None]:
    """Check a new config's auth. If it has none, a token that the server generated at start-up stays."""
    login = login_for(config.skills, config.auth or generated_auth)
    if bool(login) != app.has_login:
        raise SetupError("Turning auth on or off takes a restart.")
    expect_hosts(config.skills, has_auth=bool(login) and not generated_auth)
    return partial(app.finish_reload, login)


def _raise_file_limit() -> None:
    """Raise the limit on open files. At the usual 1,024, one caller's connections could use them all."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise SetupError(f"Cannot listen on {host}:{port}: {error.strerror}") from None


def _announce(runtime: BaseRuntime, host: str, port: int, token: str | None) -> None:
    """Print the server's URL and tools, and with a generated token, a command to try."""
    url = f"http://[{host}]:{port}/mcp" if ":" in host else f"http://{host}:{port}/mcp"
    tools = runtime.tools()
    lines = [f"Serving {url}"]
    if tools:
        names = [tool.name for tool in tools[:ANNOUNCED_TOOLS]]
        if len(tools) > ANNOUNCED_TOOLS:
            names.append("…")
        lines.append(f"Tools: {', '.join(names)}")
    servers = [name for name, skill in runtime.skills.items() if skill.upstream]
    if servers:
        lines.append(f"Servers, whose tools join as they start: {', '.join(servers)}")
    if token:
        simple = [tool.name for tool in tools if tool.read_only is True and not tool.schema.get("required")]
        command = f"call {url} {simple[0]}" if simple else f"list {url}"
        program = shlex.quote(sys.argv[0]) if os.path.basename(sys.argv[0]) == "ferrule" else "ferrule"
        lines += [f"Token: {token}", f"Try: {program} {command} --header 'Authorization: Bearer {token}'"]
    print(*lines, sep="\n", file=sys.stderr, flush=True)
