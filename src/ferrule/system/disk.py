"""Where Ferrule keeps its own files, and how any file is replaced."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import Literal


def user_folder(kind: Literal["data", "state", "cache"]) -> Path:
    from platformdirs import PlatformDirs

    return Path(getattr(PlatformDirs("ferrule", appauthor=False), f"user_{kind}_dir"))


def replace_file(path: str, data: bytes, *, new_mode: int = 0o666, durable: bool = False) -> None:
    """Create a file with its folders, or replace it in one step and keep its mode and owner.

    With `durable`, the data is on the disk before it takes the old file's place. Raises `OSError`.
    """
    folder = os.path.dirname(path)
    draft = os.path.join(folder, f".ferrule-{os.urandom(8).hex()}.tmp")
    old = os.stat(path) if os.path.exists(path) else None
    if old is None:
        os.makedirs(folder, exist_ok=True)
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, new_mode)) as file:
            if old:
                _inherit(draft, old)
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError:
        with suppress(OSError):
            os.remove(draft)
        raise


def _inherit(draft: str, old: os.stat_result) -> None:
    if hasattr(os, "chown"):
        with suppress(PermissionError):
            os.chown(draft, old.st_uid, old.st_gid)
    os.chmod(draft, stat.S_IMODE(old.st_mode))
