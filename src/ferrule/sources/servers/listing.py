"""This module fetches a server's lists, and caches them on disk between runs of Ferrule."""

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ferrule.core.data import Json
from ferrule.core.masking import log
from ferrule.mcp.client.connection import Connection
from ferrule.mcp.client.errors import describe_failure
from ferrule.mcp.client.results import all_pages
from ferrule.mcp.protocol.messages import METHOD_NOT_FOUND, MODERN, ProtocolError
from ferrule.system.disk import replace_file, user_folder
from ferrule.system.threads import in_thread

LIST_SECONDS = 60
_OTHER_LISTS = {
    "resources": ("resources", "resources/list"),
    "resourceTemplates": ("resources", "resources/templates/list"),
    "prompts": ("prompts", "prompts/list"),
}
"""The capability and the method for each list other than the tools."""


class Listing(Struct, frozen=True):
    """A Listing is all that a server says about itself, with its credentials masked."""

    lists: dict[str, list[Any]] = {}
    unlisted: dict[str, str] = {}
    """The reason why each list could not be fetched, keyed by the list's method."""
    instructions: str = ""
    is_modern: bool = False
    can_complete: bool = False
    logs_in: bool = False


class ListFetcher:
    """A ListFetcher fetches the lists of one instance, and records when the first of them expires."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.fresh_until = math.inf
        self._clock = clock

    async def with_tools(self, listing: Listing, connection: Connection) -> Listing:
        """Return a listing with the server's present tools. Raises `ProtocolError` or `ToolError`."""
        self.fresh_until = math.inf
        try:
            tools = await self._fetch(connection, "tools", "tools/list", "tools")
        except ProtocolError:
            if "tools" in connection.capabilities:
                raise
            tools = []
        return replace(
            listing,
            lists=_without_empty(listing.lists | {"tools": tools}),
            instructions=connection.instructions,
            is_modern=connection.version == MODERN,
            can_complete="completions" in connection.capabilities,
        )

    async def with_resources_and_prompts(self, listing: Listing, connection: Connection) -> Listing:
        """Return a listing with the server's other lists. One that fails or hangs keeps its old items."""
        lists: dict[str, list[Json]] = {key: [] for key in _OTHER_LISTS}
        unlisted: dict[str, str] = {}

        async def fetch(key: str, capability: str, method: str) -> None:
            try:
                if capability in connection.capabilities:
                    async with asyncio.timeout(LIST_SECONDS):
                        lists[key] = await self._fetch(connection, capability, method, key)
            except Exception as error:
                if not (isinstance(error, ProtocolError) and error.code == METHOD_NOT_FOUND):
                    lists[key] = listing.lists.get(key, [])
                    unlisted[method] = describe_failure(error)

        await asyncio.gather(*(fetch(key, *source) for key, source in _OTHER_LISTS.items()))
        return replace(listing, lists=_without_empty(listing.lists | lists), unlisted=unlisted)

    async def _fetch(self, connection: Connection, capability: str, method: str, key: str) -> list[Json]:
        pages = await all_pages(connection, method, key)
        lifetime = pages.lifetime_seconds
        # A server that announces its changes sends a lifetime of 0 only because the field is required.
        if lifetime == 0 and connection.capabilities.get(capability, {}).get("listChanged"):
            lifetime = None
        if lifetime is not None:
            self.fresh_until = min(self.fresh_until, self._clock() + lifetime)
        return pages.items


class CachedListing(Struct, frozen=True):
    """A CachedListing holds a server's last listing, and the capabilities of the host it was fetched for."""

    listing: Listing
    capabilities: Json


class ListingCache:
    """A ListingCache is the file that caches one server's listing. Read and write failures are ignored."""

    def __init__(self, identity: str) -> None:
        self._identity = identity
        self._stored: CachedListing | None = None
        self._latest: CachedListing | None = None
        self._saving: asyncio.Task[None] | None = None

    def load(self) -> CachedListing | None:
        with suppress(OSError, msgspec.DecodeError, UnicodeError, RecursionError):
            self._stored = msgspec.json.decode(self._path().read_bytes(), type=CachedListing)
        self._latest = self._stored
        return self._stored

    def save(self, cached: CachedListing) -> None:
        """Write the file in the background, if it would change."""
        self._latest = cached
        if self._saving is None or self._saving.done():
            self._saving = asyncio.create_task(self._write_latest())

    async def flush(self) -> None:
        if self._saving:
            await self._saving

    async def _write_latest(self) -> None:
        while self._stored != self._latest:
            self._stored = self._latest
            await in_thread(self._write, msgspec.json.encode(self._stored))

    def _write(self, data: bytes) -> None:
        try:
            replace_file(str(self._path()), data, new_mode=0o600)
        except OSError as error:
            log.debug("A server's lists cannot be cached: %s", error)

    def _path(self) -> Path:
        return user_folder("state") / "servers" / f"{self._identity}.json"


def _without_empty(lists: dict[str, list[Any]]) -> dict[str, list[Any]]:
    return {kind: items for kind, items in lists.items() if items}
