"""Turn rows of cells into a table, by working out which rows are the header and which are data."""

import math
import re
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any, Self

import polars as pl
from msgspec import Struct

from ferrule import ToolError

MAX_COLUMNS = 500
MAX_CELLS = 10_000_000
_SAMPLE_ROWS = 200
# Years can name columns, so they do not count as figures.
_FIGURE = re.compile(r"(?!(19|20)\d\d(\.0)?$)\W{0,3}\d[\d.,' ]*\W{0,3}")
_DATE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}\b")
# Polars treats a name like this as a column selector.
_SELECTOR = re.compile(r"\*|\^.*\$")

Row = list[Any]


class Reading(Struct, kw_only=True):
    """A Reading holds the caller's options for reading a table. `visualise` describes each field."""

    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
    header_rows: list[int] | None = None
    drop_rows: Sequence[int] = ()
    decimal: str | None = None
    day_first: bool | None = None
    labels: Sequence[str] = ()


class Table(Struct):
    columns: list[pl.Series]
    """Each column holds text, or numbers if the file stored them as numbers."""
    row_numbers: pl.Series
    """These give each row's position in the file, counting from 1."""
    notes: list[str] = []

    @classmethod
    def of(cls, names: Sequence[str], rows: dict[int, Row], reading: Reading) -> Self:
        dropped = set(reading.drop_rows)
        kept = {number: row for number, row in rows.items() if number not in dropped}
        if not kept or not names:
            raise ToolError("The table has no rows.")
        cells = ([row[position] for row in kept.values()] for position in range(len(names)))
        table = cls(list(map(_series, _unique(names), cells)), pl.Series(list(kept)))
        if len(kept) < len(rows):
            table.notes.append(f"Left out {len(rows) - len(kept):,} of the rows, as asked.")
        return table


def from_rows(cells: list[Row], reading: Reading) -> Table:
    require_size(len(cells), max(map(len, cells), default=0))
    rows = {number: row for number, row in enumerate(cells, 1) if any(map(_text, row))}
    if not rows:
        raise ToolError("The table has no rows.")
    header_rows = _find_header(rows) if reading.header_rows is None else sorted(reading.header_rows)
    if missing := [number for number in header_rows if number not in rows]:
        raise ToolError(f"Row {missing[0]} is empty or absent, so it is not a header.")
    headers = [rows.pop(number) for number in header_rows]
    width = max(map(len, headers or rows.values()))
    remarks = [rows.pop(number) for number in _remarks(rows, max(header_rows, default=0), width)]
    rows = {number: row for number, row in rows.items() if row not in headers}
    for number, row in rows.items():
        if len(row) > width and _filled(row[width:]) and number not in reading.drop_rows:
            raise ToolError(
                f"Row {number} has {len(row)} cells, but the header has {width}: {row[:10]}. "
                "Put quotes round a value that holds the separator, or pass separator or header_rows."
            )
        row += [""] * (width - len(row))
    names = _joined(headers, width)
    if reading.header_rows is None and rows:
        _require_one_header(header_rows[0], names, rows)
    table = Table.of(names, rows, reading)
    if remarks:
        texts = (" ".join(map(_text, row)).strip() for row in remarks)
        table.notes.append(f"Left out as titles or remarks: {quoted(texts)}.")
    return table


def _find_header(rows: dict[int, Row]) -> list[int]:
    """Return the first full row, if all above it are titles: lone cells, comments, or set off by a gap."""
    sample = list(rows)[:_SAMPLE_ROWS]
    # An index column, as pandas saves it, has no name.
    full = max(sample, key=lambda number: _filled(rows[number][1:]))
    above = [number for number in sample if number < full]
    gap = max((number for number in above if number + 1 not in rows), default=0)
    for number in above:
        if number > gap and _filled(rows[number]) > 1 and not _text(rows[number][0]).startswith("#"):
            return [number]
    return [full]


def _require_one_header(number: int, names: list[str], rows: dict[int, Row]) -> None:
    """Refuse a header that could be data, a title, or the first of two."""
    below, first_row = next(iter(rows.items()))
    used = [name for position, name in enumerate(names) if position == 0 or _text(first_row[position])]
    is_only_unlabelled = not _text(first_row[0]) and all(_text(row[0]) for row in list(rows.values())[1:])
    if _DATE.match(names[0]) or any(map(_FIGURE.fullmatch, names)):
        doubt = "has figures where names would be"
    elif not all(used[1:]) or len(set(used)) < len(used):
        doubt = "does not give each column a name of its own"
    elif is_only_unlabelled and len(rows) > 1:
        doubt = "is followed by the only row that has no label"
    else:
        return
    raise ToolError(
        f"Row {number} {doubt}: {quoted(names)}. Row {below} is {quoted(map(_text, first_row))}. Say where "
        f"the header is, with header_rows: [{number}], [{below}], [{number}, {below}], or [] for none."
    )


def _remarks(rows: dict[int, Row], header: int, width: int) -> list[int]:
    """Return the rows above the header, and the lone cells that stand apart below the table."""
    closing = list(takewhile(lambda number: width > 1 and _filled(rows[number]) == 1, reversed(rows)))
    gaps = [number for number in closing if number - 1 not in rows and number - 1 > header]
    first_remark = min(gaps, default=math.inf)
    return [number for number in rows if not header < number < first_remark]


def _joined(headers: list[Row], width: int) -> list[str]:
    """Return the columns' names. In any header row but the last, a name spans the blank cells after it."""
    names, carried = [], [""] * len(headers)
    for position in range(width):
        for level, row in enumerate(headers):
            cell = _text(row[position]) if position < len(row) else ""
            if cell or level == len(headers) - 1:
                carried[level] = cell
        names.append(" ".join(filter(None, carried)))
    return names


def _text(cell: Any) -> str:
    if isinstance(cell, float):
        return f"{cell:.15g}"
    return "" if cell is None else str(cell).strip()


def _filled(row: Row) -> int:
    return sum(bool(_text(cell)) for cell in row)


def _series(name: str, cells: list[Any]) -> pl.Series:
    types = {type(cell) for cell in cells if cell is not None and cell != ""}
    if float in types and types <= {int, float}:
        return pl.Series(name, [None if cell == "" else cell for cell in cells], pl.Float64, strict=False)
    return pl.Series(name, list(map(_text, cells)) if types - {str} else cells, pl.String)


def _unique(names: Sequence[str]) -> list[str]:
    taken: dict[str, None] = {}
    for number, written in enumerate(names, 1):
        name = " ".join(printable(written).split()) or f"column {number}"
        while name in taken or _SELECTOR.fullmatch(name):
            name = f"{name} ({number})"
        taken[name] = None
    return list(taken)


def require_size(rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise ToolError(
            f"The table is too large. The limits are {MAX_COLUMNS} columns and {MAX_CELLS:,} cells."
        )


def quoted(labels: Iterable[str]) -> str:
    """Return the labels of rows, for a note that names them."""
    distinct = list(dict.fromkeys(labels))
    shown = ", ".join(repr(label[:40]) for label in distinct[:10])
    return f"{shown} and {len(distinct) - 10:,} more" if len(distinct) > 10 else shown


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
