"""Lay out sankey diagrams, for which Vega has no layout of its own."""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from msgspec import Struct

from ferrule.builtin.visualiser.layouts import field, mark, named
from ferrule.builtin.visualiser.style import COLOURS, INK, Spec
from ferrule.builtin.visualiser.summary import Summary, figure

WIDTH, NODE_WIDTH, GAP = 640, 14, 14


class Node(Struct, eq=False):
    """A Node is a box in the diagram. One with no name only reserves space for a flow that passes by."""

    name: str = ""
    column: int = 0
    inflow: float = 0
    outflow: float = 0
    left: float = 0
    top: float = 0

    @property
    def size(self) -> float:
        return max(self.inflow, self.outflow)


class Flow(Struct):
    route: list[Node]
    amount: float


def sankey(summary: Summary) -> Spec:
    flows = _flows([each for each in summary.records() if each["y"]], apart=bool(summary.folded))
    nodes = list(dict.fromkeys(node for flow in flows for node in flow.route))
    height, scale = _arrange(nodes, flows)
    shown = sorted((each for each in nodes if each.name), key=lambda node: (node.column, node.top))
    colours = {node: COLOURS[position % len(COLOURS)] for position, node in enumerate(shown)}
    boxes = [
        {"left": node.left, "top": node.top, "height": max(1, node.size * scale), "colour": colours[node]}
        | {"name": node.name, "value": figure(node.size), "side": 1 if node.column else -1}
        for node in shown
    ]
    box = {"x": field("left"), "y": field("top"), "width": NODE_WIDTH, "height": field("height")}
    label = {
        "x": {"signal": f"datum.left + {NODE_WIDTH / 2} + datum.side * {NODE_WIDTH}"},
        "y": {"signal": "datum.top + datum.height / 2"},
        "align": {"signal": "datum.side < 0 ? 'right' : 'left'"},
        "text": {"signal": "truncate(datum.name, 32) + ': ' + datum.value"},
    }
    marks = [
        mark(
            "path", "flows", path=field("path"), fill=field("colour"), fillOpacity=0.35, tooltip=field("tip")
        ),
        mark("rect", "nodes", **box, fill=field("colour")),
        mark("text", "nodes", **label, baseline="middle", fill=INK),
    ]
    data = named({"flows": _ribbons(flows, colours, scale), "nodes": boxes})
    return {"data": data, "marks": marks, "width": WIDTH, "height": height}


def _flows(records: list[Spec], apart: bool) -> list[Flow]:
    """Return the flows, joined end to end where their nodes have the same name.

    With `apart`, or if the flows form a cycle, all sources are on the left and all targets on the right.
    """
    sources: dict[str, Node] = {}
    targets = {} if apart else sources
    feeders: dict[Node, list[Node]] = defaultdict(list)
    ends = []
    for each in records:
        source = sources.setdefault(each["x"], Node(each["x"]))
        target = targets.setdefault(each["series"], Node(each["series"]))
        source.outflow += each["y"]
        target.inflow += each["y"]
        feeders[target].append(source)
        ends.append((source, target, each["y"]))
    try:
        for node in TopologicalSorter(feeders).static_order():
            node.column = max((each.column + 1 for each in feeders[node]), default=0)
    except CycleError:
        return _flows(records, apart=True)
    return [
        Flow(
            [source, *(Node("", each, amount) for each in range(source.column + 1, target.column)), target],
            amount,
        )
        for source, target, amount in ends
    ]


def _arrange(nodes: list[Node], flows: list[Flow]) -> tuple[float, float]:
    """Place the nodes. Return the diagram's height, and the pixels for each unit of flow."""
    last = max(node.column for node in nodes)
    columns = [[node for node in nodes if node.column == each] for each in range(last + 1)]
    height = max(360, 30 * max(map(len, columns)))
    scale = min((height - GAP * (len(each) - 1)) / sum(node.size for node in each) for each in columns)
    neighbours: dict[Node, list[tuple[Node, float]]] = defaultdict(list)
    for flow in flows:
        for before, after in pairwise(flow.route):
            neighbours[before].append((after, flow.amount))
            neighbours[after].append((before, flow.amount))

    def level(node: Node) -> float:
        """Return the height at which a node's flows would run straight. Sorting by it avoids crossings."""
        pulls = neighbours[node]
        return sum((each.top + each.size * scale / 2) * amount for each, amount in pulls) / sum(
            a for _, a in pulls
        )

    for sweep in range(4):
        for column in columns:
            column.sort(key=level if sweep else lambda node: -node.size)
            top = (height - scale * sum(node.size for node in column) - GAP * (len(column) - 1)) / 2
            for node in column:
                node.left, node.top = node.column * (WIDTH - NODE_WIDTH) / last, top
                top += node.size * scale + GAP
    return height, scale


def _ribbons(flows: list[Flow], colours: dict[Node, str], scale: float) -> list[Spec]:
    hops = [(before, after, flow) for flow in flows for before, after in pairwise(flow.route)]
    leaves = {before: before.top for before, _, _ in hops}
    arrives = {after: after.top for _, after, _ in hops}
    ribbons = []
    for before, after, flow in sorted(hops, key=lambda hop: (hop[0].top, hop[1].top)):
        source, target, thickness = flow.route[0], flow.route[-1], flow.amount * scale
        x0, x1 = before.left + NODE_WIDTH * bool(before.name), after.left
        y0, y1, middle = leaves[before], arrives[after], (x0 + x1) / 2
        leaves[before], arrives[after] = y3, y2 = y0 + thickness, y1 + thickness
        points = (x0, y0, middle, y0, middle, y1, x1, y1, x1, y2, middle, y2, middle, y3, x0, y3)
        path = "M{},{}C{},{} {},{} {},{}L{},{}C{},{} {},{} {},{}Z".format(
            *(round(each, 2) for each in points)
        )
        tip = f"{source.name} → {target.name}: {figure(flow.amount)}"
        ribbons.append({"path": path, "colour": colours[source], "tip": tip})
    return ribbons
