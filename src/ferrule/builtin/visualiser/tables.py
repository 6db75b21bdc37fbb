"""Turn a grid of cells into a table, by finding which rows are the header and which are data."""

import re
from collections.abc import Iterable, Sequence

import polars as pl
from msgspec import Struct

from ferrule import ToolError

MAX_COLUMNS = 500
MAX_CELLS = 10_000_000
# This matches a date or a number, but not a year, since years often name columns.
_DATA_CELL = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}\b.*|(?!(19|20)\d\d(\.0)?$)\W{0,3}\d[\d.,' ]*\W{0,3}")
_POLARS_SELECTOR = re.compile(r"\*|\^.*\$")
_CELLS = pl.col(r"^column_\d+$")


class ReadOptions(Struct, kw_only=True):
    """ReadOptions say how to read a table. `visualise` describes each field."""

    encoding: str | None = None
    separator: str | None = None
    sheet: str | None = None
    header_rows: Sequence[int] | None = None
    drop_rows: Sequence[int] = ()
    decimal: str | None = None
    day_first: bool | None = None
    labels: Sequence[str] = ()


class Table(Struct):
    """A Table has columns of text or of stored numbers, and each row's number in its file, from 1."""

    columns: list[pl.Series]
    row_numbers: pl.Series
    notes: list[str] = []
    repeats: dict[str, list[int]] = {}
    """This gives each column's rows that repeat a merged cell above them."""

    def without(self, rows: pl.Series, note: str) -> "Table":
        columns = [column.filter(~rows) for column in self.columns]
        return Table(columns, self.row_numbers.filter(~rows), [*self.notes, note], self.repeats)


def require_size(rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise ToolError(
            f"The table is too large. The limits are {MAX_COLUMNS} columns and {MAX_CELLS:,} cells."
        )


def grid_schema(widths: pl.Series) -> pl.Schema:
    """Return the schema of a grid of text whose rows have these numbers of cells."""
    columns = max(widths, default=1)
    require_size(len(widths), columns)
    return pl.Schema({f"column_{position}": pl.String for position in range(max(1, columns))})


def from_grid(grid: pl.DataFrame, widths: pl.Series, options: ReadOptions) -> Table:
    """Return the table in a grid. `widths` gives the number of cells that the file has in each row."""
    rows = grid.select(_CELLS.fill_null("").str.strip_chars()).with_row_index("number", offset=1)
    rows = rows.with_columns(width=widths, filled=pl.sum_horizontal(_CELLS != ""))
    rows = rows.filter(pl.col("filled") > 0)
    if rows.is_empty():
        raise ToolError("The table has no rows.")
    # A block is a run of rows with no empty row between them.
    rows = rows.with_columns(block=pl.col("number") - pl.int_range(pl.len()))
    header_rows = options.header_rows
    if header_rows is None:
        header_rows = [_find_header(rows.head(200))]
    for number in header_rows:
        if number not in rows["number"]:
            raise ToolError(f"Row {number} is empty or absent, so it is not a header.")
    headers = rows.filter(pl.col("number").is_in(header_rows))
    data = _data_rows(rows, headers)
    width = max(headers["width"], default=grid.width)
    _require_width(data.filter(~pl.col("number").is_in(options.drop_rows)), width)
    cells = data.select(grid.columns[:width])
    names = _column_names(headers.select(cells.columns))
    if options.header_rows is None and data.height:
        _require_clear_header(names, cells, header_rows[0], data["number"][0])
    columns = [column.alias(name) for column, name in zip(cells, unique_names(names), strict=True)]
    table = Table(columns, data["number"])
    left_out = rows.join(pl.concat([headers, data]), on="number", how="anti", maintain_order="left")
    if left_out.height:
        texts = left_out.select(pl.concat_str(_CELLS, separator=" ").str.strip_chars()).to_series()
        table.notes.append(f"Left out as titles or remarks: {quoted(texts)}.")
    return table


def _find_header(rows: pl.DataFrame) -> int:
    """Return the header's row number. Lone cells, comments and earlier blocks are titles."""
    # The first cell is not counted, since pandas gives its index column no name.
    counts = rows.select(pl.col("filled") - (pl.col("column_0") != "")).to_series()
    fullest = rows.row(counts.arg_max() or 0, named=True)
    earlier = rows.filter(
        pl.col("block") == fullest["block"],
        pl.col("number") < fullest["number"],
        pl.col("filled") > 1,
        ~pl.col("column_0").str.starts_with("#"),
    )
    return int(min(earlier["number"], default=fullest["number"]))


def _data_rows(rows: pl.DataFrame, headers: pl.DataFrame) -> pl.DataFrame:
    """Return the rows below the header, without repeats of it or closing blocks of lone cells."""
    rows = rows.filter(pl.col("number") > max(headers["number"], default=0))
    last_block = rows.filter(pl.col("filled") > 1)["block"].max()
    if last_block is not None:
        rows = rows.filter(pl.col("block") <= last_block)
    return rows.join(headers, on=rows.select(_CELLS).columns, how="anti", maintain_order="left")


def _require_width(data: pl.DataFrame, width: int) -> None:
    """Refuse a row with a value to the right of the header's last cell."""
    for name in data.select(_CELLS).columns[width:]:
        too_wide = data.filter(pl.col(name) != "")
        if too_wide.height:
            raise ToolError(
                f"Row {too_wide['number'][0]} has {too_wide['width'][0]} cells, but the header has {width}. "
                "Put quotes round a value that holds the separator, or pass separator or header_rows."
            )


def _require_clear_header(names: list[str], cells: pl.DataFrame, header: int, below: int) -> None:
    """Refuse a header that could be data, a title, or the first of two header rows."""
    first_row = cells.row(0)
    used = [name for name, cell in zip(names[1:], first_row[1:], strict=True) if cell]
    has_repeated_name = len({names[0], *used}) < len(used) + 1
    unlabelled = cells["column_0"] == ""
    if any(_DATA_CELL.fullmatch(name) for name in names):
        doubt = "has figures where names would be"
    elif "" in used or has_repeated_name:
        doubt = "does not give each column a name of its own"
    elif unlabelled[0] and unlabelled.sum() == 1 and cells.height > 1:
        doubt = "is followed by the only row that has no label"
    else:
        return
    raise ToolError(
        f"Row {header} {doubt}: {quoted(names)}. Row {below} is {quoted(first_row)}. Say where the header "
        f"is, with header_rows: [{header}], [{below}], [{header}, {below}], or [] for none."
    )


def _column_names(headers: pl.DataFrame) -> list[str]:
    """Join the header's rows. In any row but the last, a name also covers the blank cells after it."""
    names = [""] * headers.width
    for level, row in enumerate(headers.rows(), 1):
        cells = pl.Series(row)
        if level < headers.height:
            cells = cells.replace("", None).forward_fill().fill_null("")
        names = [f"{name} {cell}".strip() for name, cell in zip(names, cells, strict=True)]
    return names


def unique_names(names: Iterable[str]) -> list[str]:
    unique: list[str] = []
    for number, written in enumerate(names, 1):
        name = " ".join(printable(written).split()) or f"column {number}"
        while name in unique or _POLARS_SELECTOR.fullmatch(name):
            name = f"{name} ({number})"
        unique.append(name)
    return unique


def quoted(labels: Iterable[str]) -> str:
    """Return the first ten distinct labels in quotes, for a message."""
    distinct = list(dict.fromkeys(labels))
    shown = ", ".join(repr(label[:40]) for label in distinct[:10])
    return f"{shown} and {len(distinct) - 10:,} more" if len(distinct) > 10 else shown


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
