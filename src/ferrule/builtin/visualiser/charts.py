"""Build the Vega-Lite spec of each kind of chart that has a mark of its own in Vega-Lite."""

from typing import Any

import polars as pl
from msgspec.structs import replace

from ferrule.builtin.visualiser.plan import is_period
from ferrule.builtin.visualiser.style import HEIGHT, WIDTH, Spec
from ferrule.builtin.visualiser.summary import Summary, are_whole_days

FEW_STEPS = 40
CHARACTER_WIDTH = 7.5
# Left to itself, Vega-Lite would describe each mark by an expression that quotes the titles.
_TOOLTIP = {"tooltip": {"field": "tip"}, "description": {"field": "tip"}}
_ZOOM = {"name": "zoom", "bind": "scales", "select": {"type": "interval", "zoom": "wheel![event.shiftKey]"}}
_HIGHLIGHT = {"name": "highlight", "bind": "legend", "select": {"type": "point", "fields": ["series"]}}
# Vega's own ticks would give "Tue 05", and months with no year.
_DATE_TICKS = {"quarter": "%b %Y", "month": "%b %Y", "week": "%-d %b", "date": "%-d %b"}
_DATE_TICKS |= {"hours": "%H:%M", "minutes": "%H:%M", "seconds": "%H:%M:%S"}


def bar(summary: Summary) -> Spec:
    labels = summary.labels("x")
    bars = len(labels) * len(summary.labels("series"))
    is_stacked = bars > 24 and summary.plan.series is not None and summary.is_additive
    slots = len(labels) if is_stacked else bars
    width = min(WIDTH, 200 + 70 * slots)
    is_upright = summary.plan.x.kind != "text" or _fit_side_by_side(labels, len(labels), width)
    along, across = ("x", "y") if is_upright else ("y", "x")
    encoding = {
        along: _label_axis(summary, "x", is_upright, width),
        **_value_axis(summary, across, is_stacked),
    }
    encoding[along]["scale"] |= {"paddingInner": 0.22, "paddingOuter": 0.15}
    if summary.has_series and not is_stacked:
        encoding[f"{along}Offset"] = {"field": "slot", "type": "ordinal"}
        # With no order given, Vega-Lite would write the labels into an expression to find one.
        encoding["order"] = {"field": "slot"}
    if (summary.data["y"] < 0).any():
        encoding[across]["scale"] = {"padding": 20 if is_upright else 70, "nice": False}
    chart = _chart(summary, encoding, [series_layer(summary, type="bar")])
    values = [record["value"] for record in chart["data"]["values"]]
    sign = "(datum.y < 0 ? -1 : 1)"
    if is_upright and not is_stacked and _fit_side_by_side(values, slots, width):
        chart["layer"].append(_text_layer("value", dy={"expr": f"-9 * {sign}"}))
    elif not is_upright and not is_stacked and slots <= 33:
        align = {"expr": "datum.y < 0 ? 'right' : 'left'"}
        chart["layer"].append(_text_layer("value", dx={"expr": f"5 * {sign}"}, align=align))
    return chart | ({"width": width} if is_upright else {"height": min(700, 60 + 22 * slots)})


def line(summary: Summary) -> Spec:
    encoding = {"x": _x_axis(summary), **_value_axis(summary, "y", is_stacked=False)}
    encoding["y"]["scale"] = {"zero": False}
    points = _point_layer(summary, is_visible=summary.data["x"].n_unique() <= FEW_STEPS)
    return _chart(summary, encoding, [series_layer(summary, type="line", strokeWidth=1.8), points])


