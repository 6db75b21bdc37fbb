"""This module keeps the temporary files of all sandboxes in one folder, which is deleted at exit."""

import os
import shutil
from functools import cache
from typing import TYPE_CHECKING

from ferrule.system.disk import replace_file

if TYPE_CHECKING:
    from tempfile import TemporaryDirectory


def scratch_folder() -> str:
    """Return the folder in which this process keeps the files of its sandboxes."""
    folder = _create_scratch_folder(os.getpid())
    if not os.path.isdir(folder):  # A cleaner of old temporary files may have removed it.
        os.makedirs(folder, 0o700, exist_ok=True)
    return folder


def temporary_folder() -> "TemporaryDirectory[str]":
    """Return a new folder, which a confined process sees only if its layout includes it."""
    from tempfile import TemporaryDirectory

    return TemporaryDirectory(dir=scratch_folder(), ignore_cleanup_errors=True)


def file_containing(data: bytes) -> str:
    """Return the path of a private file with the given content."""
    from hashlib import sha256

    path = os.path.join(scratch_folder(), sha256(data).hexdigest())
    if not os.path.exists(path):
        replace_file(path, data)
    return path


@cache
def _create_scratch_folder(pid: int) -> str:
    import atexit
    from tempfile import mkdtemp

    folder = os.path.realpath(mkdtemp(prefix="ferrule-"))

    @atexit.register
    def remove() -> None:
        if os.getpid() == pid:  # A forked child must not delete its parent's folder.
            shutil.rmtree(folder, ignore_errors=True)

    return folder
