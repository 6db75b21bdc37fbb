"""Reduce any number of rows to the few marks (bars, points and so on) that a chart can show.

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
from ferrule.builtin.visualiser.plan import MAX_SERIES, Plan
from ferrule.builtin.visualiser.tables import quoted

MAX_POINTS = 3000
MAX_STEPS = 800
MAX_DAYS = 120
_MOST_LABELS = {"bar": 30, "donut": 8, "radar": 16, "heatmap": 40, "treemap": 60, "sankey": 20}
_UNSIGNED_KINDS = ("donut", "treemap", "sankey", "radar")
_SECONDS = {
    "second": 1,
    "minute": 60,
    "hour": 3600,
    "day": 86400,
    "week": 604800,
    "month": 2.63e6,
    "year": 3.15e7,
}
_EVERY = {"month": "1mo"} | {unit: f"1{unit[0]}" for unit in _SECONDS if unit != "month"}
_CALENDAR = {
    name.lower(): position
    for names in (calendar.month_name, calendar.month_abbr, calendar.day_name, calendar.day_abbr)
    for position, name in enumerate(names)
}


class Summary(Struct):
    plan: Plan
    marks: pl.DataFrame
    """The columns are `x`, `y`, `series` and `rows`, and the rows are in drawing order. Labels are Enums."""
    x_title: str
    y_title: str
    series_title: str
    notes: list[str]
    additive: bool = True
    """This is true if the values of several series can be stacked."""
    folded: dict[str, str] = {}
    """This maps `x` or `series` to the label under which its smallest values are drawn together."""
    step: float = 0
    """This is the width of a histogram's bins."""

    def labels(self, field: str) -> list[str]:
        return self.marks[field].unique().sort().cast(pl.String).to_list()

    @property
    def has_series(self) -> bool:
        return bool(self.plan.series) or len(self.plan.measures) > 1

    def records(self) -> list[dict[str, Any]]:
        """Return the marks as JSON data, each with its value as text, a tooltip and its place in a stack."""
        is_date = self.marks["x"].dtype == pl.Datetime
        names = _date_labels(self.marks["x"]) if is_date else self.marks["x"]
        marks = self.marks.with_columns(pl.col("x").dt.epoch("ms")) if is_date else self.marks
        if self.plan.kind in ("bar", "area", "histogram"):
            top = pl.col("y").cum_sum().over("x", pl.col("y") < 0)
            marks = marks.with_columns(top=top, base=top - pl.col("y"), slot=pl.col("series").to_physical())
        records = marks.with_columns(name=names).to_dicts()
        for each in records:
            if self.step:
                each["name"] = f"{each['x']:,.12g} to {each['x'] + self.step:,.12g}"
            elif isinstance(each["x"], float):
                each["name"] = f"{each['x']:.10g}"
            each["name"] = ", ".join(filter(None, (each["name"], each["series"])))
            each["value"] = figure(each["y"])
            each["tip"] = f"{each['name']}: {each['value']}"
        return records


def figure(value: float) -> str:
    """Format a number for people to read."""
    if abs(value) >= 1e15 or abs(value) < 1:
        return f"{value:.3g}"
    if abs(value) < 10:
        return f"{value:.4g}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:,.2f}".rstrip("0").removesuffix(".")


