"""The tools that read and change one file."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Annotated, TypeVar

from msgspec import Meta

from ferrule import Context, Image, Result, ToolError
from ferrule.builtin.files import text
from ferrule.builtin.files.seen import Seen
from ferrule.workspace import paths
from ferrule.workspace.paths import Arguments, Place

T = TypeVar("T")
Positive = Annotated[int, Meta(ge=1)]

MAX_IMAGE_BYTES = 5_000_000
SMALL_BYTES = 200_000
LOCK_SECONDS = 10
_IMAGES = {b"\x89PNG\r\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF87a": "gif", b"GIF89a": "gif"}
_changing = threading.Lock()


async def read_file(
    ctx: Context, path: str, offset: Positive = 1, limit: Positive = text.PAGE_LINES
) -> Result:
    """Read a text file as numbered lines, or look at a PNG, JPEG, GIF or WebP image.

    Args:
        path: Relative to the workspace.
        offset: The first line to show, counting from 1.
        limit: The most lines to show.
    """
    place = paths.locate(path, ctx)

    def look() -> tuple[str | Image, int | None, str]:
        data = paths.read(place)
        if image := _image(place, data):
            return image, None, _fingerprint(data)
        return *text.page(_as_text(place, data), offset, limit), _fingerprint(data)

    content, onward, fingerprint = await _run(place, look)
    seen = Seen(fingerprint, onward)
    if isinstance(content, str) and (onward or offset > 1):
        seen = seen.after(await Seen.of(place, ctx), offset)
    await seen.keep(place, ctx)
    return place.result(content)


async def write_file(ctx: Context, path: str, content: str) -> str:
    """Create a file, with its folders, or replace one that you have read. To change a part, use edit_file.

    Args:
        path: Relative to the workspace.
        content: The whole text of the file.
    """
    if path.endswith("/"):
        raise ToolError(f"{path} names a folder. To make one, write a file in it.")
    place = paths.locate(path, ctx)

    def write(known: Seen | None) -> bytes:
        old = paths.read(place) if os.path.lexists(place.path) else b""
        new = text.in_style_of(old, content)
        if old and ctx.is_one_shot and known is None:
            raise ToolError(f"{place.name} exists, and one call cannot have read it. Use edit_file.")
        if old:
            _check_known(place, old, known)
        if old and known and known.unread_from:
            raise ToolError(
                f"This would replace lines of {place.name} that you have not read. "
                f"Read on at offset {known.unread_from}, or use edit_file."
            )
        if text.would_garble(old, content):
            raise ToolError(
                f"{place.name} has bytes that are not UTF-8, shown as \ufffd, and this would lose them. "
                "Use edit_file on the text around them."
            )
        paths.write(place, new, ctx)
        return new

    async with _locked(place):
        new = await _run(place, partial(write, await Seen.of(place, ctx)))
        await Seen(_fingerprint(new)).keep(place, ctx)
    return f"Wrote {len(new):,} bytes to {place.name}."


async def edit_file(
    ctx: Context,
    path: str,
    old_string: Annotated[str, Meta(min_length=1)],
    new_string: str,
    replace_all: bool = False,
) -> Result:
    """Replace exact text in a file that you have read.

    Args:
        path: Relative to the workspace.
        old_string: The text as the file has it, without line numbers, and enough of it to be unique.
        new_string: The text to put in its place.
        replace_all: Replace every occurrence.
    """
    place = paths.locate(path, ctx)

    def edit(known: Seen | None) -> tuple[str, int]:
        old = _as_text(place, paths.read(place))
        # One call cannot have read the file. Quoting old_string shows that it knows what it replaces.
        if known or not ctx.is_one_shot:
            _check_known(place, old, known)
        new, count = text.replace(old, old_string, new_string, replace_all)
        paths.write(place, new, ctx, is_edit=True)
        return _fingerprint(new), count

    async with _locked(place):
        known = await Seen.of(place, ctx)
        try:
            fingerprint, count = await _run(place, partial(edit, known))
        except ToolError as error:
            return place.result(str(error), is_error=True)
        await Seen(fingerprint, known.unread_from if known else None).keep(place, ctx)
    return Result(f"Edited {place.name}: {count:,} replacement{'s' * (count > 1)}.")


def describe_write(arguments: Arguments, ctx: Context) -> str:
    place = paths.locate(arguments["path"], ctx)
    old = b""
    with suppress(ToolError):
        old = paths.read(place)
    changes = text.diff(text.lines_of(old), text.lines_of(arguments["content"].encode()))
    return f"{'replacing' if os.path.lexists(place.path) else 'creating'} {place.name}:\n{changes}\n"


def describe_edit(arguments: Arguments, ctx: Context) -> str:
    place = paths.locate(arguments["path"], ctx)
    strings = arguments["old_string"], arguments["new_string"]
    try:
        old = paths.read(place)
        new, _ = text.replace(old, *strings, arguments["replace_all"])
    except ToolError:
        old, new = (each.encode() for each in strings)
    where = " at every occurrence" * arguments["replace_all"]
    return f"editing {place.name}{where}:\n{text.diff(text.lines_of(old), text.lines_of(new))}\n"


def _fingerprint(data: bytes) -> str:
    import hashlib

    return hashlib.sha256(data).hexdigest()


def _check_known(place: Place, data: bytes, known: Seen | None) -> None:
    if known is None:
        raise ToolError(f"Read {place.name} with read_file before you change it.")
    if known.fingerprint != _fingerprint(data):
        raise ToolError(f"{place.name} has changed since you read it. Read it again.")


def _as_text(place: Place, data: bytes) -> bytes:
    if text.is_binary(data):
        raise ToolError(f"{place.name} is not UTF-8 text: its {len(data):,} bytes are binary, or UTF-16.")
    return data


def _image(place: Place, data: bytes) -> Image | None:
    kind = next((kind for start, kind in _IMAGES.items() if data.startswith(start)), None)
    kind = "webp" if data.startswith(b"RIFF") and data[8:12] == b"WEBP" else kind
    if kind and len(data) > MAX_IMAGE_BYTES:
        raise ToolError(f"{place.name} has {len(data):,} bytes, and an image's limit is {MAX_IMAGE_BYTES:,}.")
    return Image(data, f"image/{kind}") if kind else None


async def _run(place: Place, work: Callable[[], T]) -> T:
    """Going to a thread and back takes longer than the work on a small file."""
    try:
        is_small = os.lstat(place.path).st_size < SMALL_BYTES
    except OSError:
        is_small = False
    return work() if is_small else await asyncio.to_thread(work)


@asynccontextmanager
async def _locked(place: Place) -> AsyncIterator[None]:
    """Keep every other call and process out, from a file's check until its new fingerprint is stored."""
    for _ in range(LOCK_SECONDS * 100):
        with ExitStack() as stack:
            if _lock(os.path.dirname(place.path), stack):
                yield
                return
        await asyncio.sleep(0.01)
    raise ToolError(f"Another process holds a lock on the folder of {place.name}.")


def _lock(folder: str, stack: ExitStack) -> bool:
    """The file itself is about to be replaced, so its folder holds the lock."""
    if sys.platform == "win32":
        return _changing.acquire(blocking=False) and bool(stack.callback(_changing.release))
    import fcntl

    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # A folder that is yet to be made, or a file system without locks, has nothing to wait for.
        return not isinstance(error, BlockingIOError)
    return True
