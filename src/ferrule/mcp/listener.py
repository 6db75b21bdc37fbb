"""Running the HTTP app on uvicorn."""

import os
import signal
import socket
import sys
from collections.abc import Iterable
from contextlib import suppress

import uvicorn

from ferrule.core.errors import SetupError
from ferrule.mcp.auth import Auth, Tokens
from ferrule.mcp.exchange import is_loopback
from ferrule.mcp.http import App
from ferrule.runtime.runtime import Runtime

STOP_SECONDS = 120


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.config.app.stop_streams()  # type: ignore[union-attr]
        await super().shutdown(sockets)


async def serve_http(
    runtime: Runtime, address: str, auth: Auth | None, hosts: Iterable[str], origins: Iterable[str]
) -> None:
    host, port = parse_address(address)
    if auth is None and not is_loopback(host):
        raise SetupError(f"Serving on {host} needs auth: set FERRULE_TOKEN, or use --issuer and --audience.")
    token = None
    if auth is None and any(skill.needs_token for skill in runtime.skills.values()):
        auth = Tokens(token := os.urandom(24).hex())
    app = App(runtime, auth, hosts, origins)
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
    with suppress(
        ValueError
    ):  # uvicorn raises the signal again once it has stopped, before the skills close.
        signal.signal(signal.SIGTERM, lambda *_: None)
    with _listen(host, port) as listener:
        async with app.lifespan():
            _announce(runtime, host, listener.getsockname()[1], token)
            await _Server(config).serve([listener])


def parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (port.isascii() and port.isdigit() and int(port) < 2**16):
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
    names = [tool.name for tool in runtime.tools()]
    lines = [f"Serving {url}", f"Tools: {', '.join(names[:30])}{', …' * (len(names) > 30)}"]
    if token:
        lines += [f"Token: {token}", f"Try: ferrule list {url} --header 'Authorization: Bearer {token}'"]
    print(*lines, sep="\n", file=sys.stderr, flush=True)
