"""Build treemaps and radar charts in plain Vega, since Vega-Lite lacks them."""

import math
from typing import Any

from ferrule import ToolError
from ferrule.builtin.visualiser.style import COLOURS, GRID, INK, MUTED, Spec
from ferrule.builtin.visualiser.summary import Summary, figure

RADIUS = 165
_SERIES_COLOUR = {"scale": "colour", "field": "series"}


def treemap(summary: Summary) -> Spec:
    series = summary.labels("series")
    tree: list[Spec] = [{"id": -1}, *({"id": -2 - position, "parent": -1} for position in range(len(series)))]
    for id, each in enumerate(summary.records()):
        tree.append(
            each
            | {"id": id, "parent": -2 - series.index(each["series"]), "label": each["x"], "size": each["y"]}
        )
    layout = {
        "type": "treemap",
        "field": "size",
        "sort": {"field": "value", "order": "descending"},
        "as": ["left", "top", "right", "bottom", "depth", "children"],
        "size": [{"signal": "width"}, {"signal": "height"}],
        "ratio": 1.3,
        "round": True,
    }
    data = [
        {
            "name": "tree",
            "values": tree,
            "transform": [{"type": "stratify", "key": "id", "parentKey": "parent"}, layout],
        },
        {"name": "tiles", "source": "tree", "transform": [{"type": "filter", "expr": "datum.id >= 0"}]},
    ]
    box = {"x": field("left"), "x2": field("right"), "y": field("top"), "y2": field("bottom")}
    marks = [
        mark("rect", "tiles", **box, fill=_SERIES_COLOUR, stroke="white", strokeWidth=2, tooltip=field("tip"))
    ]
    for name, drop, weight in (("label", 19, "bold"), ("value", 35, "normal")):
        # A name may be cut short, but a figure is shown whole or not at all.
        room = "44" if name == "label" else "12 + 7 * length(datum.value)"
        fits = f"datum.right - datum.left > {room} && datum.bottom - datum.top > {drop + 6}"
        text = {
            "text": {"signal": f"{fits} ? datum.{name} : ''"},
            "limit": {"signal": "datum.right - datum.left - 12"},
        }
        place = {"x": field("left"), "y": field("top"), "dx": 7, "dy": drop}
        marks.append(mark("text", "tiles", **text, **place, fill="white", fontWeight=weight))
    return {"data": data, "marks": marks, "width": 640, "height": 400} | _legend(summary.series_title, series)


def radar(summary: Summary) -> Spec:
    records, spokes, shapes = summary.records(), summary.labels("x"), summary.labels("series")
    title = summary.series_title
    if len(summary.plan.measures) > 2 and len(spokes) <= len(COLOURS) and len(spokes) < len(shapes):
        # The table has a row for each item and a column for each trait, so the traits are the spokes.
        spokes, shapes, title = shapes, spokes, summary.x_title
        records = [each | {"x": each["series"], "series": each["x"]} for each in records]
    if len(spokes) < 3:
        raise ToolError(f"A radar chart needs three or more labels in {summary.x_title}. Use a bar chart.")
    highest = max(each["y"] for each in records)
    power = 10 ** math.floor(math.log10(highest / 5))
    step = next(power * each for each in (1, 2, 2.5, 5, 10) if power * each * 5 >= highest)
    levels = [step * each for each in range(1, math.ceil(highest / step) + 1)]

    def at(spoke: str, value: float, margin: float = 0) -> Spec:
        angle, reach = math.tau * spokes.index(spoke) / len(spokes), RADIUS * value / levels[-1] + margin
        return {"left": round(reach * math.sin(angle), 2), "top": round(-reach * math.cos(angle), 2)}

    def outline(corners: list[Spec]) -> str:
        return "M" + "L".join(f"{each['left']},{each['top']}" for each in corners) + "Z"

    points = [each | at(each["x"], each["y"]) for each in records]
    points.sort(key=lambda each: spokes.index(each["x"]))
    web = [outline([at(spoke, level) for spoke in spokes]) for level in levels]
    web += [outline([at(spoke, 0), at(spoke, levels[-1])]) for spoke in spokes]
    data = {
        "web": [{"path": each} for each in web],
        "shapes": [
            {"series": name, "path": outline([each for each in points if each["series"] == name])}
            for name in shapes
        ],
        "points": points,
        "spokes": [at(spoke, levels[-1], 14) | {"text": spoke} for spoke in spokes],
        "levels": [at(spokes[0], level) | {"text": figure(level)} for level in levels],
    }
    centre = {"x": {"signal": "width / 2"}, "y": {"signal": "height / 2"}}
    place = {"x": {"signal": "width / 2 + datum.left"}, "y": {"signal": "height / 2 + datum.top"}}
    align = {"signal": "abs(datum.left) < 1 ? 'center' : datum.left > 0 ? 'left' : 'right'"}
    paint = {"stroke": _SERIES_COLOUR, "strokeWidth": 2, "fill": _SERIES_COLOUR, "fillOpacity": 0.12}
    marks = [
        mark("path", "web", **centre, path=field("path"), stroke=GRID),
        mark("path", "shapes", **centre, path=field("path"), **paint),
        mark("symbol", "points", **place, size=50, fill=_SERIES_COLOUR, tooltip=field("tip")),
        mark(
            "text",
            "spokes",
            **place,
            text=field("text"),
            align=align,
            baseline="middle",
            fill=INK,
            limit=130,
        ),
        mark("text", "levels", **place, text=field("text"), dx=6, dy=12, fontSize=10, fill=MUTED),
    ]
    return {"data": named(data), "marks": marks, "width": 520, "height": 2 * RADIUS + 50} | _legend(
        title, shapes
    )


def _legend(title: str, names: list[str]) -> Spec:
    scales = [{"name": "colour", "type": "ordinal", "domain": names, "range": "category"}]
    legend = {"fill": "colour"} | ({"title": title} if title else {})
    return {"scales": scales, "legends": [legend] if any(names) else []}


def field(name: str) -> Spec:
    return {"field": name}


def named(data: dict[str, list[Spec]]) -> list[Spec]:
    return [{"name": name, "values": values} for name, values in data.items()]


def mark(kind: str, data: str, **channels: Any) -> Spec:
    update = {name: each if isinstance(each, dict) else {"value": each} for name, each in channels.items()}
    return {
        "type": kind,
        "from": {"data": data},
        "interactive": "tooltip" in channels,
        "encode": {"update": update},
    }
