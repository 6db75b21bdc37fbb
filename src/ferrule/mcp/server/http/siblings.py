"""A legacy session lives in one worker, as do a caller's own upstreams. Requests are passed on to it."""

import asyncio
import socket
import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ferrule.mcp.server.http.exchange import Exchange, HttpError

if TYPE_CHECKING:
    import httpx2

_FRAMING = (b"connection", b"content-length", b"transfer-encoding", b"expect")


class Siblings:
    def __init__(self, folder: Path, number: int, count: int, address: tuple[str, int]) -> None:
        self.address = address
        """Where the workers listen together."""
        self.prefix = f"{number}."
        """Starts the id of each session that this worker has."""
        self._path = folder / f"{number}.sock"
        self._others = {b"%d" % each: folder / f"{each}.sock" for each in range(count) if each != number}

    def listen(self) -> socket.socket:
        self._path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self._path))
        return listener

    def owner(self, session_id: bytes) -> Path | None:
        """The socket of the worker that has a session, unless that is this one."""
        return self._others.get(session_id.partition(b".")[0])

    def home_of(self, caller: str) -> Path | None:
        """Return the socket of the worker that serves a caller, unless that is this one."""
        number = zlib.crc32(caller.encode(errors="replace")) % (len(self._others) + 1)
        return self._others.get(b"%d" % number)

    async def ask_all(self, path: str, exchange: Exchange) -> list[bytes]:
        """Return each other worker's answer to a GET with a request's headers. Raises `HttpError`."""
        bodies = []
        for owner in self._others.values():
            response = await self._send(owner, "GET", path, exchange, b"")
            bodies.append(await response.aread())
            if response.status_code != 200:
                raise HttpError(502, "Another worker refused the request.")
        return bodies

    async def forward(self, owner: Path, method: str, exchange: Exchange, body: bytes) -> None:
        passing = asyncio.ensure_future(self._pass_on(owner, method, exchange, body))
        disconnect = asyncio.ensure_future(exchange.receive())
        try:
            await asyncio.wait([passing, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if passing.done():
                passing.result()
        finally:
            passing.cancel()
            disconnect.cancel()

    @cached_property
    def _transports(self) -> "dict[Path, httpx2.AsyncHTTPTransport]":
        import httpx2

        limits = httpx2.Limits(max_connections=None)
        return {
            path: httpx2.AsyncHTTPTransport(uds=str(path), limits=limits) for path in self._others.values()
        }

    async def _send(
        self, owner: Path, method: str, path: str, exchange: Exchange, body: bytes
    ) -> "httpx2.Response":
        import httpx2

        headers = [pair for pair in exchange.headers.items() if pair[0] not in _FRAMING]
        request = httpx2.Request(method, f"http://localhost{path}", headers=headers, content=body)
        try:
            return await self._transports[owner].handle_async_request(request)
        except httpx2.TransportError:
            raise HttpError(502, "The worker that this request needs has stopped.") from None

    async def _pass_on(self, owner: Path, method: str, exchange: Exchange, body: bytes) -> None:
        import httpx2

        response = await self._send(owner, method, "/mcp", exchange, body)
        try:
            headers = [pair for pair in response.headers.raw if pair[0].lower() not in _FRAMING]
            await exchange.transmit(
                {"type": "http.response.start", "status": response.status_code, "headers": headers}
            )
            with suppress(httpx2.TransportError):  # The stream ends early, as if this worker had stopped.
                async for chunk in response.aiter_raw():
                    await exchange.transmit({"type": "http.response.body", "body": chunk, "more_body": True})
        finally:
            await response.aclose()
        await exchange.transmit({"type": "http.response.body"})
