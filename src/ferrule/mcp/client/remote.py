"""This module connects to a server at a URL, and chooses between the two HTTP transports."""

from collections.abc import Mapping
from typing import Literal

from ferrule.mcp.client.client import Client
from ferrule.mcp.client.connection import Connection
from ferrule.mcp.client.errors import Rejected
from ferrule.mcp.client.handshake import initialize, negotiate
from ferrule.mcp.client.oauth import Login
from ferrule.mcp.client.sse import SseConnection
from ferrule.mcp.client.streamable_http import StreamableConnection


class Remote:
    """A Remote connects to a server at a URL. With no `transport`, Streamable HTTP is tried first."""

    def __init__(
        self, url: str, headers: Mapping[str, str], transport: Literal["http", "sse"] | None, login: Login
    ) -> None:
        self.url = url
        self.headers = headers
        self.transport = transport
        self.login = login
        self.connection: Connection | None = None

    @property
    def logs_in(self) -> bool:
        return self.login.auth is not None

    @property
    def is_logging_in(self) -> bool:
        return self.login.in_browser

    async def connect(self, client: Client) -> Connection:
        if self.transport == "sse":
            return await self._connect_sse(client)
        self.connection = StreamableConnection(self.url, self.headers, self.login, client)
        try:
            await negotiate(self.connection)
        except Rejected as rejection:
            if self.transport:
                raise
            await self.connection.close()
            try:
                return await self._connect_sse(client)
            except Rejected:
                raise rejection from None
        return self.connection

    async def _connect_sse(self, client: Client) -> Connection:
        connection = SseConnection(self.url, self.headers, self.login, client)
        self.connection = connection
        await connection.start()
        await initialize(connection)
        return connection
