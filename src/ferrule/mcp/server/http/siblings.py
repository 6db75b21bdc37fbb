"""Forward a request to another worker process.

A legacy session lives in one worker, as do a caller's own upstream servers, but any worker may get a request.
"""

import asyncio
import socket
import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ferrule.mcp.server.http.exchange import Exchange, HttpError

if TYPE_CHECKING:
    import httpx2

_HOP_BY_HOP_HEADERS = (b"connection", b"content-length", b"transfer-encoding", b"expect")


class Siblings:
    """Siblings are one worker's view of the others. Each worker listens on a Unix socket in `folder`."""

    def __init__(self, folder: Path, number: int, count: int, address: tuple[str, int]) -> None:
        self.address = address
        """This is the address and port that the workers share."""
        self.prefix = f"{number}."
        """The id of each of this worker's sessions starts with this prefix."""
        self._path = folder / f"{number}.sock"
        self._others = {b"%d" % other: folder / f"{other}.sock" for other in range(count) if other != number}

    def listen(self) -> socket.socket:
        self._path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._path))
        return listener

    def worker_of_session(self, session_id: bytes) -> Path | None:
        """Return the socket of the worker that has a session, unless that is this one."""
        return self._others.get(session_id.partition(b".")[0])

    def worker_of_caller(self, caller: str) -> Path | None:
        """Return the socket of the worker that serves a caller, unless that is this one."""
        number = zlib.crc32(caller.encode(errors="replace")) % (len(self._others) + 1)
        return self._others.get(b"%d" % number)

    async def ask_all(self, path: str, exchange: Exchange) -> list[bytes]:
        """Return each other worker's answer to a GET with a request's headers. Raises `HttpError`."""
        bodies = []
        for worker in self._others.values():
            response = await self._send(worker, "GET", path, exchange, b"")
            bodies.append(await response.aread())
            if response.status_code != 200:
                raise HttpError(502, "Another worker refused the request.")
        return bodies

    async def forward(
        self, worker: Path, method: str, exchange: Exchange, body: bytes, path: str = "/mcp"
    ) -> None:
        """Have another worker answer a request, and stop if the client disconnects."""
        forwarding = asyncio.ensure_future(self._proxy(worker, method, path, exchange, body))
        disconnect = asyncio.ensure_future(exchange.receive())
        try:
            await asyncio.wait([forwarding, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if forwarding.done():
                forwarding.result()
        finally:
            forwarding.cancel()
            disconnect.cancel()

    @cached_property
    def _transports(self) -> "dict[Path, httpx2.AsyncHTTPTransport]":
        import httpx2

        limits = httpx2.Limits(max_connections=None)
        return {
            path: httpx2.AsyncHTTPTransport(uds=str(path), limits=limits) for path in self._others.values()
        }

    async def _send(
        self, worker: Path, method: str, path: str, exchange: Exchange, body: bytes
    ) -> "httpx2.Response":
        import httpx2

        headers = _end_to_end(exchange.headers.items())
        request = httpx2.Request(method, f"http://localhost{path}", headers=headers, content=body)
        try:
            return await self._transports[worker].handle_async_request(request)
        except httpx2.TransportError:
            raise HttpError(502, "The worker that this request needs has stopped.") from None

    async def _proxy(self, worker: Path, method: str, path: str, exchange: Exchange, body: bytes) -> None:
        import httpx2

        response = await self._send(worker, method, path, exchange, body)
        try:
            headers = _end_to_end(response.headers.raw)
            await exchange.transmit(
                {"type": "http.response.start", "status": response.status_code, "headers": headers}
            )
            with suppress(httpx2.TransportError):  # The stream ends early, as if this worker had stopped.
                async for chunk in response.aiter_raw():
                    await exchange.transmit({"type": "http.response.body", "body": chunk, "more_body": True})
        finally:
            await response.aclose()
        await exchange.transmit({"type": "http.response.body"})


def _end_to_end(headers: Iterable[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP_HEADERS]
