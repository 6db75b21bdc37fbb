"""This module defines a server's listing, and caches it on disk between runs of Ferrule."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ferrule.core.data import Json
from ferrule.core.masking import log
from ferrule.system.disk import replace_file, user_folder
from ferrule.system.threads import in_thread


class Listing(Struct, frozen=True):
    """A Listing is all that a server says about itself, with its credentials masked."""

    lists: dict[str, list[Any]] = {}
    unlisted: dict[str, str] = {}
    """The reason why each list could not be fetched, keyed by the list's method."""
    instructions: str = ""
    is_modern: bool = False
    can_complete: bool = False
    logs_in: bool = False


class Remembered(Struct, frozen=True):
    """A Remembered holds a server's last listing, and the capabilities of the host it was fetched for."""

    listing: Listing
    capabilities: Json


class Memory:
    """A Memory is the file that caches one server's listing. Read and write failures are ignored."""

    def __init__(self, identity: str) -> None:
        self._identity = identity
        self._stored: Remembered | None = None
        self._latest: Remembered | None = None
        self._saving: asyncio.Task[None] | None = None

    def load(self) -> Remembered | None:
        with suppress(OSError, msgspec.DecodeError, UnicodeError, RecursionError):
            self._stored = msgspec.json.decode(self._path().read_bytes(), type=Remembered)
        self._latest = self._stored
        return self._stored

    def save(self, remembered: Remembered) -> None:
        """Write the file in the background, if it would change."""
        self._latest = remembered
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
            log.debug("A server's lists cannot be remembered: %s", error)

    def _path(self) -> Path:
        return user_folder("state") / "servers" / f"{self._identity}.json"
