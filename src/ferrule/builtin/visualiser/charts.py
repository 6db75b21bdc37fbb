"""Build the specs for the kinds of chart that Vega-Lite supports."""

from typing import Any

import polars as pl
from msgspec.structs import replace

from ferrule.builtin.visualiser.plan import is_period
from ferrule.builtin.visualiser.style import COLOURS, HEIGHT, INK, MUTED, WIDTH, Spec
from ferrule.builtin.visualiser.summary import Summary

FEW_STEPS = 40
# Vega's own ticks would give "Tue 05", and months with no year.
_DATE_TICK = """utcFormat(datum.value,
    utcseconds(datum.value) ? '%H:%M:%S' : utchours(datum.value) + utcminutes(datum.value) ? '%H:%M' : DAY)"""
# Left to itself, Vega-Lite would describe each mark by an expression that quotes the titles.
_TOLD = {"tooltip": {"field": "tip"}, "description": {"field": "tip"}}
_ZOOM = {"name": "zoom", "bind": "scales", "select": {"type": "interval", "zoom": "wheel![event.shiftKey]"}}
_PICK = {"name": "pick", "bind": "legend", "select": {"type": "point", "fields": ["series"]}}


def bar(summary: Summary) -> Spec:
    labels, series = summary.labels("x"), summary.labels("series")
    bars = len(labels) * len(series)
    is_stacked = summary.has_series and summary.additive and bars > 24 and len(summary.plan.measures) < 2
    is_upright = summary.plan.x.kind != "text" or _fit_across(labels)
    along, across = ("x", "y") if is_upright else ("y", "x")
    encoding = {along: _labels(summary, "x", is_upright), **_amount(summary, across, is_stacked)}
    encoding[along]["scale"] |= {"paddingInner": 0.22, "paddingOuter": 0.15}
    encoding[along]["axis"] |= {"domain": not (summary.marks["y"] < 0).any()}
    if summary.has_series and not is_stacked:
        encoding[f"{along}Offset"] = {"field": "slot", "type": "ordinal"}
        # With no order given, Vega-Lite would write the labels into an expression to find one.
        encoding["order"] = {"field": "slot"}
    slots = len(labels) if is_stacked else bars
    layers = [_marks(summary, {"type": "bar"})]
    if not is_stacked and slots * (8 * _longest_value(summary) if is_upright else 18) <= WIDTH:
        sign = "(datum.y < 0 ? -1 : 1)"
        place = {"dy": {"expr": f"-9 * {sign}"}}
        if not is_upright:
            place = {"dx": {"expr": f"5 * {sign}"}, "align": {"expr": "datum.y < 0 ? 'right' : 'left'"}}
        layers.append(_text("value", color=INK, **place))
        if (summary.marks["y"] < 0).any():
            encoding[across]["scale"] = {"padding": 20 if is_upright else 50}
    size = {"width": min(WIDTH, 200 + 70 * slots)} if is_upright else {"height": min(700, 60 + 22 * slots)}
    return _chart(summary, encoding, layers) | size


def line(summary: Summary) -> Spec:
    encoding = {"x": _position(summary), **_amount(summary, "y", stacked=False)}
    encoding["y"]["scale"] = {"zero": False}
    stroke = _marks(summary, {"type": "line", "strokeWidth": 2 if summary.marks.height < 400 else 1.3})
    return _chart(summary, encoding, [stroke, _points(summary, summary.marks["x"].n_unique() <= FEW_STEPS)])


def area(summary: Summary) -> Spec:
    is_stacked = summary.additive or not summary.has_series
    if is_stacked:
        # A series with no rows at some point adds nothing to the stack there.
        marks = summary.marks
        grid = marks.select("x").unique().join(marks.select("series").unique(), how="cross")
        filled = grid.join(marks, on=["x", "series"], how="left").with_columns(pl.col("y").fill_null(0))
        summary = replace(summary, marks=filled.sort("x", "series"))
    fill = _marks(
        summary, {"type": "area", "line": not is_stacked, "fillOpacity": 0.85 if is_stacked else 0.2}
    )
    encoding = {"x": _position(summary), **_amount(summary, "y", is_stacked)}
    return _chart(summary, encoding, [fill, _points(summary, shown=False)])


