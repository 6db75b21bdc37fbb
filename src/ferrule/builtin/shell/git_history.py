"""Keeping commands from reading hidden files out of git's history, by showing a copy that lacks them."""

import os
import shutil
import threading
import zlib
from functools import lru_cache, partial
from pathlib import Path

from msgspec import Struct

from ferrule.builtin.shell.git_search import Search
from ferrule.builtin.shell.git_store import GitError, Store, lines
from ferrule.builtin.shell.sandbox import Sandbox
from ferrule.workspace.access import Access
from ferrule.workspace.sensitive import GIT_COPIES
from ferrule.workspace.survey import Findings

MAX_COPY_BYTES = 1_000_000_000
MAX_REPOSITORIES = 4096


class Cover(Struct):
    """What keeps a command from a repository's real store."""

    note: str
    stand_ins: dict[str, str] = {}
    hidden: list[str] = []


class History:
    """One repository's. The real store is only ever read, and a command that gets the copy cannot commit."""

    def __init__(self, sandbox: Sandbox, access: Access, store: str) -> None:
        self._sandbox, self._name = sandbox, store
        self._store = Store(sandbox, Path(access.root), store)
        self._search = Search(self._store, access)
        self._turn = threading.RLock()
        self._stamp: object = None
        self._concern = ""
        self._hidden: dict[bytes, str] = {}
        self._copy: _Copy | None = None
        self._cover: Cover | None = None

    def concern(self, findings: Findings) -> str:
        """Why a command must not have the real store, or nothing."""
        with self._turn:
            stamp = None
            try:
                files = self._store.files()
                indexes = [(each.st_ino, each.st_ctime_ns) for each in map(os.stat, self._store.indexes())]
                stamp = files, indexes, tuple(findings.hidden)
                if stamp == self._stamp:
                    return self._concern
                self._store.update(files)
                self._hidden = self._search.hidden(findings)
                self._concern = f"{self._name} holds {_listed(self._hidden)}" if self._hidden else ""
            except (GitError, OSError) as error:
                self._hidden = {}
                self._concern = f"{self._name} cannot be checked for secret and denied files ({error})"
            self._stamp, self._cover = stamp, None
            return self._concern

    def cover(self, findings: Findings) -> Cover | None:
        with self._turn:
            if self.concern(findings) and not self._cover:
                self._cover = self._copied() if self._hidden else self._closed(self._concern)
            return self._cover

    def _copied(self) -> Cover:
        try:
            # Commands may still be using an old copy, so it stays until the server ends.
            if not (self._copy and self._copy.suits(self._hidden)):
                self._copy = _Copy(self._store, self._sandbox.new_folder())
            self._copy.extend(self._hidden)
            stand_ins = {str(self._store.path): str(self._copy.objects)}
            for index, paths in self._search.masked.items():
                if paths:
                    stand_ins[index] = self._copy.index(index, paths)
        except (GitError, OSError) as error:
            return self._closed(f"{self._concern}, and cannot be copied ({error})")
        return Cover(f"{self._concern}, so git had a read-only copy without that", stand_ins, self._others())

    def _closed(self, reason: str) -> Cover:
        return Cover(f"{reason}, so it was closed", hidden=[self._name, *self._others()])

    def _others(self) -> list[str]:
        return [os.path.join(os.path.dirname(self._name), each) for each in GIT_COPIES]


class Histories:
    """Those of all the repositories in a workspace."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._history = lru_cache(MAX_REPOSITORIES)(partial(History, sandbox))

    def concerns(self, access: Access, findings: Findings) -> list[str]:
        concerns = (self._history(access, store).concern(findings) for store in findings.git_stores)
        return [each for each in concerns if each]

    def cover(self, access: Access, findings: Findings) -> list[str]:
        """Add to the findings what keeps a command from hidden versions, and return what to tell it."""
        covers = {store: self._history(access, store).cover(findings) for store in findings.git_stores}
        for store, cover in covers.items():
            if cover:
                findings.stand_ins |= cover.stand_ins
                findings.hidden += cover.hidden
                # If a command could delete the index or HEAD, the next search would miss something.
                folder = os.path.dirname(store)
                findings.protected[folder] = os.path.join(access.root, folder)
        return [cover.note for cover in covers.values() if cover]


def _listed(hidden: dict[bytes, str]) -> str:
    names = sorted({name.encode(errors="replace").decode() for name in hidden.values()})
    return f"the secret or denied {', '.join(names[:3])}" + f" and {len(names) - 3:,} more" * (len(names) > 3)


class _Copy:
    """An object store with a note in the place of each hidden blob, so that `git log -p` reads past it."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self._folder = store, folder
        self.objects = folder / "objects"
        (self.objects / "pack").mkdir(parents=True)
        self._packed: set[bytes] = set()
        self._replaced: set[bytes] = set()

    def suits(self, hidden: dict[bytes, str]) -> bool:
        return self._packed.isdisjoint(hidden) and self._replaced <= hidden.keys()

    def extend(self, hidden: dict[bytes, str]) -> None:
        objects = self._store.objects
        if sum(each.disk_size for each in objects.values()) > MAX_COPY_BYTES:
            raise GitError("it is too large")
        if new := [each for each in objects if each not in self._packed and each not in hidden]:
            pack = ("pack-objects", "-q", "--window=0", "/tmp/out/pack/pack")
            self._store.run(*pack, data=lines(new), out=str(self.objects))
            self._packed.update(new)
        for blob in hidden.keys() - self._replaced:
            note = b"[Version %s of a secret or denied file is hidden.]\n" % blob[:7]
            path = self.objects / blob[:2].decode() / blob[2:].decode()
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(zlib.compress(b"blob %d\0%s" % (len(note), note)))
            self._replaced.add(blob)

    def index(self, original: str, paths: list[bytes]) -> str:
        """A copy that takes some files as unchanged, since `git diff` stops at one that it cannot open."""
        folder = self._folder / f"index-{zlib.crc32(os.fsencode(original))}"
        folder.mkdir(exist_ok=True)
        draft, status = shutil.copyfile(original, folder / "index"), os.stat(original)
        update = ("update-index", "--no-split-index", "--assume-unchanged", "-z", "--stdin")
        self._store.run(*update, data=b"\0".join(paths), index=original, out=str(folder))
        # git compares the index's time with those of the files.
        os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns))
        return str(draft.replace(folder / "finished"))
