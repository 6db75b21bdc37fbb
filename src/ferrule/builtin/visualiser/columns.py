"""Parse each column of a table as numbers, dates or text."""

import re
from typing import Literal

import polars as pl
from msgspec import Struct

from ferrule import ToolError
from ferrule.builtin.visualiser import dates
from ferrule.builtin.visualiser.tables import ReadOptions, Table, quoted

_MISSING = r"(?i)^(n/?a|n\.a\.|nan|null|none|nil|[-–—?.]+|#n/a|#div/0!|#value!|#ref!|\\n|-?inf(inity)?)$"  # noqa: RUF001
_UNIT = (
    r"(?:US|R)?\p{Sc}|%|\b(?:USD|EUR|GBP|CHF|JPY)\b| (?:[kcm]?m|[km]?g|m?s|min|h|m?l|°[CF]|k?Wh?|[kKMGT]B)$"
)
# G stands for a separator of thousands, and D for the decimal separator.
_NUMBER = r"^[+-]?((\d+|[1-9]\d{0,2}(G\d{2,3})*G\d{3})(D\d*)?|D\d+)([eE][+-]?\d{1,2})?$"
_NEGATIVE = r"^[−–-] ?(.+)$|^\( ?(.+)\)$|^(.+)-$"  # noqa: RUF001
_THOUSANDS_BY_DECIMAL = {".": "[, '’]", ",": "[. '’]"}  # noqa: RUF001
_IP_ADDRESS = r"^((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.|$)){4}$"


class Column(Struct, eq=False):
    """A Column holds cells as they were written, and their parsed values. It starts as text."""

    name: str
    cells: pl.Series
    values: pl.Series
    is_repeat: pl.Series
    kind: Literal["number", "date", "text"] = "text"
    unit: str = ""
    has_stated_decimal: bool = False
    problem: str = ""
    """This says why the values cannot be trusted. It matters only if the column is drawn."""

    @property
    def title(self) -> str:
        return self.name if self.unit in self.name else f"{self.name} ({self.unit})"

    @property
    def amounts(self) -> pl.Series:
        """Return the values to add up. A merged cell labels each of its rows, but counts only once."""
        return self.values.set(self.is_repeat, None)

    @property
    def distinct_count(self) -> int:
        return self.values.n_unique()

    def is_named(self, words: str) -> bool:
        """Return whether whole words of the name match a regex."""
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", self.name)
        return bool(re.search(rf"\b({words})\b", spaced, re.IGNORECASE))

    def require_no_problem(self) -> None:
        if self.problem:
            raise ToolError(f"In column {self.name!r}, {self.problem}")

    def require_one_spelling(self) -> None:
        """Refuse labels that differ as text but not as numbers, such as the months 2024.1 and 2024.10."""
        if self.kind == "number" and not self.has_stated_decimal:
            spellings = self.values.is_not_null() & self.cells.is_first_distinct()
            same = self.cells.filter(spellings).filter(self.values.filter(spellings).is_duplicated())
            if len(same):
                raise ToolError(
                    f"Some of {quoted(same)} are equal as numbers. Put {self.name!r} in labels, "
                    "or pass decimal if they are numbers."
                )


def parse(table: Table, options: ReadOptions) -> list[Column]:
    """Return the columns that are not empty, each parsed as numbers, dates or text."""
    names = [cells.name for cells in table.columns]
    for name in options.labels:
        if name not in names:
            raise ToolError(f"There is no column {name!r} for labels. The columns are {quoted(names)}.")
    columns = [_column(cells, table, cells.name in options.labels) for cells in table.columns]
    columns = [column for column in columns if column.values.count()]
    if not columns:
        raise ToolError("The table has no rows with values.")
    texts = [column for column in columns if column.kind == "text" and column.name not in options.labels]
    readings = {column: _number_readings(column.cells) for column in texts if not _is_code(column)}
    # A column with only one reading shows the table's decimal separator.
    evident = {next(iter(by_decimal)) for by_decimal in readings.values() if len(by_decimal) == 1}
    decimal = options.decimal
    if decimal is None and len(evident) == 1:
        decimal = evident.pop()
    for column, by_decimal in readings.items():
        if by_decimal:
            _set_numbers(column, by_decimal, decimal)
            column.has_stated_decimal = options.decimal is not None
        else:
            _set_dates(column, options.day_first)
        _check_every_cell(column, table.row_numbers)
    for column in columns:
        if column.kind == "number" and column.is_named("date|datum|datetime|timestamp|time stamp"):
            moments = dates.from_numbers(column.values)
            if moments is not None:
                column.kind, column.values = "date", moments
    return columns


def without_placeholders(cells: pl.Series) -> pl.Series:
    """Return cells with null for N/A and the like. Labels keep theirs, since NA is also Namibia."""
    return cells.set(cells.str.contains(_MISSING).fill_null(False), None)


