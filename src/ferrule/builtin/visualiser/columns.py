"""Work out whether each column holds numbers, dates or text, however they are written."""

import re
from typing import Literal

import polars as pl
from msgspec import Struct, field

from ferrule import ToolError
from ferrule.builtin.visualiser.tables import Reading, Table, quoted

_MISSING = r"(?i)^(n/?a|n\.a\.|nan|null|none|nil|[-–—?.]+|#n/a|#div/0!|#value!|#ref!|\\n|-?inf(inity)?)$"  # noqa: RUF001
_UNIT = (
    r"(?:US|R)?\p{Sc}|%|\b(?:USD|EUR|GBP|CHF|JPY)\b| (?:[kcm]?m|[km]?g|m?s|min|h|m?l|°[CF]|k?Wh?|[kKMGT]B)$"
)
_NUMBER = r"^[+-]?((\d+|[1-9]\d{0,2}(G\d{2,3})*G\d{3})(D\d*)?|D\d+)([eE][+-]?\d{1,2})?$"
_IP_ADDRESS = r"^((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)(\.|$)){4}$"
_TIME = (
    r"(?:t|,? +(?:at )?|^)(?<hour>\d{1,2}):(?<minute>\d\d)(?::(?<second>\d\d(?:\.\d+)?))? ?(?<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?<sign>[+-])(?<ahead>\d\d):?(?<part>\d\d)?)?$"
)
# These formats apply once every separator is a dash. Each has a regex, since %Y alone would accept "24".
_DATES = {
    r"^\d{4}-\d\d?-\d\d?$": "%Y-%m-%d",
    r"^\d{4}-\d\d$": "%Y-%m",
    r"^\d\d?-\d{4}$": "%m-%Y",
    r"^\d{8}$": "%Y%m%d",
    r"^\d\d?-[a-z]+-\d{4}$": "%d-%B-%Y",
    r"^\d\d?-[a-z]+-\d\d$": "%d-%B-%y",
    r"^[a-z]+-\d\d?-\d{4}$": "%B-%d-%Y",
    r"^[a-z]+-\d{4}$": "%B-%Y",
}
_DAY_FIRST = {r"^\d\d?-\d\d?-\d{4}$": "%d-%m-%Y", r"^\d\d?-\d\d?-\d\d$": "%d-%m-%y"}
_MONTH_FIRST = {guard: spelling.replace("%d-%m", "%m-%d") for guard, spelling in _DAY_FIRST.items()}
# This maps a range of numbers to the milliseconds per unit and at zero, for spreadsheet days and Unix time.
_EPOCHS = {(2e4, 7e4): (86_400_000, -2_209_161_600_000), (3e8, 4e9): (1000, 0), (3e11, 4e12): (1, 0)}


