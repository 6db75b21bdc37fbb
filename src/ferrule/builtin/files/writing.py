"""This module implements `write_file` and `edit_file`."""

import os
from codecs import BOM_UTF8
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta

from ferrule import Context, Result, ToolError
from ferrule.builtin.files import invisible, text
from ferrule.builtin.files.encoded import TextFile
from ferrule.builtin.files.pages import START
from ferrule.builtin.files.seen import Seen, fingerprint_of, set_version_in_script, version_in_script
from ferrule.builtin.files.work import locked, run_sized
from ferrule.system.convert import documents
from ferrule.workspace import paths
from ferrule.workspace.paths import Arguments, Place


async def write_file(ctx: Context, path: str, content: str, encoding: Literal["utf-8"] | None = None) -> str:
    """Create a file, with its folders, or replace one that you have read. To change a part, use edit_file.

    Args:
        path: Relative to the workspace.
        content: The whole text of the file.
        encoding: Convert the file. Left out, it keeps its own.
    """
    if path.endswith("/"):
        raise ToolError(f"{path} names a folder. To make one, write a file in it.")
    place = paths.locate(path, ctx)

    def write(known: Seen | None) -> tuple[Seen, int]:
        old = _replaceable(place, known, ctx)
        if "\ufffd" in content and old.has_stray_bytes:
            raise ToolError(
                f"{place.name} has bytes that are not {old.encoding.upper()}, shown as \ufffd, and this "
                "would lose them. Use edit_file on the text around them."
            )
        new = text.in_style_of(old.utf8, content)
        if encoding is None:
            new = old.encode(new)
        elif encoding != old.encoding:
            new = new.removeprefix(BOM_UTF8)
        paths.write(place, new, ctx, is_shown=_was_shown(place, old, content.encode(), ctx))
        seen = Seen(fingerprint_of(new), None, encoding or old.encoding)
        if ctx.in_script:  # The model has not read what a script computes.
            seen = seen._replace(unread_from=START, is_known_to_script=True)
            set_version_in_script(place, seen.fingerprint, ctx)
        return seen, len(new)

    async with locked(place):
        seen, size = await run_sized(place, partial(write, await Seen.load(place, ctx)))
        await seen.save(place, ctx)
    return f"Wrote {size:,} bytes to {place.name}{_in_encoding(seen)}."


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

    def edit(known: Seen | None) -> tuple[Seen, int]:
        invisible.require_exact_name(place, ctx)
        old = TextFile.of(place.name, _read_text(place), known.encoding if known else None)
        # A one-shot call cannot have read the file first, but old_string shows that it knows what it
        # replaces.
        if known or not ctx.is_one_shot:
            _require_known(place, old.raw, known)
        if old.encoding != "utf-8" and old.has_stray_bytes:
            raise ToolError(f"{place.name} has bytes that {old.encoding} would not write back as they are.")
        edited, count = text.replace(old.utf8, old_string, new_string, replace_all)
        new = old.encode(edited)
        paths.write(place, new, ctx, is_edit=True, is_shown=_was_shown(place, old, edited, ctx))
        removed_lines = count * (old_string.count("\n") - new_string.count("\n"))
        if known is None:
            return Seen(fingerprint_of(new), None, old.encoding), count
        unread_from = known.unread_after_edit(removed_lines)
        return Seen(fingerprint_of(new), unread_from, old.encoding, known.is_known_to_script), count

    async with locked(place):
        known = await Seen.load(place, ctx)
        try:
            seen, count = await run_sized(place, partial(edit, known))
        except ToolError as error:
            return place.result(str(error), is_error=True)
        await seen.save(place, ctx)
        if known and version_in_script(place, ctx) == known.fingerprint:
            set_version_in_script(place, seen.fingerprint, ctx)
    replacements = "1 replacement" if count == 1 else f"{count:,} replacements"
    return Result(f"Edited {place.name}{_in_encoding(seen)}: {replacements}.")


def describe_write(arguments: Arguments, ctx: Context) -> str:
    place = paths.locate(arguments["path"], ctx)
    old = b""
    with suppress(ToolError):
        old = TextFile.of(place.name, paths.read(place)).utf8
    changes = text.diff(text.lines_of(old), text.lines_of(arguments["content"].encode()))
    action = "replacing" if os.path.lexists(place.path) else "creating"
    return f"{action} {place.name}:\n{changes}\n"


def describe_edit(arguments: Arguments, ctx: Context) -> str:
    place = paths.locate(arguments["path"], ctx)
    old_string = arguments["old_string"]
    new_string = arguments["new_string"]
    try:
        old = TextFile.of(place.name, paths.read(place)).utf8
        new, _ = text.replace(old, old_string, new_string, arguments["replace_all"])
    except ToolError:
        old, new = old_string.encode(), new_string.encode()
    where = " at every occurrence" if arguments["replace_all"] else ""
    return f"editing {place.name}{where}:\n{text.diff(text.lines_of(old), text.lines_of(new))}\n"


def _was_shown(place: Place, old: TextFile, new: bytes, ctx: Context) -> bool:
    """Return whether a person approved a prompt that showed the whole change."""
    # A prompt detects the encoding, so it showed other text if the file was read in a named one.
    if not ctx.approved or TextFile.of(place.name, old.raw).utf8 != old.utf8:
        return False
    lines = text.diff_lines(text.lines_of(old.utf8), text.lines_of(new))
    return len(lines) <= text.MAX_DIFF_LINES and not invisible.named("".join(lines))


def _replaceable(place: Place, known: Seen | None, ctx: Context) -> TextFile:
    """Return a file's current content. Raise `ToolError` unless the conversation has read all of it."""
    raw = _read_text(place) if os.path.lexists(place.path) else b""
    if not raw:
        return TextFile(place.name, raw, raw, "utf-8")
    if known is None and ctx.is_one_shot:
        raise ToolError(f"{place.name} exists, and one call cannot have read it. Use edit_file.")
    known = _require_known(place, raw, known)
    if ctx.in_script:
        if version_in_script(place, ctx) not in (None, known.fingerprint):
            raise ToolError(f"{place.name} has changed since this script read it. Read it again.")
        if known.unread_from and not known.is_known_to_script:
            raise ToolError(f"Read all of {place.name}, with no offset or limit, before you replace it.")
    elif known.unread_from:
        raise ToolError(
            f"This would replace text of {place.name} that you have not read. "
            f"Read on at {known.unread_from}, or use edit_file."
        )
    return TextFile.of(place.name, raw, known.encoding)


def _read_text(place: Place) -> bytes:
    data = paths.read(place)
    if kind := documents.kind_of(data):
        raise ToolError(f"{place.name} is a {kind.upper()} file, which can be read but not changed as text.")
    return data


def _require_known(place: Place, data: bytes, known: Seen | None) -> Seen:
    if known is None:
        raise ToolError(f"Read {place.name} with read_file before you change it.")
    if known.fingerprint != fingerprint_of(data):
        raise ToolError(f"{place.name} has changed since you read it. Read it again.")
    return known


def _in_encoding(seen: Seen) -> str:
    return "" if seen.encoding == "utf-8" else f", in {seen.encoding}"
