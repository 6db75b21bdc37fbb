"""This module implements `read_file`."""

import os
import time
from functools import partial
from typing import Annotated

from msgspec import Meta, Struct

from ferrule import Context, Image, Result, SetupError, ToolError, require_extra
from ferrule.builtin.files import invisible, text
from ferrule.builtin.files.encoded import TextFile
from ferrule.builtin.files.pages import START, Pages, Position
from ferrule.builtin.files.seen import Seen, fingerprint_of, set_version_in_script
from ferrule.builtin.files.work import SMALL_BYTES, run_sized
from ferrule.system.cache import SizedCache
from ferrule.system.convert import documents
from ferrule.system.threads import in_thread
from ferrule.workspace import paths
from ferrule.workspace.paths import Place

Positive = Annotated[int, Meta(ge=1)]

MAX_IMAGE_BYTES = 5_000_000
SETTLED_NS = 100_000_000
"""A file changed more recently than this is not cached: its timestamp might miss another change."""
_IMAGE_SIGNATURES = {b"\x89PNG\r\n": "png", b"\xff\xd8\xff": "jpeg", b"GIF87a": "gif", b"GIF89a": "gif"}


class Document(Struct):
    data: bytes
    kind: str


class Loaded(Struct):
    content: Pages | Image
    seen: Seen
    note: str = ""


class Cached(Struct):
    version: tuple[int, ...]
    loaded: Loaded | Document


_cache: SizedCache[Cached] = SizedCache(2 * paths.MAX_BYTES)


async def read_file(
    ctx: Context,
    path: str,
    offset: Positive = 1,
    limit: Positive | None = None,
    column: Positive = 1,
    page: Positive = 1,
    encoding: str | None = None,
) -> Result:
    """Read a text file as numbered lines, a PDF, DOCX, XLSX or PPTX file by pages, or look at an image.

    A script gets the text without line numbers.

    Args:
        path: Relative to the workspace.
        offset: The first line to show, counting from 1.
        limit: The most lines to show. By default 2000, or all in a script.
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
    start = Position(offset, column)
    if isinstance(loaded, Document):
        # A document does not count as read, since overwriting it with text would lose its other content.
        return await in_thread(_read_document, place, loaded, page, start, limit, ctx)
    if isinstance(loaded.content, Image):
        await loaded.seen.save(place, ctx)
        return place.result(loaded.content)
    if ctx.in_script:
        value = loaded.content.lines_from(start, limit)
        is_whole = value == loaded.content.whole_text
        seen = loaded.seen._replace(unread_from=START, is_known_to_script=is_whole)
        await seen.merge(await Seen.load(place, ctx), START).save(place, ctx)
        if is_whole:
            set_version_in_script(place, seen.fingerprint, ctx)
        return place.result(value)
    shown, next_start = loaded.content.page(start, limit or text.PAGE_LINES)
    seen = loaded.seen
    if next_start or start != START:
        seen = seen._replace(unread_from=next_start).merge(await Seen.load(place, ctx), start)
    await seen.save(place, ctx)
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
    key = place, encoding
    version = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    cached = _cache.get(key)
    if cached and cached.version == version:
        return cached.loaded
    loaded = _load(place, encoding)
    _cache.put(key, Cached(version, loaded), status.st_size)
    return loaded


def _load(place: Place, encoding: str | None) -> Loaded | Document:
    data = paths.read(place)
    if image := _image(place, data):
        return Loaded(image, Seen(fingerprint_of(data)))
    if kind := documents.kind_of(data):
        return Document(data, kind)
    file = TextFile.of(place.name, data, encoding)
    return Loaded(Pages(file.utf8), Seen(fingerprint_of(data), None, file.encoding), file.note)


def _read_document(
    place: Place, document: Document, page: int, start: Position, limit: int | None, ctx: Context
) -> Result:
    from ferrule.system.convert.process import ConversionError

    data, kind = document.data, document.kind
    try:
        require_extra(documents.EXTRA, documents.LIBRARIES[kind])
        if not ctx.in_script:
            return place.result(documents.read_pages(data, kind, page, lambda: ctx.cancelled))
        enough_lines = start.line + limit if limit else None
        pages = documents.read_to_end(data, kind, page, lambda: ctx.cancelled, enough_lines)
    except (ConversionError, SetupError) as error:
        # The error may quote the file, so it carries the file's taint.
        return place.result(f"Cannot read {place.name} as {kind.upper()}: {error}", is_error=True)
    return place.result(Pages(pages.encode()).lines_from(start, limit))


def _image(place: Place, data: bytes) -> Image | None:
    """Return the file as an image, or None if it is not one."""
    kind = _image_kind(data)
    if kind is None:
        return None
    if len(data) > MAX_IMAGE_BYTES:
        raise ToolError(f"{place.name} has {len(data):,} bytes, and an image's limit is {MAX_IMAGE_BYTES:,}.")
    return Image(data, f"image/{kind}")


def _image_kind(data: bytes) -> str | None:
    for signature, kind in _IMAGE_SIGNATURES.items():
        if data.startswith(signature):
            return kind
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return "webp"
    return None
