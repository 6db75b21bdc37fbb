"""This module implements `read_file`."""

import os
import time
from functools import lru_cache, partial
from typing import Annotated

from msgspec import Meta, Struct

from ferrule import Context, Image, Result, SetupError, ToolError, require_extra
from ferrule.builtin.files import invisible, text
from ferrule.builtin.files.encoded import TextFile
from ferrule.builtin.files.pages import START, Pages, Position
from ferrule.builtin.files.seen import Seen, fingerprint_of
from ferrule.builtin.files.work import SMALL_BYTES, run_sized
from ferrule.system.convert import documents
from ferrule.system.threads import in_thread
from ferrule.workspace import paths
from ferrule.workspace.paths import Place

Positive = Annotated[int, Meta(ge=1)]

MAX_IMAGE_BYTES = 5_000_000
SETTLED_NS = 100_000_000
"""A file changed more recently than this is not cached: its timestamp might miss another change."""
_IMAGES = {b"\x89PNG\r\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF87a": "gif", b"GIF89a": "gif"}


class Document(Struct):
    data: bytes
    kind: str


class Loaded(Struct):
    content: Pages | Image
    seen: Seen
    note: str = ""


async def read_file(
    ctx: Context,
    path: str,
    offset: Positive = 1,
    limit: Positive = text.PAGE_LINES,
    column: Positive = 1,
    page: Positive = 1,
    encoding: str | None = None,
) -> Result:
    """Read a text file as numbered lines, a PDF, DOCX, XLSX or PPTX file by pages, or look at an image.

    Args:
        path: Relative to the workspace.
        offset: The first line to show, counting from 1.
        limit: The most lines to show.
        column: Where to go on in a very long line.
        page: The first page of a document to show.
        encoding: Such as cp1251, if the detected one is wrong.
    """
    place = paths.locate(path, ctx)
    try:
        loaded = await run_sized(place, partial(_load_or_reuse, place, encoding))
    except ToolError:
        invisible.require_exact_name(place, ctx)
        raise
    if isinstance(loaded, Document):
        # A document does not count as read, since overwriting it with text would lose its other content.
        return await in_thread(_show_document, place, loaded, page, ctx)
    if isinstance(loaded.content, Image):
        await loaded.seen.keep(place, ctx)
        return place.result(loaded.content)
    start = Position(offset, column)
    shown, onward = loaded.content.page(start, limit)
    seen = loaded.seen
    if onward or start != START:
        seen = seen._replace(unread_from=onward).after(await Seen.of(place, ctx), start)
    await seen.keep(place, ctx)
    result = place.result(f"[{loaded.note}]\n{shown}" if loaded.note else shown)
    result.value = loaded.content.whole_text
    return result


def _load_or_reuse(place: Place, encoding: str | None) -> Loaded | Document:
    """Load a file. A large one is cached for its next page, for as long as its metadata is unchanged."""
    try:
        status = os.lstat(place.path)
    except OSError:
        return _load(place, encoding)
    if status.st_size < SMALL_BYTES or time.time_ns() - status.st_ctime_ns < SETTLED_NS:
        return _load(place, encoding)
    version = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return _load_version(place, encoding, version)


@lru_cache(maxsize=2)
def _load_version(place: Place, encoding: str | None, version: tuple[int, ...]) -> Loaded | Document:
    return _load(place, encoding)


def _load(place: Place, encoding: str | None) -> Loaded | Document:
    data = paths.read(place)
    if image := _image(place, data):
        return Loaded(image, Seen(fingerprint_of(data)))
    if kind := documents.kind_of(data):
        return Document(data, kind)
    file = TextFile.of(place.name, data, encoding)
    return Loaded(Pages(file.utf8), Seen(fingerprint_of(data), None, file.encoding), file.note)


def _show_document(place: Place, document: Document, page: int, ctx: Context) -> Result:
    from ferrule.system.convert.process import ConversionError

    try:
        require_extra(documents.EXTRA, documents.LIBRARIES[document.kind])
        return place.result(documents.read_pages(document.data, document.kind, page, lambda: ctx.cancelled))
    except (ConversionError, SetupError) as error:
        # The error may quote the file, so it carries the file's taint marks.
        return place.result(f"Cannot read {place.name} as {document.kind.upper()}: {error}", is_error=True)


def _image(place: Place, data: bytes) -> Image | None:
    kind = next((kind for start, kind in _IMAGES.items() if data.startswith(start)), None)
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        kind = "webp"
    if kind is None:
        return None
    if len(data) > MAX_IMAGE_BYTES:
        raise ToolError(f"{place.name} has {len(data):,} bytes, and an image's limit is {MAX_IMAGE_BYTES:,}.")
    return Image(data, f"image/{kind}")