def _column(cells: pl.Series, table: Table, is_label: bool) -> Column:
    is_repeat = table.row_numbers.is_in(table.repeats.get(cells.name, []))
    if cells.dtype == pl.Float64 and not is_label:
        values = cells.set(~cells.is_finite().fill_null(True), None)
        return Column(cells.name, values.cast(pl.String).str.strip_suffix(".0"), values, is_repeat, "number")
    # Control characters cannot be put in an SVG.
    cells = cells.cast(pl.String).str.replace_all(r"[\s\p{Cc}\x{200b}\x{feff}\x{fffe}\x{ffff}]+", " ")
    cells = cells.str.strip_chars().replace("", None)
    return Column(cells.name, cells, cells, is_repeat)


def _is_code(column: Column) -> bool:
    """Return whether digits are labels: postcodes, long account numbers, IP addresses or versions."""
    cells = without_placeholders(column.cells)
    is_addresses = cells.str.contains(_IP_ADDRESS).sum() * 2 > cells.count()
    is_postcodes = cells.str.contains(r"^0\d{2,}$").any()
    return (
        is_addresses or is_postcodes or cells.str.contains(r"^\d{16,}$").all() or column.is_named("version$")
    )


def _number_readings(cells: pl.Series) -> dict[str, pl.Series]:
    """Return the numbers under each decimal separator that parses most cells. Text gives no reading."""
    cells = without_placeholders(cells)
    # A sample spares parsing the whole of a long column of text.
    if cells.count() > 1000 and not _number_readings(cells.drop_nulls().sample(200, seed=0)):
        return {}
    bare = cells.str.replace_all(_UNIT, "").str.replace(r"^'|^=\"(.*)\"$", "$1").str.strip_chars()
    # A dash that is left had a unit, as the accounting zero `$-` has.
    bare = bare.str.replace(r"^\p{Pd}+$", "0").str.replace(_NEGATIVE, "-$1$2$3").str.strip_chars()
    readings = {}
    for decimal, thousands in _THOUSANDS_BY_DECIMAL.items():
        fits = bare.str.contains(_NUMBER.replace("G", thousands).replace("D", f"[{decimal}]"))
        digits = bare.set(~fits.fill_null(False), None).str.replace_all(thousands, "")
        readings[decimal] = digits.str.replace(",", ".").cast(pl.Float64, strict=False)
    needed = max(cells.count() / 2, readings["."].count(), readings[","].count())
    return {decimal: values for decimal, values in readings.items() if values.count() >= needed}


def _set_numbers(column: Column, readings: dict[str, pl.Series], decimal: str | None) -> None:
    values, *others = readings.values()
    units = column.cells.str.extract(f"({_UNIT})").str.strip_chars().drop_nulls().unique(maintain_order=True)
    column.kind = "number"
    column.values = readings.get(decimal or ".", values)
    column.unit = units[0] if len(units) else ""
    if column.unit == "%" and column.values.filter(~column.cells.str.contains("%")).abs().sum():
        units.append(pl.Series(["none"]))  # Beside 25%, 0.35 could be 35% or 0.35%.
    if len(units) > 1:
        column.problem = f"there are mixed units: {', '.join(units)}. Put the odd rows in drop_rows."
    elif others and not decimal and (values != others[0]).any():
        column.problem = (
            f"{column.cells.filter(values != others[0])[0]!r} could be a fraction or thousands. "
            'Name the decimal separator, with decimal="." or decimal=",".'
        )


def _set_dates(column: Column, day_first: bool | None) -> None:
    cells = without_placeholders(column.cells)
    if not cells.drop_nulls().head(200).str.contains(r"\d{4}|\d[-/.]\w+[-/.]\d").any():
        return
    # Seasons and weeks, such as 2003-04, are written like months.
    year, part = cells.str.extract_groups(r"^(\d{4})[-/](\d\d)$").struct.unnest().cast(pl.Int64)
    is_seasons = ((year + 1) % 100 == part).all()
    if year.count() > cells.count() * 0.6 and (is_seasons or column.is_named("week|quarter|semester")):
        return
    values, doubt = dates.from_text(cells, day_first)
    if values.count() > cells.count() * 0.6:
        column.kind, column.values, column.problem = "date", values, doubt


def _check_every_cell(column: Column, row_numbers: pl.Series) -> None:
    """Set the column's problem if a cell is not of the column's kind."""
    strays = (column.values.is_null() & without_placeholders(column.cells).is_not_null()).arg_true()
    if len(strays) and not column.problem:
        column.problem = (
            f"row {row_numbers[strays[0]]} has {column.cells[strays[0]][:60]!r}, which is not a "
            f"{column.kind}. Put the row in drop_rows or header_rows, or the column in labels."
        )
