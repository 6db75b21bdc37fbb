"""Build the specs of treemaps, radar charts and sankey diagrams, for which Vega-Lite has no mark."""

import math
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ferrule import ToolError
from ferrule.builtin.visualiser.charts import series_layer
from ferrule.builtin.visualiser.style import GRID, MUTED, Spec
from ferrule.builtin.visualiser.summary import Summary, format_number, round_step


def treemap(summary: Summary) -> Spec:
    """Return a spec in plain Vega, which has a treemap layout."""
    layout = {
        "type": "treemap",
        "field": "y",
        "sort": {"field": "value", "order": "descending"},
        "size": [{"signal": "width"}, {"signal": "height"}],
        "round": True,
    }
    corner = {"x": {"field": "x0"}, "y": {"field": "y0"}}
    tile = {"x2": {"field": "x1"}, "y2": {"field": "y1"}, "fill": {"scale": "colour", "field": "series"}}
    tile |= {"stroke": {"value": "white"}, "tooltip": {"field": "tip"}}
    # A name may be cut short, but a figure is shown whole or not at all.
    room, height = "(datum.x1 - datum.x0 - 12)", "(datum.y1 - datum.y0)"
    value = f"{room} > 7 * length(datum.value) && {height} > 40 ? datum.value : ''"
    text = f"{room} > 24 && {height} > 24 ? [datum.x, {value}] : ''"
    label: Spec = {"text": {"signal": text}, "limit": {"signal": room}, "fill": {"value": "white"}}
    label |= {"dx": {"value": 7}, "dy": {"value": 18}}
    tiles = {
        "name": "tiles",
        "values": summary.records(),
        "transform": [{"type": "nest", "keys": ["slot"]}, layout],
    }
    colour = {"name": "colour", "type": "ordinal", "domain": summary.labels("series"), "range": "category"}
    return {
        "$schema": "https://vega.github.io/schema/vega/v6.json",
        "data": [tiles],
        "marks": [
            {"type": "rect", "from": {"data": "tiles"}, "encode": {"update": corner | tile}},
            {
                "type": "text",
                "from": {"data": "tiles"},
                "encode": {"update": corner | label},
                "interactive": False,
            },
        ],
        "scales": [colour],
        "legends": [{"fill": "colour", "title": summary.titles["series"]}] if summary.has_series else [],
        "height": 400,
    }


def radar(summary: Summary) -> Spec:
    if len(summary.plan.measures) > max(2, len(summary.labels("x"))):
        # The table has a row for each item and a column for each trait, so the traits are the spokes.
        data = summary.data.with_columns(x="series", series="x").sort("x")
        summary = replace(summary, data=data, titles=summary.titles | {"series": summary.titles["x"]})
    records, spokes = summary.records(), summary.labels("x")
    if len(spokes) < 3:
        raise ToolError(
            f"A radar chart needs three or more labels in {summary.titles['x']}. Use a bar chart."
        )
    highest = max(record["y"] for record in records)
    step = round_step(highest / 5)
    levels = [step * number for number in range(1, math.ceil(highest / step) + 1)]

    def position(spoke: str, value: float) -> Spec:
        angle, radius = math.tau * spokes.index(spoke) / len(spokes), value / levels[-1]
        return {"across": radius * math.sin(angle), "up": radius * math.cos(angle), "angle": angle}

    rings = [position(spoke, level) | {"level": level} for level in levels for spoke in spokes]
    ends = [position(spoke, levels[-1] * 1.06) | {"text": spoke} for spoke in spokes]
    ticks = [position(spokes[0], level) | {"text": format_number(level)} for level in levels]
    align = {"expr": "abs(datum.across) < 0.01 ? 'center' : datum.across > 0 ? 'left' : 'right'"}
    outline = {"type": "line", "interpolate": "linear-closed"}
    shapes = series_layer(summary, **outline)
    shapes["encoding"]["order"] = {"field": "angle"}
    layers = [
        _layer(rings, outline | {"color": GRID, "strokeWidth": 1}, detail="level", order="angle"),
        shapes,
        series_layer(summary, type="circle", size=50) | {"params": []},
        _layer(ends, {"type": "text", "align": align, "limit": 130}, text="text"),
        _layer(ticks, {"type": "text", "align": "left", "dx": 8, "dy": 8, "color": MUTED}, text="text"),
    ]
    points = [record | position(record["x"], record["y"]) for record in records]
    encoding = {"x": _hidden_axis("across", domain=[-1, 1]), "y": _hidden_axis("up", domain=[-1, 1])}
    return {"data": {"values": points}, "encoding": encoding, "layer": layers, "width": 340, "height": 340}


