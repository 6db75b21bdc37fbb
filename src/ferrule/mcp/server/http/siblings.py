"""A legacy session lives in one worker. Its requests that reach another are passed on to it."""

import asyncio
import socket
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ferrule.mcp.server.http.exchange import Exchange, HttpError

if TYPE_CHECKING:
    import httpx2

_FRAMING = (b"connection", b"content-length", b"transfer-encoding", b"expect")


class Siblings:
    def __init__(self, folder: Path, number: int, count: int) -> None:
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

    async def _pass_on(self, owner: Path, method: str, exchange: Exchange, body: bytes) -> None:
        import httpx2

        headers = [pair for pair in exchange.headers.items() if pair[0] not in _FRAMING]
        request = httpx2.Request(method, "http://localhost/mcp", headers=headers, content=body)
        try:
            response = await self._transports[owner].handle_async_request(request)
        except httpx2.TransportError:
            raise HttpError(502, "The worker that has this session has stopped.") from None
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