def summarise(plan: Plan) -> Summary:
    rows, notes = _long_form(plan)
    units = {each.unit for each in plan.measures}
    shared_unit = [*units] if len(units) == 1 else []
    y_title = plan.measures[0].title if len(plan.measures) == 1 else " ".join(["value", *shared_unit])
    series_title = plan.series.title if plan.series else ""
    x_title = plan.x.title
    if plan.is_wide:
        rows = rows.with_columns(x="series", series="x").sort("x", maintain_order=True)
        x_title, series_title = "year", x_title
    summary = Summary(plan, rows, x_title, y_title.strip(), series_title, notes)
    is_tidy = rows.select("x", "series").n_unique() == rows.height
    if plan.kind in _UNSIGNED_KINDS and (rows["y"] < 0).any():
        raise ToolError(
            f"A {plan.kind} chart cannot show negative values, and {y_title} has some. Use a bar chart."
        )
    most = _MOST_LABELS[plan.kind] if plan.kind in ("heatmap", "sankey") else MAX_SERIES
    if len(plan.measures) > most and not plan.is_wide:
        raise ToolError(f"A {plan.kind} chart shows at most {most} columns. Name those to draw, as y.")
    _label(summary, "series", most, keep_order=is_tidy or len(plan.measures) > 1)
    if plan.kind == "scatter":
        return _thinned(summary)
    aggregate = plan.aggregate or plan.usual_aggregate
    if plan.kind == "histogram" and _is_short_run(rows["x"]):
        _label(summary, "x", rows.height, keep_order=False)
    elif plan.kind == "histogram":
        binned, summary.step = _bins(rows["x"], min(40, max(6, round(2 * rows.height ** (1 / 3)))))
        summary.marks = summary.marks.with_columns(x=binned)
    elif plan.kind not in ("line", "area"):
        _label(summary, "x", _MOST_LABELS[plan.kind], is_tidy and plan.kind not in ("donut", "treemap"))
    elif plan.x.kind == "text":
        if rows["x"].n_unique() > MAX_STEPS:
            raise ToolError(
                f"{plan.x.name!r} is text with over {MAX_STEPS} values. Give dates or numbers as x."
            )
        _label(summary, "x", MAX_STEPS, keep_order=True)
    elif summary.has_series and not is_tidy and _are_many_days(rows["x"]):
        # Several series of daily values are unreadable unless they are drawn by week or by month.
        _coarsen(summary, "x", MAX_DAYS)
        notes.append("The first and last steps may not be whole.")
    elif rows["x"].n_unique() > (steps := min(MAX_STEPS, MAX_POINTS // summary.marks["series"].n_unique())):
        _coarsen(summary, "x", steps)
        # The sum of the readings in an interval means nothing, and it dips where an interval is incomplete.
        aggregate = plan.aggregate or ("mean" if plan.measures else "count")
    return _aggregated(summary, aggregate)


def _long_form(plan: Plan) -> tuple[pl.DataFrame, list[str]]:
    table = pl.DataFrame({"x": plan.x.values}).with_columns(
        series=plan.series.values if plan.series else pl.lit("")
    )
    if len(plan.measures) > 1:
        rows = pl.concat(
            table.with_columns(series=pl.lit(each.name), y=each.values) for each in plan.measures
        )
    else:
        rows = table.with_columns(y=plan.measures[0].values if plan.measures else 1.0)
    kept = rows.with_columns(pl.col(pl.String).fill_null("(blank)")).drop_nulls()
    if kept.is_empty():
        raise ToolError(f"No row has a value in each of {', '.join(each.name for each in plan.columns)}.")
    blanks = rows.filter(pl.any_horizontal(pl.exclude(pl.String).is_null()))
    if not (count := blanks.height):
        return kept, []
    labels = pl.concat_str(
        pl.col("x").fill_null("(blank)"),
        pl.col("series").replace("", None),
        separator=", ",
        ignore_nulls=True,
    )
    names = blanks.with_columns(map(_as_text, blanks)).select(labels).to_series()
    return kept, [f"Left out {count:,} blank value{'s' * (count > 1)}, at {quoted(names)}."]


def _as_text(values: pl.Series) -> pl.Series:
    if values.dtype == pl.Float64:
        return values.cast(pl.String).str.strip_suffix(".0")
    return _date_labels(values) if values.dtype == pl.Datetime else values


def _aggregated(summary: Summary, aggregate: str) -> Summary:
    marks = summary.marks.group_by("x", "series").agg(getattr(pl.col("y"), aggregate)(), rows=pl.len())
    plan = summary.plan
    if aggregate == "sum" and not plan.aggregate and plan.may_not_add_up and (marks["rows"] > 1).any():
        raise ToolError(
            f"Several rows share a mark, and a sum of {summary.y_title} may mean nothing. "
            'Say how to combine them, with aggregate="mean" or aggregate="sum".'
        )
    summary.marks = marks.with_columns(pl.col("y").cast(pl.Float64).round_sig_figs(14)).sort("x", "series")
    summary.additive = aggregate in ("sum", "count")
    if aggregate == "count":
        summary.y_title = "count"
    elif (marks["rows"] > 1).any():
        summary.y_title = f"{aggregate} of {summary.y_title}"
    if summary.plan.kind in _UNSIGNED_KINDS and not marks["y"].sum():
        raise ToolError(f"Every value of {summary.y_title} is zero, so there is nothing to draw.")
    return summary


def _thinned(summary: Summary) -> Summary:
    """Keep one point for each occupied cell of a grid, which preserves the shape and the outliers."""
    rows = summary.marks
    marks, cells = rows.with_columns(rows=1), 160
    while marks.height > MAX_POINTS:
        x, y = (pl.col(axis).to_physical() for axis in "xy")
        grid = [((each - each.min()) / (each.max() - each.min()) * cells).floor() for each in (x, y)]
        marks = rows.group_by("series", across=grid[0], up=grid[1], maintain_order=True)  # type: ignore[assignment]
        marks = marks.agg(pl.col("x", "y").first(), rows=pl.len()).drop("across", "up")  # type: ignore[attr-defined]
        cells = cells * 3 // 4
    if marks.height < rows.height:
        summary.notes.append(
            f"Close rows are merged into {marks.height:,} points, darker where there are more."
        )
    summary.marks = marks
    return summary


def _label(summary: Summary, field: str, most: int, keep_order: bool) -> None:
    """Convert a field to at most `most` labels, in the order in which they are drawn."""
    if summary.marks[field].dtype != pl.String:
        step = _coarsen(summary, field, most) if summary.marks[field].n_unique() > most else 0
        values = summary.marks[field]
        steps = values.unique().sort()
        if steps.dtype == pl.Datetime:
            order = _date_labels(steps).to_list()
        else:
            order = [f"{each:.12g} to {each + step:.12g}" if step else f"{each:.15g}" for each in steps]
        labels = values.replace_strict(steps, order, return_dtype=pl.String)
    else:
        labels = summary.marks[field]
        # Rank by the aggregate that is drawn, since a label with many rows has a large sum whatever its mean.
        aggregate = summary.plan.aggregate or summary.plan.usual_aggregate
        is_scatter = summary.plan.kind == "scatter"
        size = pl.len().alias("y") if is_scatter else getattr(pl.col("y"), aggregate)().abs()
        sizes = summary.marks.group_by(field, maintain_order=True).agg(size)
        ranked = sizes.sort("y", descending=True, maintain_order=True)[field]
        kept = ranked if len(ranked) <= most else ranked[: most - 1]
        in_file = sizes[field].filter(sizes[field].is_in(kept.implode())).to_list()
        order = in_file if keep_order and len(kept) == len(ranked) else _natural(in_file) or kept.to_list()
        if folded := len(ranked) - len(kept):
            order.append(other := f"{folded:,} others")
            labels = labels.set(~labels.is_in(kept.implode()), other)
            summary.folded[field] = other
            summary.notes.append(f"The smallest are drawn together as {other!r}.")
    summary.marks = summary.marks.with_columns(labels.cast(pl.Enum(list(dict.fromkeys(order)))).alias(field))


def _natural(labels: list[str]) -> list[str]:
    """Sort months, weekdays and labels such as Q3 or 18-25 in their natural order. Others give []."""
    if all(each.lower() in _CALENDAR for each in labels):
        return sorted(labels, key=lambda each: _CALENDAR[each.lower()])
    if all(re.fullmatch(r"[QHW]?\d[\d\W]*([QHW]\d+)?", each) for each in labels):
        return sorted(labels, key=lambda each: [float(number) for number in re.findall(r"\d+", each)])
    return []


def _coarsen(summary: Summary, field: str, most: int) -> float:
    """Round dates or numbers down to about `most` steps. Return the step's width, or 0 for dates."""
    values, step = summary.marks[field], 0.0
    if values.dtype == pl.Datetime:
        low, high = _extent(values.dt.epoch("s"))
        unit = next((unit for unit, seconds in _SECONDS.items() if (high - low) / seconds < most), "year")
        values = values.dt.truncate(_EVERY[unit])
        setattr(summary, f"{field}_title", f"{getattr(summary, f'{field}_title')} ({unit})")
    else:
        values, step = _bins(values, most)
        summary.notes.append(f"{getattr(summary, f'{field}_title')} is grouped in steps of {figure(step)}.")
    summary.marks = summary.marks.with_columns(values.alias(field))
    return step


def _bins(values: pl.Series, most: int) -> tuple[pl.Series, float]:
    """Return the start of each value's bin, and the bins' width, which is a round number."""
    low, high = _extent(values)
    least = (high - low) / most or 1
    power = 10.0 ** math.floor(math.log10(least))
    step = next(power * each for each in (1, 2, 5, 10) if power * each >= least)
    step = max(step, 1) if (values % 1 == 0).all() else step
    # Without the rounding, 0.3 / 0.1 would fall just short of 3.
    return ((values / step).round(9).floor() * step).round_sig_figs(14), step


def _is_short_run(values: pl.Series) -> bool:
    """Return whether the values are a few consecutive whole numbers, like 1 to 5, which need no bins."""
    low, high = _extent(values)
    return high - low < 20 and values.n_unique() == high - low + 1 and bool((values % 1 == 0).all())


def _are_many_days(values: pl.Series) -> bool:
    return (
        values.dtype == pl.Datetime
        and values.n_unique() > MAX_DAYS
        and values.dt.truncate("1d").equals(values)
    )


def _extent(values: pl.Series) -> tuple[float, float]:
    return values.min(), values.max()  # type: ignore[return-value]


def _date_labels(dates: pl.Series) -> pl.Series:
    """Format dates in the shortest form that loses nothing."""
    spellings = {"1y": "%Y", "1mo": "%b %Y", "1d": "%Y-%m-%d", "1m": "%Y-%m-%d %H:%M"}
    exact = (spelling for every, spelling in spellings.items() if dates.dt.truncate(every).equals(dates))
    return dates.dt.strftime(next(exact, "%Y-%m-%d %H:%M:%S%.f"))
