"""Parse a column of text as dates, in the spellings that people and spreadsheets use."""

import polars as pl

_TIME = (
    r"(?:t|,? +(?:at )?|^)(?<hour>\d{1,2}):(?<minute>\d\d)(?::(?<second>\d\d(?:\.\d+)?))? ?(?<half>[ap]m)?"
    r" ?(?:z|utc|gmt)?(?:(?<sign>[+-])(?<offset_hour>\d\d):?(?<offset_minute>\d\d)?)?$"
)
# These formats apply once every separator is a dash. Each has a regex, since %Y alone would accept "24".
_FORMATS = {
    r"^\d{4}-\d\d?-\d\d?$": "%Y-%m-%d",
    r"^\d{4}-\d\d$": "%Y-%m",
    r"^\d\d?-\d{4}$": "%m-%Y",
    r"^\d{8}$": "%Y%m%d",
    r"^\d\d?-[a-z]+-\d{4}$": "%d-%B-%Y",
    r"^\d\d?-[a-z]+-\d\d$": "%d-%B-%y",
    r"^[a-z]+-\d\d?-\d{4}$": "%B-%d-%Y",
    r"^[a-z]+-\d{4}$": "%B-%Y",
}
_DAY_FIRST = _FORMATS | {r"^\d\d?-\d\d?-\d{4}$": "%d-%m-%Y", r"^\d\d?-\d\d?-\d\d$": "%d-%m-%y"}
_MONTH_FIRST = _FORMATS | {r"^\d\d?-\d\d?-\d{4}$": "%m-%d-%Y", r"^\d\d?-\d\d?-\d\d$": "%m-%d-%y"}
# This maps a range of numbers to the milliseconds per unit and at zero, for spreadsheet days and Unix time.
_EPOCHS = {(2e4, 7e4): (86_400_000, -2_209_161_600_000), (3e8, 4e9): (1000, 0), (3e11, 4e12): (1, 0)}


def from_text(cells: pl.Series, day_first: bool | None) -> tuple[pl.Series, str]:
    """Return the dates, with null for other cells, and a message if they have a second reading."""
    text = cells.str.to_lowercase()
    days = text.str.replace(_TIME, "").str.replace(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*,? ", "")
    days = days.str.replace(r"(\d)(st|nd|rd|th)\b", "$1").str.replace(r"\bsept\b", "sep")
    days = days.str.replace_all(r"[-/., ]+", "-")
    by_day, by_month = _parse(days, _DAY_FIRST), _parse(days, _MONTH_FIRST)
    if day_first is None:
        dates = max(by_day, by_month, key=pl.Series.count)
    else:
        dates = by_day if day_first else by_month
    # Dates with dots start with the day wherever they are used.
    either_order = by_day.ne_missing(by_month) & ~text.str.contains(r"^\d\d?\.\d\d?\.")
    unclear_century = days.str.contains(r"^\d\d?-\w+-[4-6]\d$")
    doubt = ""
    if unclear_century.any():
        doubt = (
            f"{cells.filter(unclear_century)[0]!r} could be in the 1900s or the 2000s. Write years in full."
        )
    elif day_first is None and _may_start_with_year(text, days, dates):
        doubt = (
            f"{cells.drop_nulls()[0]!r} could start with the year. "
            "Write years in full, or if they come last, pass day_first=true or day_first=false."
        )
    elif day_first is None and by_day.count() == by_month.count() and either_order.any():
        doubt = (
            f"{cells.filter(either_order)[0]!r} could start with the day or the month. "
            "Say which, with day_first=true or day_first=false."
        )
    return dates + _time_of_day(text), doubt


def from_numbers(values: pl.Series) -> pl.Series | None:
    """Return numbers such as 20240214, spreadsheet serials or Unix times as dates, or else None."""
    if values.is_between(19000101, 21001231).all():
        dates = _parse(values.cast(pl.Int64).cast(pl.String), _FORMATS)
        return dates if dates.count() == values.count() else None
    for (low, high), (step, zero) in _EPOCHS.items():
        if values.is_between(low, high).all():
            return (values * step + zero).round().cast(pl.Int64).cast(pl.Datetime("ms"))
    return None


def _may_start_with_year(text: pl.Series, days: pl.Series, dates: pl.Series) -> bool:
    """Return whether dates such as 24-01-05 would span fewer years if the year were read first."""
    if not text.str.contains(r"^\d\d[-/]\d\d[-/]\d\d\b").all():
        return False
    years = _parse(days, {"": "%y-%m-%d"}).dt.year()
    return years.count() == text.count() and years.n_unique() < dates.dt.year().n_unique()


def _parse(days: pl.Series, formats: dict[str, str]) -> pl.Series:
    day, distinct = pl.col("day"), days.unique()
    attempts = [
        pl.when(day.str.contains(pattern)).then(day).str.to_datetime(format, time_unit="ms", strict=False)
        for pattern, format in formats.items()
    ]
    return days.replace_strict(distinct, distinct.to_frame("day").select(pl.coalesce(attempts)).to_series())


def _time_of_day(text: pl.Series) -> pl.Series:
    """Return each cell's time of day as written, or in UTC if the cells' offsets from UTC differ."""
    parts = text.str.extract_groups(_TIME).struct.unnest()
    numbers = parts.drop("half", "sign").cast(pl.Float64).fill_null(0)
    hours = numbers["hour"].zip_with(parts["half"].is_null(), numbers["hour"] % 12)
    hours += parts["half"].replace_strict({"pm": 12}, default=0)
    minutes = hours * 60 + numbers["minute"]
    offsets = numbers["offset_hour"] * 60 + numbers["offset_minute"]
    offsets *= parts["sign"].replace_strict({"-": -1}, default=1)
    # Times that are all midnight stand for whole days, which must not move.
    if offsets.filter(parts["hour"].is_not_null()).n_unique() > 1 and (minutes > 0).any():
        minutes -= offsets
    return ((minutes * 60 + numbers["second"]) * 1000).round().cast(pl.Int64).cast(pl.Duration("ms"))
