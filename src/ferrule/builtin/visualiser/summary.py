"""Reduce any number of rows to the few values (bars, points and so on) that a chart can show.

Columns are renamed `x`, `y` and `series` here, so nothing that a user wrote is ever a field name or part
of an expression in Vega: it is only data.
"""

import calendar
import math
import re
from typing import Any

import polars as pl
from msgspec import Struct

from ferrule import ToolError
from ferrule.builtin.visualiser.columns import Column
from ferrule.builtin.visualiser.plan import MAX_SERIES, SHARE_KINDS, TOTAL, Plan
from ferrule.builtin.visualiser.tables import quoted

MAX_POINTS = 3000
MAX_STEPS = 800
MAX_DAYS = 120
_MAX_LABELS = {"bar": 30, "donut": 8, "radar": 16, "heatmap": 40, "treemap": 60, "sankey": 20}
_NOT_ADDITIVE = (
    "avg|average|mean|median|rate|ratio|percent|pct|price|score|rating|age|temp|temperature|humidity|speed"
    "|latency|ms|height|length|width|loss|accuracy"
)
_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800, "month": 2.63e6}
_DATE_FORMATS = {"1y": "%Y", "1mo": "%b %Y", "1d": "%Y-%m-%d", "1m": "%Y-%m-%d %H:%M"}
_CALENDAR = {
    name.lower(): position
    for names in (calendar.month_name, calendar.month_abbr, calendar.day_name, calendar.day_abbr)
    for position, name in enumerate(names)
}


class Summary(Struct):
    plan: Plan
    data: pl.DataFrame
    """The columns are `x`, `y`, `series` and `rows`, and the rows are in drawing order. Labels are Enums."""
    titles: dict[str, str]
    """These are the titles of `x`, `y` and `series`."""
    aggregate: str
    notes: list[str] = []
    others: dict[str, str] = {}
    """This maps `x` or `series` to the label under which its smallest values are drawn together."""
    bin_width: float = 0

    def labels(self, field: str) -> list[str]:
        return self.data[field].unique().sort().cast(pl.String).to_list()

    @property
    def has_series(self) -> bool:
        return bool(self.plan.series) or len(self.plan.measures) > 1

    @property
    def is_additive(self) -> bool:
        return self.aggregate in ("sum", "count")

    def records(self) -> list[dict[str, Any]]:
        """Return the data as JSON, with each value's name, text and tooltip. Dates become milliseconds."""
        data = self.data.with_columns(
            pl.col(pl.Datetime).dt.epoch("ms"),
            name=_as_text(self.data["x"], self.plan.x, self.bin_width),
            slot=pl.col("series").to_physical(),
        )
        records = data.to_dicts()
        for record in records:
            if record["series"]:
                record["name"] += f", {record['series']}"
            record["value"] = format_number(record["y"])
            record["tip"] = f"{record['name']}: {record['value']}"
        return records


