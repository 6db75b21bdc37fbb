"""Files and rows as a table: finding the header and the data among whatever else people save."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from io import StringIO
from itertools import islice
from typing import Any

import polars as pl
from bs4.dammit import UnicodeDammit
from msgspec import Struct
from msgspec.structs import replace

from ferrule import ToolError

MAX_COLUMNS = 500
MAX_CELLS = 10_000_000
_SAMPLE_ROWS = 200
# Years can name columns, so they do not count.
_FIGURE = re.compile(r"(?!(19|20)\d\d$)\W{0,3}\d[\d.,' ]*\W{0,3}")
_DECIMAL_COMMAS_ALONE = re.compile(r"[^,\n]+\n(\s*-?\d++(,\d+)?)++\s*")
_DATE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}\b")
# Polars takes such a name for a choice of columns.
_SELECTOR = re.compile(r"\*|\^.*\$")
_ROW_KEY = re.compile(r"\d+|\d{4}-\d\d-\d\d.*")

Rows = list[list[str]]


class Table(Struct):
    columns: list[pl.Series]
    """Text, or numbers where JSON had them."""
    delimiter: str = ""
    notes: list[str] = []


def quoted(labels: Iterable[str]) -> str:
    """The labels of rows, for a note that names them."""
    distinct = list(dict.fromkeys(labels))
    shown = ", ".join(repr(each[:40]) for each in distinct[:10])
    return f"{shown} and {len(distinct) - 10:,} more" if len(distinct) > 10 else shown


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)


def read_table(name: str, data: bytes) -> Table:
    # Libraries that guess among all encodings take a short table's £ for Ł, and its ø for ų.
    text = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    if "\0" in text:
        raise ToolError("The file is not CSV, TSV or JSON text. Save a spreadsheet as CSV in UTF-8.")
    try:
        if name.lower().endswith((".json", ".jsonl", ".ndjson")):
            return from_json(_parse_json(text))
        return _from_csv(text)
    except (csv.Error, json.JSONDecodeError, RecursionError) as error:
        raise ToolError(f"The file cannot be read: {error}.") from None


def from_json(data: Any) -> Table:
    """Records, rows under a header, columns by name, values by label, or one of those in a wrapper."""
    if isinstance(data, dict):
        lists = {key: value for key, value in data.items() if isinstance(value, list) and value}
        tables = [key for key, value in lists.items() if isinstance(value[0], dict | list)]
        if isinstance(data.get("columns"), list) and isinstance(data.get("data"), list):
            table = from_json([data["columns"], *data["data"]])
            return _indexed(table, data.get("index"))
        if len(tables) > 1:
            raise ToolError(f"The JSON holds several tables: {', '.join(tables[:10])}. Give just one.")
        if tables:
            return from_json(data[tables[0]])
        if len({len(each) for each in lists.values()}) > 1:
            raise ToolError("The JSON's lists differ in length, so they are not the columns of one table.")
        if lists:
            return _table(list(lists), list(lists.values()))
        if _are_columns(list(data.values())):
            keys = list(dict.fromkeys(key for column in data.values() for key in column))
            _require_size(len(keys), len(data))
            columns = [[each.get(key) for key in keys] for each in data.values()]
            return _indexed(_table(list(data), columns), keys)
        return from_json([{"name": key} | _record(value) for key, value in data.items()])
    if not isinstance(data, list):
        raise ToolError("The JSON is a single value, not a table.")
    if data and all(isinstance(each, list) for each in data):
        return _from_rows([["" if cell is None else str(cell) for cell in row] for row in data], "")
    records = [_record(each) for each in data]
    names = list(dict.fromkeys(name for record in records for name in record))
    _require_size(len(records), len(names))
    return _table(names, [[record.get(name) for record in records] for name in names])


def _are_columns(objects: list[Any]) -> bool:
    """Whether objects are columns with a key for each row, as pandas saves them, and not records."""
    if not objects or not all(isinstance(each, dict) for each in objects):
        return False
    if any(isinstance(cell, dict) for each in objects for cell in each.values()):
        return False
    keys = {key for each in objects for key in each}
    are_years = all(re.fullmatch(r"(19|20)\d\d", key) for key in keys)
    if all(map(_ROW_KEY.fullmatch, keys)) and not are_years:
        return True
    # Records that hold both text and numbers each hold both. Columns hold one or the other.
    holds_text = [{isinstance(cell, str) for cell in each.values() if cell is not None} for each in objects]
    return {True} in holds_text and {False} in holds_text and {True, False} not in holds_text


def _indexed(table: Table, index: Any) -> Table:
    """With the labels that pandas saves apart from the columns. It writes dates as milliseconds."""
    if not isinstance(index, list) or len(index) != len(table.columns[0]):
        return table
    name = "date" if all(re.fullmatch(r"\d{12,13}", str(each)) for each in index) else "index"
    name = _unique([*(each.name for each in table.columns), name])[-1]
    return replace(table, columns=[_series(name, index), *table.columns])


def _parse_json(text: str) -> Any:
    is_json_lines = re.match(r"\s*\{[^\n]*\}\s*\n\s*\{", text)
    if is_json_lines:
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    return json.loads(text)


def _record(value: Any, name: str = "") -> dict[str, Any]:
    """An object's fields, with nested ones as `outer.inner`."""
    if not isinstance(value, dict):
        return {name or "value": value}
    fields: dict[str, Any] = {}
    for key, each in value.items():
        path = f"{name}.{key}" if name else key
        fields.update(_record(each, path) if isinstance(each, dict) else {path: each})
    return fields


