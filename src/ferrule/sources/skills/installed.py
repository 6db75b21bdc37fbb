"""This module manages a folder of installed skills, and records the commit that each came from."""

import os
import shutil
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import msgspec

from ferrule.core.data import digest
from ferrule.core.errors import SetupError
from ferrule.core.names import suggest
from ferrule.sources.documents import read_bytes, read_document
from ferrule.sources.skills.repository import File, is_generated
from ferrule.system.disk import replace_file

RECORD = ".sources.json"
# The record may have come with a cloned project, and each name in it is a folder that can be deleted.
_Name = Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9][a-z0-9-]*\Z")]


class Origin(msgspec.Struct):
    url: str
    ref: str
    path: str
    """The skill's folder in the repository."""
    commit: str
    sha256: str
    """The checksum of the files as they were installed, which shows whether they have been edited."""


def checksum(files: dict[str, File]) -> str:
    return digest({name: sha256(file.data).hexdigest() for name, file in files.items()})


class InstalledSkills:
    """InstalledSkills is a folder of skills that came from git, with the record of their origins."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.origins: dict[str, Origin] = {}
        record = folder / RECORD
        if record.exists():
            try:
                self.origins = msgspec.convert(read_document(record), dict[_Name, Origin])
            except msgspec.ValidationError as error:
                raise SetupError(f"{record} is damaged: {error}") from None

    def origin(self, name: str) -> Origin:
        if name not in self.origins:
            raise SetupError(f"No skill {name!r} was added to {self.folder}.{suggest(name, self.origins)}")
        return self.origins[name]

    def files(self, name: str) -> dict[str, File]:
        """Return a skill's current files. The content of a symlink is its target path."""
        folder = self.folder / name
        files = {}
        for path in sorted(folder.rglob("*")):
            inner = path.relative_to(folder).as_posix()
            if is_generated(inner):
                continue
            if path.is_symlink():
                files[inner] = File(os.fsencode(os.readlink(path)))
            elif path.is_file():
                files[inner] = File(read_bytes(path), bool(path.stat().st_mode & 0o100))
        return files

    def is_edited(self, name: str) -> bool:
        return (self.folder / name).exists() and checksum(self.files(name)) != self.origin(name).sha256

    def put(self, name: str, files: dict[str, File], origin: Origin) -> None:
        """Install a skill. Its folder is built elsewhere and then moved, so that no host sees half of it."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=".ferrule-", dir=self.folder) as scratch:
                draft = Path(scratch, "new")
                for path, file in files.items():
                    mode = 0o777 if file.is_executable else 0o666
                    replace_file(str(draft / path), file.data, new_mode=mode)
                if os.path.lexists(self.folder / name):
                    (self.folder / name).rename(Path(scratch, "old"))
                draft.rename(self.folder / name)
                _keep_packages(Path(scratch, "old"), self.folder / name)
        except OSError as error:
            raise SetupError(f"{self.folder / name} cannot be written: {error.strerror}.") from None
        self.record(name, origin)

    def remove(self, name: str) -> None:
        folder = self.folder / name
        try:
            if folder.is_symlink():
                folder.unlink()
            elif folder.exists():
                shutil.rmtree(folder)
        except OSError as error:
            raise SetupError(f"{folder} cannot be removed: {error.strerror}.") from None
        self.record(name, None)

    def record(self, name: str, origin: Origin | None) -> None:
        """Save a skill's origin, or forget the skill if the origin is None."""
        if origin:
            self.origins[name] = origin
        else:
            del self.origins[name]
        data = msgspec.json.format(msgspec.json.encode(self.origins, order="deterministic")) + b"\n"
        try:
            if self.origins:
                replace_file(str(self.folder / RECORD), data)
            else:
                (self.folder / RECORD).unlink()
        except OSError as error:
            raise SetupError(f"{self.folder / RECORD} cannot be written: {error.strerror}.") from None


def _keep_packages(old: Path, new: Path) -> None:
    """Move the packages that the user has installed in a skill to its new version."""
    if old.is_symlink():  # What it leads to is not replaced, so that keeps its packages.
        return
    for parent, folders, _ in os.walk(old):
        target = new / Path(parent).relative_to(old) / "node_modules"
        if target.name in folders and target.parent.is_dir():
            folders.remove(target.name)
            Path(parent, target.name).rename(target)