def area(summary: Summary) -> Spec:
    is_stacked = summary.is_additive or not summary.has_series
    if is_stacked:
        # A series with no rows at some point adds nothing to the stack there.
        data = summary.data
        grid = data.select("x").unique().join(data.select("series").unique(), how="cross")
        filled = grid.join(data, on=["x", "series"], how="left").with_columns(pl.col("y").fill_null(0))
        summary = replace(summary, data=filled.sort("x", "series"))
    fill = series_layer(summary, type="area", line=not is_stacked, fillOpacity=0.85 if is_stacked else 0.2)
    encoding = {"x": _x_axis(summary), **_value_axis(summary, "y", is_stacked)}
    return _chart(summary, encoding, [fill, _point_layer(summary, is_visible=False)])


def scatter(summary: Summary) -> Spec:
    points = series_layer(summary, type="circle", size=60 if summary.data.height < 300 else 22)
    points["params"].append(_ZOOM)
    if (summary.data["rows"] > 1).any():
        shade = {"type": "log", "range": [0.25, 1]}
        points["encoding"]["fillOpacity"] = {
            "field": "rows",
            "type": "quantitative",
            "scale": shade,
            "legend": None,
        }
    encoding = {"x": _x_axis(summary), **_value_axis(summary, "y", is_stacked=False)}
    for channel in encoding.values():
        channel["scale"] = channel.get("scale", {}) | {"zero": False, "nice": False, "padding": 12}
    return _chart(summary, encoding, [points])


def histogram(summary: Summary) -> Spec:
    if not summary.bin_width:
        return bar(summary)
    summary = replace(summary, data=summary.data.with_columns(end=pl.col("x") + summary.bin_width))
    x = _x_axis(summary) | {"bin": {"binned": True, "step": summary.bin_width}}
    x["axis"] |= {"format": ",.12~r"}
    encoding = {"x": x, "x2": {"field": "end"}, **_value_axis(summary, "y", is_stacked=True)}
    return _chart(summary, encoding, [series_layer(summary, type="bar")])


def heatmap(summary: Summary) -> Spec:
    column_count, row_count = len(summary.labels("x")), len(summary.labels("series"))
    has_both_signs = (summary.data["y"] < 0).any() and (summary.data["y"] > 0).any()
    scale = {"scheme": "redblue", "domainMid": 0} if has_both_signs else {"scheme": "blues"}
    colour = {"field": "y", "type": "quantitative", "title": summary.titles["y"], "scale": scale}
    cells = {"mark": {"type": "rect", "stroke": "white"}, "encoding": {"color": colour, **_TOOLTIP}}
    encoding = {
        "x": _label_axis(summary, "x", is_upright=True),
        "y": _label_axis(summary, "series", is_upright=False),
    }
    chart = _chart(summary, encoding, [cells])
    values = [cell["value"] for cell in chart["data"]["values"]]
    if row_count <= 25 and _fit_side_by_side(values, column_count):
        ink = {"expr": "luminance(scale('color', datum.y)) < 0.25 ? 'white' : 'black'"}
        chart["layer"].append(_text_layer("value", color=ink))
    return chart | {"height": min(44 * row_count, max(HEIGHT, 18 * row_count))}


def donut(summary: Summary) -> Spec:
    records, total = summary.records(), summary.data["y"].sum()
    for position, record in enumerate(records):
        share = record["y"] / total
        record |= {"order": position, "share": f"{share:.0%}" if share >= 0.02 else ""}
    scale = {"domain": [record["tip"] for record in records]}
    colour = {"field": "tip", "title": summary.titles["x"], "scale": scale}
    arc = {"type": "arc", "innerRadius": 85, "outerRadius": 145, "stroke": "white", "strokeWidth": 2}
    layers = [{"mark": arc, "encoding": {"color": colour, **_TOOLTIP}}, _text_layer("share", radius=165)]
    encoding = {"theta": {"field": "y", "type": "quantitative", "stack": True}, "order": {"field": "order"}}
    return {"data": {"values": records}, "encoding": encoding, "layer": layers, "width": 400, "height": 360}