def _from_csv(text: str) -> Table:
    if declared := re.match(r'"?sep=(.)"?\r?\n', text):
        delimiter, text = declared[1], text[declared.end() :]
    else:
        # A comma comes last, since it may be a decimal mark between the real delimiters.
        delimiter = max("\t;|,", key=lambda each: _regularity(text[:200_000], each))
    if not _regularity(text[:200_000], delimiter) or _DECIMAL_COMMAS_ALONE.fullmatch(text):
        delimiter = "\0"  # One column.
    # A quote that is never closed would swallow the rest of the file, and with it these blank lines.
    rows = [row for row in _split(f"{text}\n\n", delimiter)]  # noqa: C416 - list() would stall other calls.
    if rows[-1]:
        raise ToolError(f"A quote is never closed, at {rows[-1][-1][:40]!r}.")
    return _from_rows(rows, delimiter)


def _split(text: str, delimiter: str) -> Iterator[list[str]]:
    return csv.reader(StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)


def _regularity(text: str, delimiter: str) -> int:
    """How many of the first rows a delimiter splits alike, if most of them have it at all."""
    try:
        widths = [len(row) for row in islice(_split(text, delimiter), _SAMPLE_ROWS) if row]
    except csv.Error:
        return 0
    split = Counter(width for width in widths if width > 1)
    return max(split.values()) if split.total() * 3 > len(widths) else 0


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _from_rows(rows: Rows, delimiter: str) -> Table:
    notes = []
    start = _header_position(rows)
    header, body = rows[start], rows[start + 1 :]
    footer: Rows = []
    while body and _is_footer(body, len(header)):
        footer.append(body.pop())
    if _is_data(header):
        header, body = [""] * len(header), [header, *body]
        notes.append("The first row is data, so the columns are numbered.")
    width = len(header)
    comments = [row for row in body if any(row) and _is_comment(row, width)]
    if remarks := [" ".join(row).strip() for row in rows[:start] + comments + footer[::-1] if _filled(row)]:
        notes.append(f"Left out as titles or remarks: {quoted(remarks)}.")
    body = [row for row in body if any(row) and row != header and not _is_comment(row, width)]
    _require_size(len(body), width)
    for number, row in enumerate(body, 1):
        if len(row) != width:
            if _filled(row[width:]):
                raise ToolError(
                    f"Row {number} has {len(row)} cells, but the header has {width}: {row[:10]}. "
                    f"Put quotes round a value that holds {delimiter or ','!r}."
                )
            row[:] = (row + [""] * width)[:width]
    table = _table(header, [[row[position] for row in body] for position in range(width)])
    return Table(table.columns, delimiter, notes)