def scatter(summary: Summary) -> Spec:
    count = summary.marks.height
    points = _marks(summary, {"type": "circle", "size": 60 if count < 300 else 22, "fillOpacity": 0.75})
    points["params"].append(_ZOOM)
    if (summary.marks["rows"] > 1).any():
        shade = {"type": "log", "range": [0.25, 1]}
        points["encoding"]["fillOpacity"] = {
            "field": "rows",
            "type": "quantitative",
            "scale": shade,
            "legend": None,
        }
    x, y = _position(summary), _amount(summary, "y", stacked=False)["y"]
    x["scale"] |= {"padding": 12}
    x["axis"] |= {"grid": True}
    return _chart(
        summary, {"x": x, "y": y | {"scale": {"zero": False, "nice": False, "padding": 12}}}, [points]
    )


def histogram(summary: Summary) -> Spec:
    if not summary.step:
        return bar(summary)
    x = _position(summary) | {"bin": {"binned": True, "step": summary.step}}
    x["axis"] |= {"format": ",.12~r", "labelOverlap": True, "labelSeparation": 10}
    encoding = {"x": x, "x2": {"field": "end"}, **_amount(summary, "y", stacked=True)}
    chart = _chart(summary, encoding, [_marks(summary, {"type": "bar"})])
    for record in chart["data"]["values"]:
        record["end"] = record["x"] + summary.step
    return chart


def heatmap(summary: Summary) -> Spec:
    columns, rows = summary.labels("x"), summary.labels("series")
    values = summary.marks["y"]
    diverges = (values < 0).any() and (values > 0).any()
    scale: Spec = {"scheme": "blues", "nice": True}
    if diverges:
        scale |= {"scheme": "redblue", "domainMid": 0}
    legend = {"gradientLength": 140, "tickCount": 4, **_figures(values)}
    colour = {
        "field": "y",
        "type": "quantitative",
        "title": summary.y_title,
        "scale": scale,
        "legend": legend,
    }
    layers = [{"mark": {"type": "rect", "stroke": "white"}, "encoding": {"color": colour, **_TOLD}}]
    if len(columns) * 8 * _longest_value(summary) <= WIDTH and len(rows) <= 25:
        ink = {"expr": "luminance(scale('color', datum.y)) < 0.25 ? 'white' : 'black'"}
        layers.append(_text("value", color=ink))
    encoding = {"x": _labels(summary, "x", upright=True), "y": _labels(summary, "series", upright=False)}
    for axis in encoding.values():
        axis["axis"] |= {"domain": False}
    return _chart(summary, encoding, layers) | {"height": min(44 * len(rows), max(HEIGHT, 18 * len(rows)))}


def donut(summary: Summary) -> Spec:
    records, total = summary.records(), summary.marks["y"].sum()
    for position, each in enumerate(records):
        share = each["y"] / total
        each |= {"series": each["tip"], "order": position, "share": f"{share:.0%}" if share >= 0.02 else ""}
    ring = _marks(
        summary, {"type": "arc", "innerRadius": 85, "outerRadius": 145, "stroke": "white", "strokeWidth": 2}
    )
    scale = {"domain": [each["series"] for each in records]}
    legend = {"labelLimit": 320, "labelFontSize": 13}
    ring["encoding"]["color"] = {
        "field": "series",
        "title": summary.x_title,
        "scale": scale,
        "legend": legend,
    }
    shares = _text("share", radius=165, color=MUTED, fontSize=13, fontWeight="bold")
    encoding = {"theta": {"field": "y", "type": "quantitative", "stack": True}, "order": {"field": "order"}}
    chart = _chart(summary, encoding, [ring, shares])
    return chart | {"data": {"values": records}, "width": 400, "height": 360}


def _chart(summary: Summary, encoding: Spec, layers: list[Spec]) -> Spec:
    return {"data": {"values": summary.records()}, "encoding": encoding, "layer": layers}


def _marks(summary: Summary, mark: Spec) -> Spec:
    """Return a layer in the series' colours. Clicking the legend highlights one series."""
    is_path = mark["type"] in ("line", "area")
    mark, encoding = (mark | {"aria": False}, {}) if is_path else (mark, dict[str, Any](_TOLD))
    if not summary.has_series:
        return {"mark": mark | {"color": COLOURS[0]}, "encoding": encoding, "params": []}
    scale = {"domain": summary.labels("series")}
    encoding["color"] = {"field": "series", "title": summary.series_title or None, "scale": scale}
    encoding["opacity"] = {"condition": {"param": "pick", "value": 1}, "value": 0.15}
    return {"mark": mark, "encoding": encoding, "params": [_PICK]}


