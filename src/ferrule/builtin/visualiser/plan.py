"""Choose the kind of chart and its columns, filling in whatever the caller did not specify."""

import re
from collections.abc import Sequence
from difflib import get_close_matches

from msgspec import Struct

from ferrule import ToolError
from ferrule.builtin.visualiser.columns import Column

MAX_SERIES = 10
SHARE_KINDS = ("donut", "treemap", "sankey")
TOTAL = "(sub-?)?(totals?|summe|gesamt|insgesamt|totale|totaal|итого|всего|合計|合计)"
_PERIOD = "^(fiscal )?(year|yr|jahr|année|año|month|week|day|hour|quarter|epoch|step)$"


class Plan(Struct):
    kind: str
    x: Column
    measures: list[Column]
    """These are the columns for y. If there are none, rows are counted. If several, each is a series."""
    series: Column | None
    aggregate: str | None
    passed_over: list[Column]
    """These other columns could have been meant for y."""

    @property
    def has_year_columns(self) -> bool:
        """Return whether the table has a row for each line to draw, and a column for each year."""
        return self.x.kind == "text" and _are_years(self.kind, self.measures)


def choose(
    columns: list[Column],
    kind: str | None,
    x_name: str | None,
    y_names: Sequence[str],
    series_name: str | None,
    aggregate: str | None,
) -> Plan:
    x = _find(columns, x_name) if x_name else None
    series = _find(columns, series_name) if series_name else None
    measures = [_find(columns, name) for name in dict.fromkeys(y_names)]
    if len(measures) == 1:
        # Callers often name the axes as they will be seen, with the labels as y.
        x_is_quantity = x is not None and _is_quantity(x)
        if kind in ("heatmap", "sankey") and not series and (x_is_quantity or not _is_quantity(measures[0])):
            series = measures.pop()
        elif x and x_is_quantity and measures[0].kind != "number" and kind != "scatter":
            x, measures = measures[0], [x]
    if kind == "histogram" and measures and not x:
        x = measures.pop(0)
    may_add_series = not x or not measures or kind in ("heatmap", "sankey")
    unused = [column for column in columns if column not in (x, series, *measures)]
    kind = kind or _default_kind(unused, x, measures, series)
    if x is None:
        x = _default_x(kind, unused)
        unused.remove(x)
    passed_over = []
    if aggregate == "count" or kind == "histogram":
        measures = []
    elif not measures:
        measures = quantities_of(unused)[:1] if series else _default_measures(kind, unused)
        passed_over = [column for column in quantities_of(unused) if column not in measures]
    if may_add_series and not series and len(measures) < 2:
        series = _default_series(kind, x, unused)
    if not measures and aggregate is None and kind != "histogram":
        # Rows are counted for want of numbers, which may only have been read as text, as 1.2M is.
        passed_over = [column for column in unused if column.kind == "text" and column is not series]
    plan = Plan(kind, x, measures, series, aggregate, passed_over)
    for column in filter(None, (x, *measures, series)):
        column.require_no_problem()
    for column in filter(None, (series,) if kind in ("scatter", "histogram") else (x, series)):
        column.require_one_spelling()
    if fault := _fault(plan):
        raise ToolError(f"This {kind} chart {fault}. {_listing(columns)}")
    return plan


def _fault(plan: Plan) -> str | None:
    """Return why the plan's columns do not suit its kind of chart, if they do not."""
    needs_measure = plan.kind == "scatter" or plan.aggregate not in (None, "count")
    has_several = len(plan.measures) > 1
    if any(column.kind != "number" for column in plan.measures) or (needs_measure and not plan.measures):
        return "needs numbers for y"
    is_one_row_each = plan.x.kind == "text" and plan.x.distinct_count == len(plan.x.values)
    if plan.passed_over and is_one_row_each and not (plan.measures or plan.series):
        return 'needs numbers for y, or aggregate="count", which would give 1 for every label'
    if plan.kind == "histogram" and plan.x.kind != "number":
        return "needs numbers for x"
    if plan.kind == "scatter" and plan.x.kind == "text":
        return "needs numbers or dates for x"
    if plan.kind in ("heatmap", "sankey") and not plan.series and not has_several:
        return "needs a second column of labels, as series"
    if plan.kind in SHARE_KINDS and plan.aggregate not in (None, "sum", "count"):
        return f"shows parts of a whole, so it takes a sum or a count. For a {plan.aggregate}, use bars"
    if plan.kind == "donut" and (has_several or plan.series):
        return "takes one column for y, and no series"
    if has_several and plan.series:
        return "takes several columns for y, or a series, but not both"
    return None


