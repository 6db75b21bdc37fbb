"""Draw a planned chart, and write the line of text that says what it shows."""

from msgspec import Struct

from ferrule.builtin.visualiser import charts, layouts, page, renderer, sankey
from ferrule.builtin.visualiser.plan import Plan
from ferrule.builtin.visualiser.style import Spec, finished
from ferrule.builtin.visualiser.summary import Summary, summarise
from ferrule.builtin.visualiser.tables import printable

PIXEL_RATIO = 1.6
_IN_VEGA = {"treemap": layouts.treemap, "radar": layouts.radar, "sankey": sankey.sankey}


class Drawing(Struct):
    spec: Spec
    svg: str
    png: bytes
    line: str

    def file(self, suffix: str) -> bytes:
        if suffix == ".png":
            return self.png
        return (self.svg if suffix == ".svg" else page.html(self.spec)).encode()


def draw(plan: Plan, title: str | None) -> Drawing:
    summary = summarise(plan)
    subject = _subject(summary)
    title = printable(title or subject[0].upper() + subject[1:])
    # Specs are built only here, with inline data. The empty list of URLs also stops Vega fetching any.
    if plan.kind in _IN_VEGA:
        spec = finished(_IN_VEGA[plan.kind](summary), "vega", title)
        svg = renderer.call("vega_to_svg", spec, allowed_base_urls=[])
    else:
        spec = finished(getattr(charts, plan.kind)(summary), "vega-lite", title)
        svg = renderer.call("vegalite_to_svg", spec, allowed_base_urls=[])
    if "role-mark" not in svg:  # Vega logs its failures, and gives an empty picture.
        raise RuntimeError(f"Vega could not draw this {plan.kind} chart")
    return Drawing(spec, svg, renderer.call("svg_to_png", svg, scale=PIXEL_RATIO), _line(summary, subject))


def _subject(summary: Summary) -> str:
    plan = summary.plan
    x, y = summary.x_title, summary.y_title
    if plan.is_wide:
        return f"{y} by {x} and {summary.series_title}"
    if 1 < len(plan.measures) <= 4:
        *others, last = (each.name for each in plan.measures)
        y = y.replace("value", f"{', '.join(others)} and {last}", 1)
    if plan.kind == "sankey" and plan.series:
        return f"{y} from {x} to {summary.series_title}"
    if plan.kind in ("histogram", "scatter"):
        subject = f"distribution of {x}" if plan.kind == "histogram" else f"{y} against {x}"
        return f"{subject} by {summary.series_title}" if plan.series else subject
    return f"{y} by {x} and {summary.series_title}" if plan.series else f"{y} by {x}"


def _line(summary: Summary, subject: str) -> str:
    kind, rows, records = summary.plan.kind, len(summary.plan.x.values), summary.records()
    name = kind if kind in ("histogram", "heatmap", "treemap") else f"{kind} chart"
    sentences = [f"{name.capitalize()}: {subject}, from {rows:,} row{'s' * (rows > 1)}."]
    if kind != "scatter" and summary.folded:
        # The lowest value is hidden in the merged "others" label, and that label cannot count as largest.
        named = [
            each for each in records if all(each[field] != label for field, label in summary.folded.items())
        ]
        largest = max(named or records, key=lambda each: abs(each["y"]))
        sentences.append(f"The largest shown is {largest['tip'][-200:]}.")
    elif kind != "scatter":
        highest, lowest = (pick(records, key=lambda each: each["y"]) for pick in (max, min))
        sentences.append(f"Highest is {highest['tip'][-200:]}; lowest is {lowest['tip'][-200:]}.")
    if others := summary.plan.passed_over:
        sentences.append(f"Not drawn: {', '.join(each.name[:60] for each in others[:10])}.")
    return " ".join(sentences + summary.notes)
