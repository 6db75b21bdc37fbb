"""Choose the kind of chart and its columns, filling in whatever the caller did not specify."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from msgspec import Struct

from ferrule import ToolError
from ferrule.builtin.visualiser.columns import Column

MAX_SERIES = 10
TOTAL = "(sub-?)?(totals?|summe|gesamt|insgesamt|totale|totaal|итого|всего|合計|合计)"
_PERIODS = "year|yr|jahr|année|año|month|week|day|hour|quarter|epoch|step"
_NOT_ADDITIVE = (
    "avg|average|mean|median|rate|ratio|percent|pct|price|score|rating|age|temp|temperature|humidity|speed"
    "|latency|ms|height|length|width|loss|accuracy"
)


class Plan(Struct):
    kind: str
    x: Column
    measures: list[Column]
    """These are the columns for y. If there are none, rows are counted. If several, each is a series."""
    series: Column | None
    aggregate: str | None
    passed_over: list[Column]
    """These other columns could have been chosen for y."""

    @property
    def columns(self) -> list[Column]:
        return [self.x, *self.measures, *filter(None, [self.series])]

    @property
    def is_wide(self) -> bool:
        """Return whether the table has a row for each line to draw, and a column for each year."""
        return self.x.kind == "text" and _are_years(self.kind, self.measures)

    @property
    def usual_aggregate(self) -> str:
        return "sum" if self.measures else "count"

    @property
    def may_not_add_up(self) -> bool:
        """Return whether a sum could be meaningless, as a sum of prices or percentages is."""
        levels = [column for column in self.measures if column.unit == "%" or column.is_named(_NOT_ADDITIVE)]
        is_share = self.kind in ("donut", "treemap", "sankey")
        return not is_share and not all(column.is_named(TOTAL) for column in levels)


def choose(
    columns: list[Column],
    kind: str | None,
    x_name: str | None,
    y_names: Sequence[str],
    series_name: str | None,
    aggregate: str | None,
) -> Plan:
    x, series = (_find(columns, name) if name else None for name in (x_name, series_name))
    measures = [_find(columns, name) for name in dict.fromkeys(y_names)]
    if len(measures) == 1:
        # Callers often name the axes as they will be seen.
        is_label = measures[0].kind != "number" or is_period(measures[0])
        is_across = x is not None and x.kind == "number" and not is_period(x)
        if kind in ("heatmap", "sankey") and not series and (is_label or is_across):
            series = measures.pop()
        elif x and is_across and measures[0].kind != "number" and kind != "scatter":
            x, measures = measures[0], [x]
    if kind == "histogram" and measures and not x:
        x = measures.pop(0)
    free = [each for each in columns if each not in (x, series, *measures)]
    is_open = not (x and measures)
    kind = kind or _kind(free, x, measures, series)
    x = x or _x(kind, free)
    free = [each for each in free if each is not x]
    passed_over = []
    if aggregate == "count" or kind == "histogram":
        measures = []
    elif not measures:
        measures = _measures(kind, free)[: 1 if series else None]
        passed_over = [each for each in quantities_of(free) if each not in measures]
    if not series and len(measures) < 2 and (is_open or kind in ("heatmap", "sankey")):
        series = _series(kind, x, [each for each in free if each not in measures])
    return _checked(Plan(kind, x, measures, series, aggregate, passed_over), columns)


def _find(columns: list[Column], name: str) -> Column:
    found = [each for each in columns if each.name == name]
    found = found or [each for each in columns if each.name.casefold() == name.strip().casefold()]
    if found:
        return found[0]
    near = get_close_matches(name, [each.name for each in columns], 1)
    raise ToolError(
        f"No column {name!r} has values.{f' Did you mean {near[0]!r}?' if near else ''} {_listing(columns)}"
    )


def _listing(columns: list[Column]) -> str:
    return f"The columns are {', '.join(f'{each.name[:60]} ({each.kind})' for each in columns[:40])}."


def is_period(column: Column) -> bool:
    """Return whether a column holds dates, or whole numbers that count time, such as years."""
    if column.kind != "number":
        return column.kind == "date"
    return column.is_named(f"^(fiscal )?({_PERIODS})$") and bool((column.values % 1 == 0).all())


def quantities_of(columns: list[Column]) -> list[Column]:
    numbers = [each for each in columns if each.kind == "number" and not is_period(each)]
    numbers = [each for each in numbers if not each.is_named("id|zip|code") and each.name != "#"]
    return [each for each in numbers if not each.is_named("^(index|no|column 1)$")] or numbers


def _texts(columns: list[Column]) -> list[Column]:
    """Return the text columns that tell rows apart. Those with many values, like order ids, come last."""
    texts = [
        each for each in columns if each.kind == "text" and (len(each.values) == 1 or _distinct(each) > 1)
    ]
    return sorted(texts, key=lambda each: _distinct(each) > 50)


def _are_years(kind: str, columns: list[Column]) -> bool:
    is_year = [re.fullmatch(r"(19|20)\d\d", each.name) for each in columns]
    return kind in ("line", "area") and len(columns) > 1 and all(is_year)


def _distinct(column: Column) -> int:
    return column.values.n_unique()


def _kind(free: list[Column], x: Column | None, measures: list[Column], series: Column | None) -> str:
    quantities, texts = measures or quantities_of(free), _texts(free)
    if x:
        if x.kind == "text":
            return "bar"
        if is_period(x):
            return "line"
        return "scatter" if measures else "histogram"
    if len(texts) > 1 and texts[0].is_named("^(source|from)$") and texts[1].is_named("^(target|to)$"):
        return "sankey"
    if any(is_period(each) and _distinct(each) > 2 for each in free):
        return "line"
    is_sample = len(free[0].values) > 30 if free else False
    if len(quantities) > 1 and not measures and (is_sample or not texts):
        return "scatter"
    if len(texts) > 1 and not series and all(6 < _distinct(each) <= 50 for each in texts[:2]):
        return "heatmap"
    return "bar" if texts or any(map(is_period, free)) else "histogram"


def _x(kind: str, free: list[Column]) -> Column:
    periods = sorted(filter(is_period, free), key=lambda each: (_distinct(each) < 2, each.kind != "date"))
    quantities, texts = quantities_of(free), _texts(free)
    if kind == "histogram":
        candidates = quantities
    elif kind == "scatter":
        candidates = quantities if len(quantities) > 1 else periods
    else:
        candidates = periods + texts if kind in ("line", "area") else texts + periods
    if not candidates + free:
        raise ToolError(f"A {kind} chart needs a column for x, and the table has no other.")
    return (candidates + free)[0]


def _measures(kind: str, free: list[Column]) -> list[Column]:
    """Return the first quantity, and the others too if they are close enough in size to share its axis."""
    quantities = quantities_of(free)
    if quantities and not quantities[0].is_named(TOTAL):  # A total would be stacked on its own parts.
        quantities = [each for each in quantities if not each.is_named(f"^(grand )?{TOTAL}")]
    if _are_years(kind, quantities):
        return quantities
    sizes = [each.values.abs().mean() for each in quantities]
    alike = [
        each
        for each, size in zip(quantities, sizes, strict=True)
        if each.unit == quantities[0].unit and sizes[0] / 8 <= size <= sizes[0] * 8  # type: ignore[operator]
    ]
    if kind == "radar" or (kind == "heatmap" and not _texts(free) and not any(map(is_period, free))):
        return quantities
    has_groups = any(_distinct(each) <= MAX_SERIES for each in _texts(free))
    return quantities[:1] if has_groups or kind not in ("bar", "line", "area") else alike[:MAX_SERIES]


def _series(kind: str, x: Column, free: list[Column]) -> Column | None:
    groups = _texts(free) + [each for each in free if is_period(each) and not is_period(x)]
    if kind not in ("heatmap", "sankey"):
        # Where x already tells the rows apart, another column would only split one line into pieces.
        splits = kind in ("scatter", "treemap") or (kind != "histogram" and _distinct(x) < len(x.values))
        groups = [each for each in groups if splits and 1 < _distinct(each) <= MAX_SERIES and kind != "donut"]
    return groups[0] if groups else None


def _checked(plan: Plan, columns: list[Column]) -> Plan:
    kind, many = plan.kind, len(plan.measures) > 1
    faults = {
        "needs numbers for y": any(each.kind != "number" for each in plan.measures)
        or (not plan.measures and (kind == "scatter" or plan.aggregate not in (None, "count"))),
        "needs numbers for x": kind == "histogram" and plan.x.kind != "number",
        "needs numbers or dates for x": kind == "scatter" and plan.x.kind == "text",
        "needs a second column of labels, as series": kind in ("heatmap", "sankey")
        and not (plan.series or many),
        "takes several columns for y, or a series, but not both": many and plan.series,
        "takes one column for y, and no series": kind == "donut" and (many or plan.series),
    }
    for column in plan.columns:
        if column.problem:
            raise ToolError(column.problem)
    for fault, holds in faults.items():
        if holds:
            raise ToolError(f"This {kind} chart {fault}. {_listing(columns)}")
    return plan
