"""Choose the folder in which a server without `--state` keeps its tasks, and finds them after a restart."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from ferrule.runtime.store.sqlite import local_folder


class FolderClaim:
    """A FolderClaim holds a folder that no other running server has, since their policies may differ.

    It takes the folder that the last server at the same address had, or else the first that is free. Release
    it as soon as the server starts to stop, since the next server may start before this one has finished.
    """

    def __init__(self, root: Path, skill_names: Iterable[str], address: str = "") -> None:
        skill_names = list(skill_names)
        if address:
            first_folder = local_folder(root, skill_names)
            prefix = first_folder.name.removesuffix("0")  # The folders' names differ only in their numbers.
            for address_file in sorted(first_folder.parent.glob(f"{prefix}*/address")):
                if address_file.read_text() == address and self._try_to_lock(address_file.parent):
                    return
        for number in count():
            if self._try_to_lock(local_folder(root, skill_names, number)):
                break
        if address:
            (self.folder / "address").write_text(address)

    def release(self) -> None:
        self._lock.release()

    def _try_to_lock(self, folder: Path) -> bool:
        self.folder = folder
        self._lock = FileLock(folder / "server.lock", blocking=False, thread_local=False)
        with suppress(Timeout):
            self._lock.acquire()
        return self._lock.is_locked
