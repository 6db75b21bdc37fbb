"""Draw a planned chart, and write the caption that says what it shows."""

from msgspec import Struct

from ferrule.builtin.visualiser import charts, layouts, page, renderer
from ferrule.builtin.visualiser.plan import Plan
from ferrule.builtin.visualiser.style import CONFIG, HEIGHT, WIDTH, Spec
from ferrule.builtin.visualiser.summary import Summary, summarise
from ferrule.builtin.visualiser.tables import printable

PIXEL_RATIO = 1.6
# A schema's URL is only an identifier, and is never fetched.
_VEGA_LITE = "https://vega.github.io/schema/vega-lite/v6.json"
_DEFAULTS = {"$schema": _VEGA_LITE, "background": "white", "padding": 18, "width": WIDTH, "height": HEIGHT}
_LAYOUTS = {"treemap": layouts.treemap, "radar": layouts.radar, "sankey": layouts.sankey}


class Drawing(Struct):
    spec: Spec
    svg: str
    png: bytes
    caption: str
    """This says in words what the chart shows."""

    def file(self, suffix: str) -> bytes:
        if suffix == ".png":
            return self.png
        return (self.svg if suffix == ".svg" else page.html(self.spec)).encode()


def draw(plan: Plan, title: str | None) -> Drawing:
    summary = summarise(plan)
    subject = _subject(summary)
    title = printable(title or subject[0].upper() + subject[1:])
    build = _LAYOUTS.get(plan.kind) or getattr(charts, plan.kind)
    spec = _DEFAULTS | {"title": {"text": title}, "config": CONFIG} | build(summary)
    converter = "vegalite_to_svg" if spec["$schema"] == _VEGA_LITE else "vega_to_svg"
    # Specs are built only here, with inline data. The empty list of URLs also stops Vega fetching any.
    svg = renderer.call(converter, spec, allowed_base_urls=[])
    if "role-mark" not in svg:  # Vega logs its failures, and gives an empty picture.
        raise RuntimeError(f"Vega could not draw this {plan.kind} chart")
    png = renderer.call("svg_to_png", svg, scale=PIXEL_RATIO)
    return Drawing(spec, svg, png, _caption(summary, subject))


def _subject(summary: Summary) -> str:
    """Return what the chart shows, such as "sum of sales by region"."""
    plan = summary.plan
    x, y, series = (summary.titles[field] for field in ("x", "y", "series"))
    if 1 < len(plan.measures) <= 4 and not plan.has_year_columns:
        *others, last = (column.name for column in plan.measures)
        y = y.replace("value", f"{', '.join(others)} and {last}", 1)
    if plan.kind == "sankey" and series:
        return f"{y} from {x} to {series}"
    if plan.kind in ("histogram", "scatter"):
        subject = f"distribution of {x}" if plan.kind == "histogram" else f"{y} against {x}"
        return f"{subject} by {series}" if series else subject
    return f"{y} by {x} and {series}" if series else f"{y} by {x}"


def _caption(summary: Summary, subject: str) -> str:
    kind, row_count = summary.plan.kind, len(summary.plan.x.values)
    name = kind if kind in ("histogram", "heatmap", "treemap") else f"{kind} chart"
    noun = "row" if row_count == 1 else "rows"
    sentences = [f"{name.capitalize()}: {subject}, from {row_count:,} {noun}."]
    if kind != "scatter":
        sentences.append(_extremes(summary))
    if summary.plan.passed_over:
        names = ", ".join(column.name[:60] for column in summary.plan.passed_over[:10])
        sentences.append(f"Not drawn: {names}.")
    return " ".join(sentences + summary.notes)


def _extremes(summary: Summary) -> str:
    records = summary.records()
    if not summary.others:
        highest = max(records, key=lambda record: record["y"])
        lowest = min(records, key=lambda record: record["y"])
        return f"Highest is {highest['tip'][-200:]}; lowest is {lowest['tip'][-200:]}."
    # The lowest value is hidden among the "others", and their sum cannot count as the largest.
    for field, label in summary.others.items():
        records = [record for record in records if record[field] != label] or records
    largest = max(records, key=lambda record: abs(record["y"]))
    return f"The largest shown is {largest['tip'][-200:]}."