def _header_position(rows: Rows) -> int:
    """Past blank rows, titles and comments."""
    counts = {position: _filled(row) for position, row in enumerate(rows[:_SAMPLE_ROWS]) if _filled(row)}
    if not counts:
        raise ToolError("The table has no rows.")
    is_one_column = max(counts.values()) == 1
    for position, filled in counts.items():
        row, below = rows[position], rows[position + 1 : position + 9]
        widest = max(below, key=_filled, default=[])
        # An index column, as pandas saves it, has no name.
        is_lone = filled == 1 and not is_one_column and not (len(row) == 2 and not row[0])
        is_slight = filled < _filled(widest) or row[0].startswith("#")
        # Above figures, a row that has none is the header. Above text, any row could be.
        is_above_header = (
            widest and not _is_data(widest) and (any(map(_is_data, below)) or _is_title(row, below))
        )
        if not is_lone and not (is_slight and is_above_header):
            return position
    return next(iter(counts))


def _is_title(row: list[str], below: Rows) -> bool:
    """Whether a row is more than a header that leaves a column unnamed."""
    widest = max(below, key=_filled)
    is_apart = not all(map(_filled, below[: below.index(widest)]))
    is_short = _filled(row) * 2 < _filled(widest)
    return is_apart or is_short or _is_comment(row, len(widest)) or any(_is_data([cell]) for cell in row)


def _is_data(row: Sequence[str]) -> bool:
    """Whether a row has figures where names would be. A run such as 1, 2, 3 can name columns."""
    if row and _DATE.match(row[0]):  # Further along, dates can name columns too.
        return True
    figures = [cell.strip() for cell in row if _FIGURE.fullmatch(cell.strip())]
    runs = ([str(start + step) for step in range(len(figures))] for start in (0, 1))
    return bool(figures) and not (len(figures) > 2 and figures in runs)


def _is_comment(row: Sequence[str], width: int) -> bool:
    return row[0].startswith("# " if len(row) > 1 else "#") and len(row) < width


def _is_footer(body: Rows, width: int) -> bool:
    """A blank last row, or a lone remark: one with no delimiters, or with a blank row above it."""
    last = body[-1]
    is_apart = len(last) == 1 or (len(body) > 1 and not _filled(body[-2]))
    return not _filled(last) or (width > 1 and _filled(last) == 1 and is_apart)


def _table(names: Sequence[str], columns: Sequence[list[Any]]) -> Table:
    height = len(columns[0]) if columns else 0
    _require_size(height, len(names))
    return Table([_series(name, cells) for name, cells in zip(_unique(names), columns, strict=True)])


def _series(name: str, cells: list[Any]) -> pl.Series:
    types = set(map(type, cells)) - {type(None)}
    if float in types and types <= {int, float}:
        return pl.Series(name, cells, pl.Float64, strict=False)
    if types - {str}:
        cells = [None if cell is None else str(cell) for cell in cells]
    return pl.Series(name, cells, pl.String)


def _unique(names: Sequence[str]) -> list[str]:
    taken: dict[str, None] = {}
    for number, written in enumerate(names, 1):
        name = " ".join(printable(written).split())
        name = name or f"column {number}"
        while name in taken or _SELECTOR.fullmatch(name):
            name = f"{name} ({number})"
        taken[name] = None
    return list(taken)


def _require_size(rows: int, columns: int) -> None:
    if not rows or not columns:
        raise ToolError("The table has no rows.")
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise ToolError(
            f"The table has {rows:,} rows of {columns:,} columns. "
            f"The limits are {MAX_COLUMNS} columns and {MAX_CELLS:,} cells."
        )
