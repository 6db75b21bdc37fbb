"""This module is the one path policy, for every tool that touches the workspace.

A tool gives `may_read` or `may_write` as its permission, and then uses `read` or `write`.
"""

import os
import stat
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ferrule.core.context import Context
from ferrule.core.errors import Refused, ToolError
from ferrule.core.result import Result
from ferrule.core.skill import Skill
from ferrule.core.subject import Subject
from ferrule.core.verdict import Verdict, allow, ask, deny
from ferrule.system.disk import replace_file
from ferrule.workspace import provenance
from ferrule.workspace.access import Access, on_every_path
from ferrule.workspace.scan import HardLinks
from ferrule.workspace.sensitive import is_git_copy, is_secret, protected

MAX_BYTES = 50_000_000
MAX_PATH = 4096
# A link or a FIFO that took a file's place after it was checked must not be followed or waited for.
READ_FLAGS = os.O_RDONLY | sum(getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))
_STRICTEST_FIRST = ("deny", "ask", "allow")
_written: dict[str, int] = {}
"""This holds, by path, the hash of what `write` last wrote in this process."""

Arguments = dict[str, Any]


def new_skill(name: str, description: str) -> Skill:
    """Return a skill that works on the workspace. Such skills share one lock, and the rules on file tools."""
    file_tools = ("read_file", "write_file", "edit_file")
    return Skill(name, description, lock="workspace", needs_token=True, follows_rules_of=file_tools)


def strictest(*verdicts: Verdict) -> Verdict:
    """Return the first of the strictest verdicts, with the risks of them all."""
    first = min(verdicts, key=_leniency)
    return replace(first, risks=frozenset().union(*(verdict.risks for verdict in verdicts)))


def _leniency(verdict: Verdict) -> tuple[int, bool]:
    return _STRICTEST_FIRST.index(verdict.effect), not verdict.every_time


class Place(Struct, frozen=True):
    """A Place is a path inside the workspace."""

    path: str
    """This is the absolute path, with links resolved."""
    names: tuple[str, ...]
    """These are relative to the root: first with links resolved, and then as written if that differs."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def untrusted(self) -> bool:
        return provenance.is_untrusted(self.path)

    def result(self, *content: Any, is_error: bool = False) -> Result:
        """Return a result that shows something of this file. It is private, and has the file's taint."""
        return Result(*content, is_error=is_error, untrusted=self.untrusted, private=True, origin=self.name)


def locate(path: str, ctx: Context) -> Place:
    """Return the place of a path. Raise `Refused` if it leaves the root once its links are resolved."""
    if "\0" in path or len(path) > MAX_PATH:
        raise Refused(f"a path has at most {MAX_PATH} characters, and no NUL")
    if place := _locate_without_links(path, str(ctx.root)):
        return place
    subject = Subject.path(path, ctx.root)
    if os.path.isabs(subject.text):
        raise Refused(f"{path} is outside the workspace, {ctx.root}")
    names = dict.fromkeys(name for name in (subject.text, *subject.aliases) if not os.path.isabs(name))
    return Place(os.path.normpath(os.path.join(ctx.root, subject.text)), tuple(names))


def locate_folder(path: str, ctx: Context) -> Place:
    place = locate(path, ctx)
    if not os.path.isdir(place.path):
        raise ToolError(f"There is no folder {place.name}.")
    return place


def _locate_without_links(path: str, root: str) -> Place | None:
    """Return the place of a path that leads straight down from the root, or None for any other path.

    Most paths do, and resolving one in full costs more than reading its file.
    """
    if os.name != "posix" or path.startswith("~") or root == "/":
        return None
    name = path.removeprefix(f"{root}/")
    reached = root
    for part in name.split("/"):
        reached += f"/{part}"
        if part in ("", ".", "..") or os.path.islink(reached):
            return None
    return Place(reached, (name,))


def may_read(path: str, ctx: Context) -> Verdict:
    """Return the verdict on reading a path."""
    verdict = _verdict_on_reading(locate(path, ctx), Access.of(ctx))
    general_verdicts = on_every_path(ctx, writes=False)
    return strictest(*general_verdicts, verdict) if general_verdicts else verdict


def may_write(path: str, ctx: Context) -> Verdict:
    """Return the verdict on creating or changing a path."""
    place = locate(path, ctx)
    access = Access.of(ctx)
    verdicts = on_every_path(ctx, writes=True)
    # A file that cannot be read cannot be changed, since an edit's error would show its text.
    verdicts.append(access.by_rule(access.writing + access.reading, *place.names))
    if os.path.lexists(place.path) or access.is_state(place.name):
        verdicts.append(_verdict_on_reading(place, access))
    for name in place.names:
        if protected(name) or ".git" in name.lower().split("/") or is_secret(name, ctx.root):
            verdicts.append(ask(f"{name} configures programs that run later", risks=["configuration"]))
    verdicts.append(allow() if ctx.mode == "accept_edits" else ask(f"it changes {place.name}"))
    return strictest(*verdicts)


def _verdict_on_reading(place: Place, access: Access) -> Verdict:
    if is_git_copy(place.name):
        return deny(f"{place.name} may be git's copy of a secret or denied file")
    verdict = access.to_read(*place.names)
    if verdict.effect != "allow":
        return verdict
    hidden = HardLinks(access).hidden_name(place.name)
    if not hidden:
        return verdict
    verdict = access.to_read(hidden)
    return replace(verdict, reason=f"{place.name} is a hard link to {hidden}, and {verdict.reason}")


def read(place: Place) -> bytes:
    """Return all the bytes of a regular file, or raise `ToolError`."""
    try:
        status = os.lstat(place.path)
        if stat.S_ISDIR(status.st_mode):
            raise ToolError(f"{place.name} is a folder.")
        if not stat.S_ISREG(status.st_mode):
            raise ToolError(f"{place.name} is a FIFO, socket, device or loop of links, not a regular file.")
        if status.st_size > MAX_BYTES:
            raise ToolError(f"{place.name} has {status.st_size:,} bytes, and the limit is {MAX_BYTES:,}.")
        with open(os.open(place.path, READ_FLAGS), "rb", buffering=0) as file:
            return file.read()
    except OSError as error:
        raise ToolError(f"Cannot read {place.name}: {error.strerror}.") from None


def write(place: Place, data: bytes, ctx: Context, is_edit: bool = False, is_shown: bool = False) -> None:
    """Replace or create a file in one step, keeping its mode and owner, or raise `ToolError`.

    `is_edit` says that the data holds some of the old text, which therefore keeps its taint.
    `is_shown` says that a prompt shows the whole change, so a change that a person approves is untainted.
    """
    is_writable = os.path.isfile(place.path) and os.access(place.path, os.W_OK)
    if os.path.islink(place.path) or (os.path.exists(place.path) and not is_writable):
        raise ToolError(f"Cannot write {place.name}: it is read-only, or not a regular file.")
    if ctx.tainted and not (is_shown and ctx.reviewed):
        provenance.taint_changed_file(place.path, data)
    _written[place.path] = hash(data)
    try:
        replace_file(place.path, data)
    except (FileExistsError, NotADirectoryError):
        raise ToolError(f"Cannot write {place.name}: one of its folders is a file.") from None
    except OSError as error:
        raise ToolError(f"Cannot write {place.name}: {error.strerror}.") from None
    if not (is_edit or ctx.tainted):
        provenance.clear(place.path)


def is_as_written(path: str) -> bool:
    """Return whether a file holds exactly what `write` last put in it, in this process."""
    with suppress(ToolError):
        return path in _written and _written[path] == hash(read(Place(path, (path,))))
    return False