class Node(Struct, eq=False):
    """A Node is a box in a sankey diagram. Its `top` is in the units of the flows."""

    name: str
    sources: list["Node"] = []
    inflow: float = 0
    outflow: float = 0
    column: int = 0
    top: float = 0


class Flow(NamedTuple):
    source: Node
    target: Node
    amount: float


def sankey(summary: Summary) -> Spec:
    records = [record for record in summary.records() if record["y"]]
    try:
        flows = _flows(records, is_joined=not summary.others)
    except CycleError:
        flows = _flows(records, is_joined=False)
    boxes = _place_nodes(flows)
    names = list(dict.fromkeys(box["name"] for box in boxes))
    ribbon_layer = _layer(
        _ribbons(flows), {"type": "area", "interpolate": "basis", "opacity": 0.35}, detail="flow"
    )
    box_layer = _layer(boxes, {"type": "rule", "strokeWidth": 14})
    colour = {"field": "name", "legend": None, "scale": {"domain": names}}
    for layer in (ribbon_layer, box_layer):
        layer["encoding"] |= {"color": colour, "y2": {"field": "bottom"}, "tooltip": {"field": "tip"}}
    side = {"align": {"expr": "datum.x ? 'left' : 'right'"}, "dx": {"expr": "datum.x ? 12 : -12"}}
    label_layer = _layer(boxes, {"type": "text", **side}, text="tip", y="middle")
    encoding = {"x": _hidden_axis("x"), "y": _hidden_axis("top", reverse=True)}
    return {"encoding": encoding, "layer": [ribbon_layer, box_layer, label_layer], "height": 440}


def _flows(records: list[Spec], is_joined: bool) -> list[Flow]:
    """Return the flows, with each node in its column. Joined flows meet where their nodes share a name."""
    sources: dict[str, Node] = {}
    targets = sources if is_joined else {}
    flows = []
    for record in records:
        source = sources.setdefault(record["x"], Node(record["x"]))
        target = targets.setdefault(record["series"], Node(record["series"]))
        source.outflow += record["y"]
        target.inflow += record["y"]
        target.sources.append(source)
        flows.append(Flow(source, target, record["y"]))
    for node in TopologicalSorter({node: node.sources for node in targets.values()}).static_order():
        node.column = max((source.column + 1 for source in node.sources), default=0)
    return flows


def _place_nodes(flows: list[Flow]) -> list[Spec]:
    """Stack each column's nodes in the order of their sources. Return a record for each node's box."""
    nodes = dict.fromkeys([flow.source for flow in flows] + [flow.target for flow in flows])
    gap = sum(node.outflow for node in nodes if node.column == 0) / 12
    boxes = []
    for column in range(max(node.column for node in nodes) + 1):
        stack = [node for node in nodes if node.column == column]
        stack.sort(key=lambda node: max((source.top for source in node.sources), default=0))
        top = 0.0
        for node in stack:
            size = max(node.inflow, node.outflow)
            box = {"x": column, "top": top, "middle": top + size / 2, "bottom": top + size}
            boxes.append(box | {"name": node.name, "tip": f"{node.name[:40]}: {format_number(size)}"})
            node.top = top
            top += size + gap
    return boxes


def _ribbons(flows: list[Flow]) -> list[Spec]:
    """Return four points for each flow, between which Vega draws a smooth area."""
    outlets = {flow.source: flow.source.top for flow in flows}
    inlets = {flow.target: flow.target.top for flow in flows}
    # Long flows come last, so that they pass below the nodes of the columns that they skip.
    flows = sorted(
        flows, key=lambda flow: (flow.target.column - flow.source.column, flow.source.top, flow.target.top)
    )
    points = []
    for number, (source, target, amount) in enumerate(flows):
        ribbon = {
            "flow": number,
            "name": source.name,
            "tip": f"{source.name} → {target.name}: {format_number(amount)}",
        }
        xs = (source.column, target.column - 0.55, target.column - 0.45, target.column)
        tops = (outlets[source], outlets[source], inlets[target], inlets[target])
        points += [
            ribbon | {"x": x, "top": top, "bottom": top + amount} for x, top in zip(xs, tops, strict=True)
        ]
        outlets[source] += amount
        inlets[target] += amount
    return points


def _layer(records: list[Spec], mark: Spec, **fields: str) -> Spec:
    encoding = {channel: {"field": field} for channel, field in fields.items()}
    return {"data": {"values": records}, "mark": mark | {"aria": False}, "encoding": encoding}


def _hidden_axis(field: str, **scale: Any) -> Spec:
    return {
        "field": field,
        "type": "quantitative",
        "axis": None,
        "stack": None,
        "scale": scale | {"nice": False},
    }