def _find(columns: list[Column], name: str) -> Column:
    by_name = {column.name.casefold(): column for column in columns}
    by_name |= {column.name: column for column in columns}  # An exact name wins.
    if column := by_name.get(name) or by_name.get(name.strip().casefold()):
        return column
    nearest = get_close_matches(name, [column.name for column in columns], 1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise ToolError(f"No column {name!r} has values.{hint} {_listing(columns)}")


def _listing(columns: list[Column]) -> str:
    descriptions = [f"{column.name[:60]} ({column.kind})" for column in columns[:40]]
    return f"The columns are {', '.join(descriptions)}."


def is_period(column: Column) -> bool:
    """Return whether a column holds dates, or whole numbers that count time, such as years."""
    if column.kind == "number":
        return column.is_named(_PERIOD) and (column.values % 1 == 0).all()
    return column.kind == "date"


def _is_quantity(column: Column) -> bool:
    return column.kind == "number" and not is_period(column)


def quantities_of(columns: list[Column]) -> list[Column]:
    """Return the columns of numbers that measure something, as opposed to periods and identifiers."""
    numbers = [column for column in columns if _is_quantity(column) and column.name != "#"]
    numbers = [column for column in numbers if not column.is_named("id|zip|code")]
    # An index usually numbers the rows, but it is a measure if the table has no other.
    return [column for column in numbers if not column.is_named("^(index|no|column 1)$")] or numbers


def _labels_of(columns: list[Column]) -> list[Column]:
    """Return the text columns that tell rows apart. Those with many values, like order ids, come last."""
    texts = [column for column in columns if column.kind == "text"]
    varied = [column for column in texts if column.distinct_count > 1 or len(column.values) == 1]
    return sorted(varied, key=lambda column: column.distinct_count > 50)


def _are_years(kind: str, columns: list[Column]) -> bool:
    is_year = [re.fullmatch(r"(19|20)\d\d", column.name) for column in columns]
    return kind in ("line", "area") and len(columns) > 1 and all(is_year)


def _default_kind(
    unused: list[Column], x: Column | None, measures: list[Column], series: Column | None
) -> str:
    if x and is_period(x):
        return "line"
    if x and x.kind == "number":
        return "scatter" if measures else "histogram"
    if x:
        return "bar"
    labels, periods = _labels_of(unused), list(filter(is_period, unused))
    if len(labels) > 1 and labels[0].is_named("^(source|from)$") and labels[1].is_named("^(target|to)$"):
        return "sankey"
    if any(column.distinct_count > 2 for column in periods):
        return "line"
    if len(quantities_of(unused)) > 1 and not measures and (len(unused[0].values) > 30 or not labels):
        return "scatter"
    if len(labels) > 1 and not series and all(6 < column.distinct_count <= 50 for column in labels[:2]):
        return "heatmap"
    return "bar" if labels or periods else "histogram"


def _default_x(kind: str, unused: list[Column]) -> Column:
    if not unused:
        raise ToolError(f"A {kind} chart needs a column for x, and the table has no other.")
    periods = [column for column in unused if is_period(column)]
    # Periods that vary come first, and among those, dates come before numbers.
    periods.sort(key=lambda column: (column.distinct_count < 2, column.kind != "date"))
    quantities = quantities_of(unused)
    if kind == "histogram" or (kind == "scatter" and len(quantities) > 1):
        candidates = quantities
    elif kind in ("line", "area", "scatter"):
        candidates = periods + _labels_of(unused)
    else:
        candidates = _labels_of(unused) + periods
    return (candidates or unused)[0]


def _default_measures(kind: str, unused: list[Column]) -> list[Column]:
    """Return the first quantity, and the others too if they can share its axis."""
    quantities, labels = quantities_of(unused), _labels_of(unused)
    if quantities and not quantities[0].is_named(TOTAL):  # A total would be stacked on its own parts.
        quantities = [column for column in quantities if not column.is_named(f"^(grand )?{TOTAL}")]
    is_matrix = kind == "heatmap" and not labels and not any(map(is_period, unused))
    if kind == "radar" or is_matrix or _are_years(kind, quantities):
        return quantities
    if kind not in ("bar", "line", "area") or any(column.distinct_count <= MAX_SERIES for column in labels):
        return quantities[:1]
    return [column for column in quantities if _can_share_axis(quantities[0], column)][:MAX_SERIES]


def _can_share_axis(first: Column, second: Column) -> bool:
    small, large = sorted([_mean_size(first), _mean_size(second)])
    return first.unit == second.unit and large <= small * 8


def _mean_size(column: Column) -> float:
    return float(column.values.abs().sum()) / column.values.count()


def _default_series(kind: str, x: Column, unused: list[Column]) -> Column | None:
    groups = _labels_of(unused)
    if not is_period(x):
        groups += filter(is_period, unused)
    if kind in ("heatmap", "sankey"):
        return groups[0] if groups else None
    # Where x already tells the rows apart, another column would only split one line into pieces.
    x_repeats = x.distinct_count < len(x.values)
    if kind in ("scatter", "treemap") or (x_repeats and kind not in ("histogram", "donut")):
        return next((column for column in groups if 1 < column.distinct_count <= MAX_SERIES), None)
    return None
