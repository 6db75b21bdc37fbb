"""This module finds the folders for Ferrule's own files, identifies files, and replaces them atomically."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Literal


def user_folder(kind: Literal["data", "state", "cache"]) -> Path:
    from platformdirs import PlatformDirs

    try:
        return Path(getattr(PlatformDirs("ferrule", appauthor=False), f"user_{kind}_dir"))
    except RuntimeError:
        # A container's user may have no home. Then nothing is stored, and a write fails with `OSError`.
        return Path("/nonexistent", "ferrule", kind)


def file_identity(path: str) -> tuple[int, int] | None:
    """Return the device and inode of the file or folder at a path, or None if there is none."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def replace_file(path: str, data: bytes, *, new_mode: int = 0o666, durable: bool = False) -> None:
    """Create a file with its folders, or replace it in one step and keep its mode and owner.

    With `durable`, the data is on the disk before it takes the old file's place. Raises `OSError`.
    """
    folder = os.path.dirname(path)
    temporary = os.path.join(folder, f".ferrule-{os.urandom(8).hex()}.tmp")
    old = os.stat(path) if os.path.exists(path) else None
    if old is None:
        os.makedirs(folder, exist_ok=True)
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, new_mode)) as file:
            if old:
                _copy_owner_and_mode(temporary, old)
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError:
        with suppress(OSError):
            os.remove(temporary)
        raise


def _copy_owner_and_mode(temporary: str, old: os.stat_result) -> None:
    if hasattr(os, "chown"):
        with suppress(PermissionError):
            os.chown(temporary, old.st_uid, old.st_gid)
    os.chmod(temporary, stat.S_IMODE(old.st_mode))