def summarise(plan: Plan) -> Summary:
    summary = _long_form(plan)
    kind, x = plan.kind, summary.data["x"]
    if kind in (*SHARE_KINDS, "radar") and (summary.data["y"] < 0).any():
        raise ToolError(f"A {kind} chart cannot show negative values. Use a bar chart.")
    max_series = _MAX_LABELS[kind] if kind in ("heatmap", "sankey") else MAX_SERIES
    if len(plan.measures) > max_series and not plan.has_year_columns:
        raise ToolError(f"A {kind} chart shows at most {max_series} columns. Name those to draw, as y.")
    # Labels keep the file's order if each row is drawn as it is. Otherwise the largest come first.
    rows_are_distinct = summary.data.select("x", "series").n_unique() == len(x)
    _set_labels(summary, "series", max_series, keep_order=rows_are_distinct or len(plan.measures) > 1)
    max_steps = min(MAX_STEPS, MAX_POINTS // summary.data["series"].n_unique())
    if kind == "scatter":
        _merge_close_points(summary)
        return summary
    if kind == "histogram":
        _bin_histogram(summary)
    elif kind not in ("line", "area"):
        keep_order = rows_are_distinct and kind not in ("donut", "treemap")
        _set_labels(summary, "x", _MAX_LABELS[kind], keep_order)
    elif plan.x.kind == "text":
        if x.n_unique() > MAX_STEPS:
            raise ToolError(
                f"{plan.x.name!r} is text with over {MAX_STEPS} values. Give dates or numbers as x."
            )
        _set_labels(summary, "x", MAX_STEPS, keep_order=True)
    elif summary.has_series and not rows_are_distinct and x.n_unique() > MAX_DAYS and are_whole_days(x):
        # Several series of daily values are unreadable unless they are drawn by week or by month.
        _coarsen(summary, "x", MAX_DAYS)
        summary.notes.append("The first and last steps may not be whole.")
    elif x.n_unique() > max_steps:
        _coarsen(summary, "x", max_steps)
        # The sum of the readings in an interval means nothing, and it dips where an interval is incomplete.
        if plan.measures and not plan.aggregate:
            summary.aggregate = "mean"
    _aggregate(summary)
    return summary


def _long_form(plan: Plan) -> Summary:
    """Return a summary with one row for each value of each measure."""
    series = plan.series.values if plan.series else pl.lit("")
    x = plan.x.amounts if plan.kind == "histogram" else plan.x.values
    rows = pl.DataFrame({"x": x}).with_columns(series=series, y=1.0)
    titles = {"x": plan.x.title, "y": "count", "series": plan.series.title if plan.series else ""}
    if len(plan.measures) == 1:
        rows = rows.with_columns(y=plan.measures[0].amounts)
        titles["y"] = plan.measures[0].title
    elif plan.measures:
        rows = pl.concat(
            rows.with_columns(series=pl.lit(column.name), y=column.amounts) for column in plan.measures
        )
        units = {column.unit for column in plan.measures}
        titles["y"] = f"value {units.pop()}".strip() if len(units) == 1 else "value"
    rows = rows.with_columns(pl.col(pl.String).fill_null("(blank)"))
    aggregate = plan.aggregate
    if aggregate is None:
        aggregate = "sum" if plan.measures else "count"
    summary = Summary(plan, rows.drop_nulls(), titles, aggregate)
    blanks = rows.filter(pl.any_horizontal(pl.all().is_null()))
    if summary.data.is_empty():
        raise ToolError(f"No row has a value for both {titles['x']} and {titles['y']}.")
    if blanks.height:
        places = _as_text(blanks["x"], plan.x) + ", " + _as_text(blanks["series"], plan.series)
        noun = "value" if blanks.height == 1 else "values"
        summary.notes.append(
            f"Left out {blanks.height:,} blank {noun}, at {quoted(places.str.strip_suffix(', '))}."
        )
    if plan.has_year_columns:
        summary.data = summary.data.with_columns(x="series", series="x").sort("x", maintain_order=True)
        titles.update(x="year", series=titles["x"])
    return summary


def _aggregate(summary: Summary) -> None:
    plan = summary.plan
    data = summary.data.group_by("x", "series").agg(getattr(pl.col("y"), summary.aggregate)(), rows=pl.len())
    summary.data = data.with_columns(pl.col("y").cast(pl.Float64).round_sig_figs(14)).sort("x", "series")
    if plan.kind in (*SHARE_KINDS, "radar") and not data["y"].sum():
        raise ToolError(f"Every value of {summary.titles['y']} is zero, so there is nothing to draw.")
    if summary.aggregate == "count" or (data["rows"] == 1).all():
        return
    if summary.aggregate == "sum" and not plan.aggregate and plan.kind not in SHARE_KINDS:
        for column in plan.measures:
            if (column.unit == "%" or column.is_named(_NOT_ADDITIVE)) and not column.is_named(TOTAL):
                raise ToolError(
                    f"Several rows share a label, and a sum of {column.title} may mean nothing. "
                    'Say how to combine them, with aggregate="mean" or aggregate="sum".'
                )
    summary.titles["y"] = f"{summary.aggregate} of {summary.titles['y']}"


def _merge_close_points(summary: Summary) -> None:
    """Keep one point for each occupied cell of a grid, which preserves the shape and the outliers."""
    rows = summary.data
    summary.data = rows.with_columns(rows=1)
    position = pl.col("x", "y").to_physical()
    share = (position - position.min()) / (position.max() - position.min())
    grid_size = 160
    while summary.data.height > MAX_POINTS:
        cell = pl.struct((share * grid_size).floor())
        groups = rows.group_by("series", cell=cell, maintain_order=True)
        summary.data = groups.agg(pl.col("x", "y").first(), rows=pl.len()).drop("cell")
        grid_size = grid_size * 3 // 4
    if summary.data.height < rows.height:
        count = summary.data.height
        summary.notes.append(f"Close rows are merged into {count:,} points, darker where there are more.")


def _set_labels(summary: Summary, field: str, limit: int, keep_order: bool) -> None:
    """Convert a field to at most `limit` labels, as an Enum in drawing order."""
    if summary.data[field].dtype != pl.String:
        bin_width = _coarsen(summary, field, limit) if summary.data[field].n_unique() > limit else 0
        steps = summary.data[field].unique().sort()
        order = _as_text(steps, getattr(summary.plan, field), bin_width).to_list()
        labels = summary.data[field].replace_strict(steps, order, return_dtype=pl.String)
    else:
        # Rank by the aggregate that is drawn, since a label with many rows has a large sum whatever its mean.
        aggregate = "count" if summary.plan.kind == "scatter" else summary.aggregate
        sizes = summary.data.group_by(field, maintain_order=True).agg(getattr(pl.col("y"), aggregate)().abs())
        labels, order = summary.data[field], sizes[field].to_list()
        if len(order) > limit or not keep_order:
            ranked = sizes.sort("y", descending=True, maintain_order=True)[field].to_list()
            order = _in_natural_order(ranked if len(ranked) <= limit else ranked[: limit - 1])
        if len(order) < sizes.height:
            other = summary.others[field] = f"{sizes.height - len(order):,} others"
            labels = labels.set(~labels.is_in(order), other)
            order.append(other)
            summary.notes.append(f"The smallest are drawn together as {other!r}.")
    summary.data = summary.data.with_columns(labels.cast(pl.Enum(list(dict.fromkeys(order)))).alias(field))


def _in_natural_order(labels: list[str]) -> list[str]:
    """Sort months, weekdays and labels such as Q3 or 18-25. Return any other labels as they are."""
    if all(label.lower() in _CALENDAR for label in labels):
        return sorted(labels, key=lambda label: _CALENDAR[label.lower()])
    if all(re.fullmatch(r"[QHW]?\d[\d\W]*([QHW]\d+)?", label) for label in labels):
        return sorted(labels, key=lambda label: [float(number) for number in re.findall(r"\d+", label)])
    return labels


def _coarsen(summary: Summary, field: str, limit: int) -> float:
    """Round dates or numbers down to about `limit` steps. Return the step's width, or 0 for dates."""
    values = summary.data[field]
    if values.dtype != pl.Datetime:
        bin_width = _bin(summary, field, limit)
        summary.notes.append(f"{summary.titles[field]} is grouped in steps of {format_number(bin_width)}.")
        return bin_width
    span = _span(values.dt.epoch("s"))
    unit = next((unit for unit, seconds in _SECONDS.items() if span / seconds < limit), "year")
    interval = "1mo" if unit == "month" else f"1{unit[0]}"
    summary.data = summary.data.with_columns(values.dt.truncate(interval))
    summary.titles[field] += f" ({unit})"
    return 0


def _bin_histogram(summary: Summary) -> None:
    x = summary.data["x"]
    # A few consecutive whole numbers, like 1 to 5, need no bins.
    if _span(x) < 20 and x.n_unique() == _span(x) + 1 and (x % 1 == 0).all():
        _set_labels(summary, "x", len(x), keep_order=True)
    else:
        rice_rule = round(2 * len(x) ** (1 / 3))
        summary.bin_width = _bin(summary, "x", min(40, max(6, rice_rule)))


def _bin(summary: Summary, field: str, count: int) -> float:
    """Round numbers down into about `count` bins. Return the bins' width."""
    values = summary.data[field]
    width = round_step(_span(values) / count or 1)
    if (values % 1 == 0).all():
        width = max(width, 1)
    # Without the rounding, 0.3 / 0.1 would fall just short of 3.
    summary.data = summary.data.with_columns(((values / width).round(9).floor() * width).round_sig_figs(14))
    return width


def round_step(least: float) -> float:
    """Return the smallest of ..., 0.5, 1, 2, 5, 10, ... that is at least `least`."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def _span(values: pl.Series) -> float:
    return values.max() - values.min()  # type: ignore[operator,return-value]


def are_whole_days(values: pl.Series) -> bool:
    return values.dtype == pl.Datetime and values.dt.truncate("1d").equals(values)


def _as_text(values: pl.Series, column: Column | None, bin_width: float = 0) -> pl.Series:
    """Return values as labels. Numbers are as written, and dates in the shortest form that loses nothing."""
    if values.dtype == pl.Datetime:
        exact = (format for unit, format in _DATE_FORMATS.items() if values.dt.truncate(unit).equals(values))
        values = values.dt.strftime(next(exact, "%Y-%m-%d %H:%M:%S%.f"))
    elif bin_width:
        values = pl.Series([f"{start:.12g} to {start + bin_width:.12g}" for start in values])
    elif column and values.dtype == pl.Float64:
        first, plain = column.values.arg_unique(), values.cast(pl.String).str.strip_suffix(".0")
        values = values.replace_strict(column.values[first], column.cells[first], default=plain)
    return values.cast(pl.String).fill_null("(blank)")


def format_number(value: float) -> str:
    """Format a number for people to read."""
    if abs(value) >= 1e15 or abs(value) < 1:
        return f"{value:.3g}"
    if abs(value) < 10:
        return f"{value:.4g}"
    if abs(value) < 1000:
        return f"{value:,.2f}".rstrip("0").removesuffix(".")
    return f"{value:,.0f}"
