"""This module defines the style that every chart shares."""

from typing import Any

Spec = dict[str, Any]

WIDTH, HEIGHT = 600, 340
INK, MUTED, GRID = "#1f2933", "#52606d", "#e4e7eb"
COLOURS = [
    *("#3b75af", "#ef8636", "#3f9f7f", "#d1495b", "#8d69b8"),
    *("#d9ac2b", "#58b4d1", "#d684bd", "#84584e", "#8b95a1"),
]
_LABELS = {"labelColor": MUTED, "labelFontSize": 12, "labelLimit": 200}
_TITLES = {"titleColor": MUTED, "titleFontSize": 12, "titleFontWeight": "bold", "titleLimit": 320}
# vl-convert carries Liberation Sans, and Arial has the same widths.
FONT = "Liberation Sans, Arial, Helvetica, sans-serif"

CONFIG: Spec = {
    "title": {"font": FONT, "anchor": "start", "color": INK, "fontSize": 17, "offset": 16, "limit": 720},
    "axis": {"gridColor": GRID, "domainColor": "#9aa5b1", "tickColor": "#9aa5b1", "titlePadding": 10}
    | {"labelFont": FONT, "titleFont": FONT, "labelPadding": 5, **_LABELS, **_TITLES},
    "legend": {
        "labelFont": FONT,
        "titleFont": FONT,
        "symbolOpacity": 1,
        "rowPadding": 5,
        **_LABELS,
        **_TITLES,
    },
    "text": {"font": FONT, "fontSize": 12},
    "range": {"category": COLOURS},
}


def finished(spec: Spec, language: str, title: str) -> Spec:
    config = CONFIG | {"view": {"stroke": None}} if language == "vega-lite" else CONFIG
    # This is only an identifier, and is never fetched.
    schema = f"https://vega.github.io/schema/{language}/v6.json"
    frame = {"$schema": schema, "background": "white", "padding": 18, "width": WIDTH, "height": HEIGHT}
    return frame | {"title": {"text": title, "frame": "bounds"}, "config": config} | spec