class Column(Struct, eq=False):
    name: str
    kind: Literal["number", "date", "text"]
    values: pl.Series
    unit: str = ""
    problem: str = ""
    """This says why the values cannot be trusted. It matters only if the column is drawn."""
    cells: pl.Series = field(default_factory=pl.Series)
    """These are the values as they were written."""

    @property
    def title(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit and self.unit not in self.name else self.name

    def is_named(self, words: str) -> bool:
        return _is_named(self.name, words)


def typed(table: Table, reading: Reading) -> list[Column]:
    """Return the table's non-empty columns, each parsed as numbers, dates or text."""
    cleaned = [each for each in map(_cleaned, table.columns) if each.count()]
    if not cleaned:
        raise ToolError("The table has no values.")
    names, labels = [column.name for column in table.columns], reading.labels
    if unknown := [name for name in labels if name not in names]:
        raise ToolError(f"There is no column {unknown[0]!r} for labels. The columns are {quoted(names)}.")
    texts = [each for each in cleaned if each.dtype == pl.String and each.name not in labels]
    readings = {each.name: _readings(each) for each in texts}
    # A column that can be read only one way settles those that could be read both ways.
    settled = {next(iter(each)) for each in readings.values() if len(each) == 1}
    usual = settled.pop() if len(settled) == 1 else None
    columns = []
    for cells in cleaned:
        if cells.name in labels:
            column = Column(cells.name, "text", cells.cast(pl.String))
        elif cells.dtype != pl.String:
            column = Column(cells.name, "number", cells)
        elif by_mark := readings[cells.name]:
            column = _numbers(cells, by_mark, reading.decimal or usual)
        else:
            column = _dates(cells, reading.day_first) or Column(cells.name, "text", cells)
        column.problem = column.problem or _stray(cells, column, table.row_numbers)
        if column.kind == "number":
            column = _as_date(column)
        column.cells = cells.cast(pl.String)
        columns.append(column)
    return columns


def _is_named(name: str, words: str) -> bool:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|_", " ", name)
    return bool(re.search(rf"\b({words})\b", spaced, re.IGNORECASE))


def _cleaned(cells: pl.Series) -> pl.Series:
    if cells.dtype != pl.String:
        return cells.set(~cells.is_finite().fill_null(True), None)
    # Control characters cannot be put in an SVG.
    cells = cells.str.replace_all(r"[\s\p{Cc}\x{200b}\x{feff}\x{fffe}\x{ffff}]+", " ").str.strip_chars()
    return cells.replace("", None)


def present(cells: pl.Series) -> pl.Series:
    """Return the cells with placeholders such as N/A set to null.

    Text columns keep their placeholders, since NA is also Namibia.
    """
    return cells.set(cells.str.contains(_MISSING).fill_null(False), None)


def _readings(cells: pl.Series) -> dict[str, pl.Series]:
    """Return a column as numbers, for each decimal separator that parses the most cells.

    The result is empty if the column does not hold numbers.
    """
    cells = present(cells)
    # Codes such as 02134, account numbers that a float would round, and versions (3.10 is not 3.1) stay text.
    is_code = cells.str.contains(r"^0\d{2,}$").any() or cells.str.contains(r"^\d{16,}$").all()
    is_address = cells.str.contains(_IP_ADDRESS).sum() * 2 > cells.count()
    if is_code or is_address or _is_named(cells.name, "version$"):
        return {}
    sample = cells.drop_nulls().gather_every(max(1, cells.count() // 100))
    return _by_mark(cells) if _by_mark(sample) else {}


def _by_mark(cells: pl.Series) -> dict[str, pl.Series]:
    bare = cells.str.replace_all(_UNIT, "").str.replace(r"^'|^=\"(.*)\"$", "$1").str.strip_chars()
    bare = bare.str.replace(r"^[−–-] ?(.+)$|^\( ?(.+)\)$|^(.+)-$", "-$1$2$3").str.strip_chars()  # noqa: RUF001
    readings = {}
    for mark, groups in ((".", "[, '’]"), (",", "[. '’]")):  # noqa: RUF001
        fits = bare.str.contains(_NUMBER.replace("G", groups).replace("D", f"[{mark}]"))
        digits = bare.set(~fits.fill_null(False), None).str.replace_all(groups, "")
        readings[mark] = digits.str.replace(",", ".").cast(pl.Float64, strict=False)
    most = max(each.count() for each in readings.values())
    return {
        mark: each for mark, each in readings.items() if each.count() == most >= max(1, cells.count() / 2)
    }


def _numbers(cells: pl.Series, readings: dict[str, pl.Series], mark: str | None) -> Column:
    first, *others = readings.values()
    values = readings.get(mark or ".", first)
    units = cells.str.extract(f"({_UNIT})").drop_nulls().unique(maintain_order=True).to_list()
    problem = ""
    if len(units) > 1:
        problem = f"Column {cells.name!r} mixes units: {', '.join(units)}."
    elif others and not mark and not first.equals(others[0]):
        example = cells.filter(first != others[0])[0]
        problem = (
            f"In column {cells.name!r}, {example!r} could be a fraction or thousands. "
            'Say which mark starts a fraction, with decimal="." or decimal=",".'
        )
    return Column(cells.name, "number", values, "".join(units[:1]).strip(), problem)


def _dates(cells: pl.Series, day_first: bool | None) -> Column | None:
    if not cells.drop_nulls().head(200).str.contains(r"\d{4}|\d[-/.]\w+[-/.]\d").any():
        return None
    if _is_named(cells.name, "version$") or _are_other_periods(present(cells)):
        return None
    text = present(cells).str.to_lowercase()
    days = text.str.replace(_TIME, "").str.replace(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", "")
    days = days.str.replace(r"(\d)(st|nd|rd|th)\b", "$1").str.replace(r"\bsept\b", "sep")
    days = days.str.replace_all(r"[-/., ]+", "-")
    by_day, by_month = _parse(days, _DATES | _DAY_FIRST), _parse(days, _DATES | _MONTH_FIRST)
    if max(by_day.count(), by_month.count()) <= text.count() * 0.6:
        return None
    problem = ""
    if day_first is None:
        is_dotted = text.str.contains(r"^\d\d?\.\d\d?\.").any()
        day_first = by_day.count() >= by_month.count()
        if by_day.count() == by_month.count() and not by_day.equals(by_month) and not is_dotted:
            example = cells.filter(by_day.ne_missing(by_month))[0]
            problem = (
                f"In column {cells.name!r}, {example!r} could start with the day or the month. "
                "Say which, with day_first=true or day_first=false."
            )
        if _may_start_with_year(text, days, by_day if day_first else by_month):
            problem = (
                f"In column {cells.name!r}, {cells.drop_nulls()[0]!r} could start with the year. "
                "Write the years in full, or if they come last, pass day_first=true or day_first=false."
            )
    # From 40 to 69, a year is as likely to be a birth as the end of a loan.
    unclear = cells.filter(days.str.contains(r"^\d\d?-\w+-[4-6]\d$"))
    if len(unclear):
        problem = (
            f"In column {cells.name!r}, {unclear[0]!r} could be in the 1900s or the 2000s. "
            "Write the years in full."
        )
    values = ((by_day if day_first else by_month) + _time_of_day(text)).alias(cells.name)
    return Column(cells.name, "date", values, problem=problem)


def _are_other_periods(cells: pl.Series) -> bool:
    """Return whether cells that look like months, such as 2003-04, are seasons, fiscal years or weeks."""
    year, part = cells.str.extract_groups(r"^(\d{4})[-/](\d\d)$").struct.unnest().cast(pl.Int64)
    if year.count() <= cells.count() * 0.6:
        return False
    return ((year + 1) % 100 == part).all() or _is_named(cells.name, "week|quarter|semester")


def _may_start_with_year(text: pl.Series, days: pl.Series, otherwise: pl.Series) -> bool:
    """Return whether dates such as 24-01-05 would span fewer years if the year were read first."""
    if not text.str.contains(r"^\d\d[-/]\d\d[-/]\d\d\b").all():
        return False
    years = _parse(days, {"": "%y-%m-%d"}).dt.year()
    return years.count() == text.count() and years.n_unique() < otherwise.dt.year().n_unique()


def _parse(days: pl.Series, spellings: dict[str, str]) -> pl.Series:
    day, distinct = pl.col("day"), days.unique()
    attempts = (
        pl.when(day.str.contains(guard)).then(day).str.to_datetime(spelling, time_unit="ms", strict=False)
        for guard, spelling in spellings.items()
    )
    return days.replace_strict(distinct, distinct.to_frame("day").select(pl.coalesce(attempts)).to_series())


def _time_of_day(text: pl.Series) -> pl.Series:
    """Return each cell's time of day as written, or in UTC if the cells' offsets from UTC differ.

    A column whose times are all midnight is never shifted, so that its days do not change.
    """
    hour, minute, second, ahead, part = (
        pl.col(name).cast(pl.Float64).fill_null(0) for name in ("hour", "minute", "second", "ahead", "part")
    )
    half = pl.col("half")
    hour = pl.when(half.is_null()).then(hour).otherwise(hour % 12 + 12 * (half == "pm"))
    offset = (ahead * 60 + part) * pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    minutes = hour * 60 + minute
    offsets_differ = offset.filter(pl.col("hour").is_not_null()).n_unique() > 1
    minutes -= offset * (offsets_differ & (minutes > 0).any())
    elapsed = ((minutes * 60 + second) * 1000).round().cast(pl.Int64).cast(pl.Duration("ms"))
    return text.str.extract_groups(_TIME).struct.unnest().select(elapsed).to_series()


def _as_date(column: Column) -> Column:
    """Convert a column of numbers to dates if its name and its range show that they are dates."""
    values = column.values
    if not column.is_named("date|datum|datetime|timestamp|time stamp"):
        return column
    if values.is_between(19000101, 21001231).all():
        return _dates(values.cast(pl.Int64).cast(pl.String), None) or column
    for (low, high), (step, zero) in _EPOCHS.items():
        if values.is_between(low, high).all():
            moments = (values * step + zero).round().cast(pl.Int64).cast(pl.Datetime("ms"))
            return Column(column.name, "date", moments, problem=column.problem)
    return column


def _stray(cells: pl.Series, column: Column, row_numbers: pl.Series) -> str:
    """Return a message about the first cell that is not of its column's kind, or an empty string."""
    if cells.dtype != pl.String:
        return ""
    strays = (column.values.is_null() & present(cells).is_not_null()).arg_true()
    if strays.is_empty():
        return ""
    return (
        f"In column {cells.name!r}, row {row_numbers[strays[0]]} has {cells[strays[0]][:60]!r}, which is not "
        f"a {column.kind}. Put the row in drop_rows or header_rows, or the column in labels."
    )