def _points(summary: Summary, shown: bool) -> Spec:
    """Return the layer of points that carries a line's tooltips.

    The points are always visible if some series has a single point, and so has no line.
    """
    shown = shown or (summary.marks.group_by("series").len()["len"] == 1).any()
    points = _marks(summary, {"type": "circle", "size": 36, "opacity": 1, "fillOpacity": int(shown)})
    can_zoom = summary.marks["x"].n_unique() > FEW_STEPS and summary.plan.x.kind != "text"
    return points | {"params": [_ZOOM] * can_zoom}


def _text(field: str, **mark: Any) -> Spec:
    return {"mark": {"type": "text", **mark}, "encoding": {"text": {"field": field}, **_TOLD}}


def _figures(values: pl.Series) -> Spec:
    """Return axis settings that abbreviate the ticks, as in 2M, if the values reach the millions."""
    is_large = (values.abs() >= 1e6).any() and (values.abs() < 1e15).all()
    return {"labelExpr": "replace(format(datum.value, '.9~s'), 'G', 'B')"} if is_large else {}


def _amount(summary: Summary, channel: str, stacked: bool) -> Spec:
    axis: Spec = {"tickCount": 6, "domain": False, "ticks": False, "labelFlush": False}
    axis |= _figures(summary.marks.group_by("x").agg(pl.sum("y"))["y"] if stacked else summary.marks["y"])
    if (summary.marks["y"] % 1 == 0).all():
        axis |= {"tickMinStep": 1, "format": ",.12~r"}
    amount = {"field": "y", "type": "quantitative", "title": summary.y_title, "stack": None, "axis": axis}
    # The records come stacked, since Vega's own stacking fails on a label such as "constructor".
    if stacked:
        return {channel: amount | {"field": "top"}, f"{channel}2": {"field": "base"}}
    return {channel: amount}


def _position(summary: Summary) -> Spec:
    x, values = summary.plan.x, summary.marks["x"]
    if x.kind == "text":
        labels = _labels(summary, "x", upright=True)
        labels["axis"] |= {"labelOverlap": values.n_unique() > 30}
        return labels
    axis: Spec = {"grid": False, "tickCount": 8, "labelFlush": False}
    if x.kind == "date":
        if values.n_unique() <= 12 and values.dt.truncate("1d").equals(values):
            axis |= {"values": values.dt.epoch("ms").unique().sort().to_list()}
        axis |= {"labelExpr": _DATE_TICK.replace("DAY", _day_tick(values)), "labelSeparation": 10}
        return {
            "field": "x",
            "type": "temporal",
            "title": summary.x_title,
            "scale": {"type": "utc"},
            "axis": axis,
        }
    axis |= {"format": "d", "tickMinStep": 1} if is_period(x) else _figures(values)
    scale = {"zero": False, "nice": False}
    return {"field": "x", "type": "quantitative", "title": summary.x_title, "scale": scale, "axis": axis}


def _day_tick(dates: pl.Series) -> str:
    """Return a Vega expression for the date format of a tick at midnight."""
    days = (dates.max() - dates.min()).days  # type: ignore[operator,union-attr]
    if days < 28 or (days < 120 and (dates.dt.day() > 1).any()):
        return "'%-d %b'"
    year = "'%Y'" if days > 1800 else "'%b %Y'"
    return f"utcdate(datum.value) > 1 ? '%-d %b %Y' : utcmonth(datum.value) ? '%b %Y' : {year}"


def _labels(summary: Summary, field: str, upright: bool) -> Spec:
    labels = summary.labels(field)
    slant = -90 if len(labels) > 30 else -40
    axis = {
        "ticks": False,
        "labelPadding": 8,
        "labelAngle": slant if upright and not _fit_across(labels) else 0,
    }
    title = getattr(summary, f"{field}_title") if upright else None
    return {"field": field, "type": "nominal", "title": title, "scale": {"domain": labels}, "axis": axis}


def _fit_across(labels: list[str]) -> bool:
    return max(map(len, labels)) * 7 + 6 <= min(WIDTH, 200 + 70 * len(labels)) / len(labels)


def _longest_value(summary: Summary) -> int:
    return max(len(each["value"]) for each in summary.records())
