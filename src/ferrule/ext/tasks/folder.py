"""Choose the folder in which a server without `--state` keeps its tasks, and finds them after a restart.

A folder is named for the root and the skills of the server that made it. A config's skills can change, so
a folder also has labels, which are empty files named for the sources and the skills of its latest server.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from filelock import FileLock, Timeout

from ferrule.core.data import digest
from ferrule.core.errors import SetupError
from ferrule.system.disk import user_folder


class ServerFolders:
    """ServerFolders are the folders that servers with one root, and these sources or skills, may use."""

    def __init__(self, root: Path, skill_names: Iterable[str], sources: Sequence[str] = ()) -> None:
        self._parent = user_folder("state") / "servers"
        self._prefix = digest([str(root), sorted(skill_names)])[:16]
        self._skills_label = f"skills-{self._prefix}"
        self._sources_label = f"sources-{digest([str(root), list(sources)])[:16]}" if sources else None

    def used(self) -> list[Path]:
        """Return the folders that exist: first those of the same sources, then those of the same skills."""
        folders = self._with_label(self._sources_label) if self._sources_label else []
        folders += filter(self._has_our_skills, sorted(self._parent.glob(f"{self._prefix}-*")))
        return folders + self._with_label(self._skills_label)

    def numbered(self) -> Iterator[Path]:
        """Yield the folders that are named for the skills, and create each that is missing."""
        for number in count():
            folder = self._parent / f"{self._prefix}-{number}"
            try:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            except OSError as error:
                raise SetupError(f"Cannot make the folder {folder}: {error.strerror}") from None
            if self._has_our_skills(folder):
                yield folder

    def join_first(self) -> Path:
        """Return the folder of the first server, whether or not it is running."""
        folder = next(chain(self.used(), self.numbered()))
        if not any(folder.glob("skills-*")):  # A worker leaves the labels of the server that it joins.
            self.label(folder)
        return folder

    def label(self, folder: Path) -> None:
        names = (self._sources_label, self._skills_label)
        for name in filter(None, names):
            with suppress(FileExistsError):  # A label keeps the time at which it was first left.
                (folder / name).touch(exist_ok=False)
        for label in [*folder.glob("sources-*"), *folder.glob("skills-*")]:
            if label.name not in names:  # Otherwise another server could still find this one's tasks.
                label.unlink(missing_ok=True)

    def _has_our_skills(self, folder: Path) -> bool:
        """Return whether a folder that is named for these skills has not gone on to others."""
        return (folder / self._skills_label).exists() or not any(folder.glob("skills-*"))

    def _with_label(self, name: str) -> list[Path]:
        times = {}
        for label in self._parent.glob(f"*/{name}"):
            with suppress(FileNotFoundError):  # Another server has just replaced it.
                times[label.parent] = label.stat().st_mtime_ns
        return sorted(times, key=lambda folder: (times[folder], folder))


class FolderClaim:
    """A FolderClaim holds a folder that no other running server has, since their policies may differ.

    It takes the folder that the last server at the same address had, or else the first that is free. Release
    it as soon as the server starts to stop, since the next server may start before this one has finished.
    """

    def __init__(
        self, root: Path, skill_names: Iterable[str], address: str = "", sources: Sequence[str] = ()
    ) -> None:
        folders = ServerFolders(root, skill_names, sources)
        used = folders.used()
        at_address = [folder for folder in used if _address_of(folder) == address]
        for folder in chain(at_address, used, folders.numbered()):
            if self._try_to_lock(folder):
                break
        folders.label(self.folder)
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


def _address_of(folder: Path) -> str | None:
    file = folder / "address"
    return file.read_text() if file.exists() else None
