"""This module is the HTTP proxy that is a confined process's only way out. It enforces the host list."""

import asyncio
import socket
from base64 import b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from urllib.parse import SplitResult, unquote, urlsplit

from ferrule.system.addresses import is_public
from ferrule.system.sandbox.table import Host

PORT = 31280
MAX_CONNECTIONS = 256
MAX_BLOCKED = 5
CONNECT_SECONDS = 30
_OWN_HEADERS = ("host", "connection", "keep-alive", "proxy-connection", "proxy-authorization")

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Traffic:
    """Traffic records the last host that was reached, and the hosts that were blocked, during a call."""

    def __init__(self) -> None:
        self.reached: Host | None = None
        self.blocked: list[str] = []


class Proxy:
    """A Proxy serves the listening sockets of a private network.

    The socket on `PORT` speaks HTTP. Each other socket forwards to the same port of a listed loopback host,
    so that a database on this machine works with a client that does not support proxies.
    """

    def __init__(self, hosts: Sequence[Host]) -> None:
        self._hosts = hosts
        self._servers: list[asyncio.Server] = []
        self._clients: dict[asyncio.StreamWriter, asyncio.Task[None]] = {}
        self._destinations: dict[asyncio.StreamWriter, Host] = {}
        self._watchers: list[Traffic] = []

    async def start(self, listeners: Mapping[Host | None, socket.socket]) -> None:
        for host, listener in listeners.items():
            accept = partial(self._accept, host)
            # The server is recorded before it serves, so that `close` finds it if this task is cancelled.
            server = await asyncio.start_server(accept, sock=listener.dup(), start_serving=False)
            self._servers.append(server)
            await server.start_serving()

    def close(self) -> None:
        for server in self._servers:
            server.close()
        for client, task in list(self._clients.items()):
            client.close()
            task.cancel()

    def watch(self, traffic: Traffic) -> None:
        """Start to record into `traffic`. A connection that is already open counts as reaching its host."""
        if traffic.reached is None:
            traffic.reached = next(iter(self._destinations.values()), None)
        self._watchers.append(traffic)

    def unwatch(self, traffic: Traffic) -> None:
        self._watchers.remove(traffic)

    def _accept(self, host: Host | None, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._clients) >= MAX_CONNECTIONS:
            writer.close()
            return
        self._clients[writer] = asyncio.create_task(self._serve(host, (reader, writer)))

    async def _serve(self, host: Host | None, client: Streams) -> None:
        writer = client[1]
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                if host:
                    upstream = await self._connect(host, writer)
                else:
                    upstream = await self._open_request(client)
        except PermissionError as error:
            writer.write(_response("403 Blocked by the sandbox", str(error)))
        except (ValueError, asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            writer.write(_response("400 Bad Request", "This is an HTTP proxy."))
        except OSError as error:
            if not host:
                writer.write(_response("502 Bad Gateway", f"The proxy could not connect: {error!r}"))
        else:
            await _relay(client, upstream)
        finally:
            writer.close()
            del self._clients[writer]
            self._destinations.pop(writer, None)

    async def _open_request(self, client: Streams) -> Streams:
        """Read the head of a request, connect to its host, and forward the head unless it opens a tunnel."""
        reader, writer = client
        head = await reader.readuntil(b"\r\n\r\n")
        request_line, *headers = head.decode("latin-1").split("\r\n")[:-2]
        method, target, version = request_line.split(" ")
        is_tunnel = method == "CONNECT"
        url = urlsplit(f"https://{target}" if is_tunnel else target)
        if not is_tunnel and url.scheme != "http":
            raise ValueError(target)
        requested = Host.parse(url.netloc)
        default_port = 443 if is_tunnel else 80
        host = Host(requested.name, requested.port or default_port)
        users_proxy = _users_proxy(url.scheme, host)
        upstream = await self._connect(host, writer, users_proxy)
        if is_tunnel and not users_proxy:
            writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            return upstream
        if not users_proxy:
            target = url._replace(scheme="", netloc="", path=url.path or "/").geturl()
        lines = [f"{method} {target} {version}", f"Host: {requested}"]
        lines += [header for header in headers if header.partition(":")[0].lower() not in _OWN_HEADERS]
        if not is_tunnel:
            lines.append("Connection: close")  # The client's next request may be for another host.
        if users_proxy and users_proxy.username:
            login = unquote(f"{users_proxy.username}:{users_proxy.password or ''}")
            lines.append(f"Proxy-Authorization: Basic {b64encode(login.encode()).decode()}")
        upstream[1].write("\r\n".join([*lines, "", ""]).encode("latin-1"))
        return upstream

    async def _connect(
        self, host: Host, client: asyncio.StreamWriter, users_proxy: SplitResult | None = None
    ) -> Streams:
        # The list is checked before the DNS lookup, since a name can itself carry data out.
        entries = [entry for entry in self._hosts if entry.covers(host)]
        if not entries or host.is_wildcard:
            raise self._block(host)
        if users_proxy:
            is_tls = users_proxy.scheme == "https"
            default_port = 443 if is_tls else 80
            port = users_proxy.port or default_port
            upstream = await asyncio.open_connection(users_proxy.hostname, port, ssl=is_tls or None)
        else:
            found = await asyncio.get_running_loop().getaddrinfo(
                host.name, host.port, type=socket.SOCK_STREAM
            )
            addresses = [str(entry[4][0]) for entry in found]
            # Whoever owns a name under a wildcard could point it at this machine.
            if all(entry.is_wildcard for entry in entries) and not all(map(is_public, addresses)):
                raise self._block(host)
            upstream = await _connect_to_any(addresses, host.port)
        self._destinations[client] = host
        for traffic in self._watchers:
            traffic.reached = host
        return upstream

    def _block(self, host: Host) -> PermissionError:
        """Record that a host was blocked, and return the error to raise."""
        for traffic in self._watchers:
            if str(host) not in traffic.blocked and len(traffic.blocked) < MAX_BLOCKED:
                traffic.blocked.append(str(host))
        return PermissionError(f"{host} is not among the sandbox's hosts.")


def proxy_variables(direct: str = "") -> dict[str, str]:
    """Return the environment that sends programs to the proxy for all hosts except those in `direct`."""
    url = f"http://127.0.0.1:{PORT}"
    variables = {"http_proxy": url, "https_proxy": url, "no_proxy": direct}
    variables |= {name.upper(): value for name, value in variables.items()}
    return variables | {"NODE_USE_ENV_PROXY": "1"}


def _users_proxy(scheme: str, host: Host) -> SplitResult | None:
    """Return the proxy through which the user's own programs reach a host, if there is one."""
    from urllib.request import getproxies, proxy_bypass

    url = getproxies().get(scheme)
    if not url or host.is_loopback or proxy_bypass(str(host)):
        return None
    return urlsplit(url if "://" in url else f"http://{url}")


async def _connect_to_any(addresses: list[str], port: int | None) -> Streams:
    for address in addresses[:-1]:
        with suppress(OSError):
            return await asyncio.wait_for(asyncio.open_connection(address, port), CONNECT_SECONDS / 6)
    return await asyncio.open_connection(addresses[-1], port)


async def _relay(client: Streams, upstream: Streams) -> None:
    sending = asyncio.create_task(_copy(client[0], upstream[1]))
    try:
        await _copy(upstream[0], client[1])
    finally:
        sending.cancel()
        upstream[1].close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except (OSError, RuntimeError):  # uvloop raises the second for a connection that has closed.
        writer.close()


def _response(status: str, text: str) -> bytes:
    body = f"{text}\n".encode()
    return f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode() + body
