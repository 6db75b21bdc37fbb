"""The folder in which a server with no shared state keeps its tasks, and finds them after a restart."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from ferrule.runtime.store.sqlite import local_folder


class FolderClaim:
    """A FolderClaim holds a folder that no other running server has, since their policies may differ.

    That is the one which a server at the same address had last, or else the first that is free. Release it as
    soon as the server starts to stop: its successor may start while it is still finishing its calls.
    """

    def __init__(self, root: Path, skill_names: Iterable[str], address: str = "") -> None:
        skill_names = list(skill_names)
        if address:
            first = local_folder(root, skill_names)
            for note in sorted(first.parent.glob(f"{first.name.removesuffix('0')}*/address")):
                if note.read_text() == address and self._take(note.parent):
                    return
        for number in count():
            if self._take(local_folder(root, skill_names, number)):
                break
        if address:
            (self.folder / "address").write_text(address)

    def release(self) -> None:
        self._lock.release()

    def _take(self, folder: Path) -> bool:
        self.folder = folder
        self._lock = FileLock(folder / "server.lock", blocking=False, thread_local=False)
        with suppress(Timeout):
            self._lock.acquire()
        return self._lock.is_locked
