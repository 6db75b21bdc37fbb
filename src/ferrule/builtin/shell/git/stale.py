"""This module finds the protected files that git failed to update during a command.

When a script runs git, nothing can be predicted from the command line. git then moves to another commit
even though it cannot change a protected file, and the script may hide git's warning.
"""

import os
from contextlib import suppress
from functools import lru_cache

from ferrule.system.sandbox.layout import is_inside
from ferrule.workspace.git_store import GitError, GitStore


class IndexSnapshot:
    """An IndexSnapshot holds what one repository's index said about protected files before a command."""

    def __init__(self, store: GitStore, index: str, work_tree: str, protected: list[str]) -> None:
        self._store = store
        self._index = index
        self._work_tree = work_tree
        self._protected = tuple(protected)
        self._blobs = self._staged_blobs()

    def stale_files(self) -> list[str]:
        """Return the protected files that have changed in the index, but still have their old content."""
        before, after = self._blobs, self._staged_blobs()
        if before is None or after is None:
            return []
        changed = [path for path in before.keys() | after.keys() if before.get(path) != after.get(path)]
        return sorted(path for path in changed if self._blob_on_disk(path) == before.get(path))

    def _staged_blobs(self) -> dict[str, str] | None:
        with suppress(OSError, GitError):
            status = os.stat(self._index)
            version = (status.st_ino, status.st_ctime_ns, status.st_size)
            git_folder = str(self._store.git_folder)
            return _read_index(git_folder, self._index, self._work_tree, self._protected, version)
        return None

    def _blob_on_disk(self, path: str) -> str | None:
        with suppress(OSError):
            if os.path.isfile(path):
                return self._store.blob_id(path)
        return None


@lru_cache(maxsize=64)
def _read_index(
    git_folder: str, index: str, work_tree: str, protected: tuple[str, ...], version: object
) -> dict[str, str]:
    """Return the staged blob of each protected file, keyed by its path. `version` only keys the cache."""
    blobs = {}
    for file in GitStore(git_folder).staged(index):
        path = f"{work_tree}/{file.path}"
        if file.is_regular and is_inside(path, protected):
            blobs[path] = file.blob
    return blobs
