"""This module negotiates the protocol version with a server, and subscribes to its list changes."""

import asyncio
from contextlib import suppress

from ferrule.core.data import Json, as_table
from ferrule.core.errors import ToolError
from ferrule.mcp.client.client import CLIENT_INFO
from ferrule.mcp.client.connection import Connection
from ferrule.mcp.client.errors import Rejected
from ferrule.mcp.protocol.messages import (
    LEGACY,
    LIST_KINDS,
    MODERN,
    UNSUPPORTED_VERSION,
    ProtocolError,
    notification,
)

MAX_RELISTEN_SECONDS = 30


async def negotiate(connection: Connection, discover_seconds: float | None = None) -> None:
    """Try the modern handshake, and fall back to the legacy one.

    Some legacy servers ignore `server/discover`, so it is given only `discover_seconds` seconds.
    """
    if connection.client.legacy:
        await initialize(connection)
        return
    with suppress(TimeoutError):
        async with asyncio.timeout(discover_seconds):
            if await _discover(connection):
                return
    try:
        await initialize(connection)
    except ProtocolError:
        # A modern server that was merely slow to start refuses the legacy handshake.
        if not await _discover(connection):
            raise


async def initialize(connection: Connection) -> None:
    """Open a session with the legacy `initialize` handshake."""
    connection.version = ""
    connection.declared_capabilities = connection.client.capabilities
    params = {
        "protocolVersion": LEGACY[0],
        "capabilities": connection.declared_capabilities,
        "clientInfo": CLIENT_INFO,
    }
    result = await connection.request("initialize", params)
    version = result.get("protocolVersion")
    if version not in LEGACY:
        raise ToolError(f"speaks the protocol version {version!r}, which Ferrule does not.")
    connection.version = version
    _store_server_info(connection, result)
    delivery = connection.send(notification("notifications/initialized", {}))
    if delivery:
        await delivery
    connection.open_session_stream()


async def _discover(connection: Connection, may_retry: bool = True) -> bool:
    """Try the modern handshake, and return whether the server accepted it."""
    connection.version = MODERN
    try:
        result = await connection.request("server/discover", {})
    except Rejected:
        return False
    except ProtocolError as error:
        # A server may refuse the version and yet name it as supported, which invites one more try.
        if may_retry and error.code == UNSUPPORTED_VERSION and _names_modern_version(error.data, "supported"):
            return await _discover(connection, may_retry=False)
        return False
    if not _names_modern_version(result, "supportedVersions"):
        return False
    connection.declared_capabilities = None
    _store_server_info(connection, result)
    changing = [kind for kind in LIST_KINDS if connection.capabilities.get(kind, {}).get("listChanged")]
    if changing:
        connection.spawn(listen(connection, {f"{kind}ListChanged": True for kind in changing}))
    return True


def _names_modern_version(data: object, key: str) -> bool:
    return isinstance(data, dict) and isinstance(data.get(key), list) and MODERN in data[key]


def _store_server_info(connection: Connection, result: Json) -> None:
    declared = as_table(result.get("capabilities"))
    connection.capabilities = {
        kind: as_table(settings) for kind, settings in declared.items() if settings is not None
    }
    instructions = result.get("instructions")
    connection.instructions = instructions.strip() if isinstance(instructions, str) else ""


async def listen(connection: Connection, wanted: Json) -> None:
    """Keep the stream of changes open, through dropped connections and restarts of the server."""
    clock = asyncio.get_running_loop().time
    delay = 0.5
    while not connection.lost:
        opened = clock()
        with suppress(ToolError, ProtocolError):
            await connection.request("subscriptions/listen", {"notifications": wanted})
        was_stable = clock() - opened > MAX_RELISTEN_SECONDS
        delay = 1 if was_stable else min(delay * 2, MAX_RELISTEN_SECONDS)
        await asyncio.sleep(delay)
