"""This module prints to stdout, for a terminal or for a pipe."""

import re
import select
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from ferrule.core.content import Document, Embedded, Link, Part, text_of

_CONTROLS = re.compile(r"[\0-\b\v\f\x0e-\x1f\x7f-\x9f]")


def print_json(data: Any) -> None:
    print_bytes(msgspec.json.format(msgspec.json.encode(data), indent=2) + b"\n")


def print_text(text: str) -> None:
    """Print text. At a terminal, control characters are replaced, since a tool's text may hold escapes."""
    if sys.stdout.isatty():
        text = _CONTROLS.sub("�", text)
    if not text.endswith("\n"):
        text += "\n"
    print_bytes(text.encode(errors="backslashreplace"))


def print_bytes(data: bytes) -> None:
    """Write all the data. With PYTHONUNBUFFERED or a non-blocking pipe, one write may take only a part."""
    stream = sys.stdout.buffer
    rest = memoryview(data)
    while True:
        try:
            written = stream.write(rest)
            rest = rest[written or 0 :]
            stream.flush()
        except BlockingIOError as error:
            written = None
            rest = rest[error.characters_written :]
        if written is None:
            select.select([], [stream], [])
        elif not rest:
            return


def print_part(part: Part, stem: str) -> None:
    """Print a part of a result. Binary content is saved in the current folder, and its path is printed."""
    text = text_of(part)
    if text is not None:
        print_text(text)
    elif isinstance(part, Link):
        print_text(part.uri)
    else:
        content: Any = part.resource if isinstance(part, Embedded) else part
        data = content.blob if isinstance(content, Document) else content.data
        print_text(_save(data, content.mime_type, stem))


def _save(data: bytes | None, mime_type: str | None, stem: str) -> str:
    from mimetypes import guess_extension
    from tempfile import NamedTemporaryFile

    suffix = guess_extension(mime_type or "") or ".bin"
    with NamedTemporaryFile(prefix=f"{stem}-", suffix=suffix, dir=".", delete=False) as file:
        file.write(data or b"")
    return file.name


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table that fits the terminal, or aligned lines for a pipe. The first column is never cut."""
    cells = [[_CONTROLS.sub("�", " ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(len(row[column]) for row in (headings, *cells)) for column in range(len(headings))]
    if not sys.stdout.isatty():
        widths = [min(width, 60) for width in widths]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (headings, *cells)]
        print_text("\n".join(lines))
        return
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(headings[0], style="bold cyan", min_width=min(widths[0], 64), overflow="fold")]
    columns += [Column(heading, overflow="fold") for heading in headings[1:]]
    table = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for row in cells:
        table.add_row(*map(Text, row))
    Console().print(table)


def summary(description: str) -> str:
    """Return the first paragraph, cut to a length that suits a table."""
    text = " ".join(description.strip().partition("\n\n")[0].split())
    return text if len(text) <= 160 else f"{text[:159]}…"
