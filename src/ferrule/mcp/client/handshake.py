"""This module negotiates the protocol version with a server, and subscribes to its list changes."""

import asyncio
from contextlib import suppress

from ferrule.core.data import Json, as_table
from ferrule.core.errors import ToolError
from ferrule.mcp.client.connection import CLIENT, Connection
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


async def negotiate(connection: Connection, patience: float | None = None) -> None:
    """Try the modern handshake, and fall back to the legacy one.

    Some legacy servers ignore `server/discover`, so it is given only `patience` seconds.
    """
    with suppress(TimeoutError):
        async with asyncio.timeout(patience):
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
    connection.offered = connection.client.capabilities
    hello = {"protocolVersion": LEGACY[0], "capabilities": connection.offered, "clientInfo": CLIENT}
    result = await connection.request("initialize", hello)
    version = result.get("protocolVersion")
    if version not in LEGACY:
        raise ToolError(f"speaks the protocol version {version!r}, which Ferrule does not.")
    connection.version = version
    _read_description(connection, result)
    if delivery := connection.send(notification("notifications/initialized", {})):
        await delivery
    connection.watch_session()


async def _discover(connection: Connection, may_retry: bool = True) -> bool:
    connection.version = MODERN
    try:
        result = await connection.request("server/discover", {})
    except Rejected:
        return False
    except ProtocolError as error:
        is_invited = error.code == UNSUPPORTED_VERSION and _lists_modern(error.data, "supported")
        return is_invited and may_retry and await _discover(connection, may_retry=False)
    if not _lists_modern(result, "supportedVersions"):
        return False
    connection.offered = None
    _read_description(connection, result)
    changing = [kind for kind in LIST_KINDS if connection.capabilities.get(kind, {}).get("listChanged")]
    if changing:
        connection.spawn(listen(connection, {f"{kind}ListChanged": True for kind in changing}))
    return True


def _lists_modern(data: object, key: str) -> bool:
    return isinstance(data, dict) and isinstance(data.get(key), list) and MODERN in data[key]


def _read_description(connection: Connection, result: Json) -> None:
    declared = as_table(result.get("capabilities"))
    connection.capabilities = {
        kind: as_table(settings) for kind, settings in declared.items() if settings is not None
    }
    instructions = result.get("instructions")
    connection.instructions = instructions.strip() if isinstance(instructions, str) else ""


async def listen(connection: Connection, wanted: Json) -> None:
    """Keep the stream of changes open, through dropped connections and restarts of the server."""
    clock, delay = asyncio.get_running_loop().time, 0.5
    while not connection.lost:
        opened = clock()
        with suppress(ToolError, ProtocolError):
            await connection.request("subscriptions/listen", {"notifications": wanted})
        delay = 1 if clock() - opened > MAX_RELISTEN_SECONDS else min(delay * 2, MAX_RELISTEN_SECONDS)
        await asyncio.sleep(delay)