def _chart(summary: Summary, encoding: Spec, layers: list[Spec]) -> Spec:
    if "x2" in encoding or "y2" in encoding:
        # The records come stacked, since Vega's own stacking fails on a label such as "constructor".
        top = pl.col("y").cum_sum().over("x", pl.col("y") < 0)
        summary = replace(summary, data=summary.data.with_columns(top=top, base=top - pl.col("y")))
    return {"data": {"values": summary.records()}, "encoding": encoding, "layer": layers}


def series_layer(summary: Summary, **mark: Any) -> Spec:
    """Return a layer in the series' colours. A click on the legend highlights one series."""
    layer: Spec = {"mark": mark, "encoding": {}, "params": []}
    if mark["type"] in ("line", "area"):
        mark["aria"] = False
    else:
        layer["encoding"] |= _TOOLTIP
    if summary.has_series:
        scale = {"domain": summary.labels("series")}
        layer["encoding"]["color"] = {
            "field": "series",
            "title": summary.titles["series"] or None,
            "scale": scale,
        }
        layer["encoding"]["opacity"] = {"condition": {"param": "highlight", "value": 1}, "value": 0.15}
        layer["params"].append(_HIGHLIGHT)
    return layer


def _point_layer(summary: Summary, is_visible: bool) -> Spec:
    """Return the points that carry a line's tooltips. They are always visible if a series has only one."""
    is_visible = is_visible or summary.data["series"].is_unique().any()
    points = series_layer(summary, type="circle", size=36, opacity=1, fillOpacity=int(is_visible))
    can_zoom = summary.data["x"].n_unique() > FEW_STEPS and summary.plan.x.kind != "text"
    return points | {"params": [_ZOOM] if can_zoom else []}


def _text_layer(field: str, **mark: Any) -> Spec:
    return {"mark": {"type": "text", **mark}, "encoding": {"text": {"field": field}, **_TOOLTIP}}


def _value_axis(summary: Summary, channel: str, is_stacked: bool) -> Spec:
    axis: Spec = {"tickCount": 6, "domain": False, "ticks": False}
    if (summary.data["y"] % 1 == 0).all():
        axis |= {"tickMinStep": 1, "format": ",.12~r"}
    value = {"field": "y", "type": "quantitative", "title": summary.titles["y"], "stack": None, "axis": axis}
    if is_stacked:
        return {channel: value | {"field": "top"}, f"{channel}2": {"field": "base"}}
    return {channel: value}


def _x_axis(summary: Summary) -> Spec:
    if summary.plan.x.kind == "text":
        return _label_axis(summary, "x", is_upright=True)
    values = summary.data["x"]
    axis: Spec = {"grid": False, "tickCount": 8, "labelOverlap": True, "labelSeparation": 10}
    x = {"field": "x", "title": summary.titles["x"], "axis": axis}
    if summary.plan.x.kind == "date":
        axis["format"] = _DATE_TICKS
        if values.n_unique() <= 12 and are_whole_days(values):
            axis["values"] = values.dt.epoch("ms").unique().sort().to_list()
        return x | {"type": "temporal", "scale": {"type": "utc"}}
    if is_period(summary.plan.x):
        axis |= {"format": "d", "tickMinStep": 1}
    return x | {"type": "quantitative", "scale": {"zero": False, "nice": False}}


def _label_axis(summary: Summary, field: str, is_upright: bool, width: int = WIDTH) -> Spec:
    labels = summary.labels(field)
    axis = {"labelAngle": 0, "labelOverlap": len(labels) > 40}
    if is_upright and not _fit_side_by_side(labels, len(labels), width):
        axis["labelAngle"] = -90 if len(labels) > 30 else -40
    title = summary.titles[field] if is_upright else None
    return {"field": field, "type": "nominal", "title": title, "scale": {"domain": labels}, "axis": axis}


def _fit_side_by_side(texts: list[str], count: int, width: int = WIDTH) -> bool:
    return (max(map(len, texts)) * CHARACTER_WIDTH + 4) * count <= width
