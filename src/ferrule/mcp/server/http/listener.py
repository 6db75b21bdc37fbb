"""Running the HTTP app on uvicorn."""

import os
import shlex
import signal
import socket
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import uvicorn

from ferrule.core.errors import SetupError
from ferrule.core.verdict import Caller
from ferrule.mcp.server.http.app import App
from ferrule.mcp.server.http.auth import Auth, Tokens
from ferrule.mcp.server.http.exchange import is_loopback
from ferrule.runtime.runtime import Runtime
from ferrule.system.loop import run

STOP_SECONDS = 120


class HttpServer(uvicorn.Server):
    def __init__(self, app: App, announce: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=75,  # Longer than proxies keep theirs, so that they do the closing.
            timeout_graceful_shutdown=STOP_SECONDS,
        )
        super().__init__(config)
        self._app, self._announce = app, announce

    async def live(self, listener: socket.socket) -> None:
        """Open the skills, serve until a signal, and close them."""
        # uvicorn raises the signal again once it has stopped, before the skills close.
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, lambda *_: None)
        async with self._app.lifespan():
            self._announce()
            await self.serve([listener])
            if self._app.runtime.tasks:
                await self._app.runtime.tasks.close(drain=True)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._app.stop_streams()
        await super().shutdown(sockets)


def serve_http(
    runtime: Runtime,
    address: str,
    auth: Auth | None,
    hosts: Iterable[str],
    origins: Iterable[str],
    workers: int,
) -> None:
    if workers > 1 and sys.platform == "win32":
        raise SetupError("Windows cannot fork workers. Run several replicas with --state instead.")
    host, port = parse_address(address)
    auth = auth or Tokens.from_text(os.environ.get("FERRULE_TOKEN", ""))
    if auth is None and not is_loopback(host):
        raise SetupError(f"Serving on {host} needs auth: set FERRULE_TOKEN, or use --issuer and --audience.")
    token = None
    if auth is None and any(skill.needs_token for skill in runtime.skills.values()):
        token = os.urandom(24).hex()
        auth = Tokens({token: Caller()})  # The same caller at each start, so that it keeps its notes.
    app = App(runtime, auth, hosts, origins)
    with _listen(host, port) as listener:
        announce = partial(_announce, runtime, host, listener.getsockname()[1], token)
        if workers == 1:
            return run(HttpServer(app, announce).live(listener))
        from ferrule.mcp.server.http.workers import serve_workers

        return serve_workers(app, listener, announce, workers)


def parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if "/" in host or not (port.isascii() and port.isdigit() and int(port) < 2**16):
        raise SetupError(f"An address is PORT or HOST:PORT, not {address!r}.")
    return host.strip("[]") or "127.0.0.1", int(port)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise SetupError(f"Cannot listen on {host}:{port}: {error.strerror}") from None


def _announce(runtime: Runtime, host: str, port: int, token: str | None) -> None:
    url = f"http://[{host}]:{port}/mcp" if ":" in host else f"http://{host}:{port}/mcp"
    tools = runtime.tools()
    lines = [
        f"Serving {url}",
        f"Tools: {', '.join(tool.name for tool in tools[:30])}{', …' * (len(tools) > 30)}",
    ]
    if token:
        simple = [tool.name for tool in tools if tool.read_only is True and not tool.schema.get("required")]
        command = f"call {url} {simple[0]}" if simple else f"list {url}"
        program = shlex.quote(sys.argv[0]) if os.path.basename(sys.argv[0]) == "ferrule" else "ferrule"
        lines += [f"Token: {token}", f"Try: {program} {command} --header 'Authorization: Bearer {token}'"]
    print(*lines, sep="\n", file=sys.stderr, flush=True)
