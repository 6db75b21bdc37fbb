"""Define the style that every chart shares, as a Vega config."""

from typing import Any

Spec = dict[str, Any]

WIDTH, HEIGHT = 600, 340
INK, MUTED, GRID = "#1f2933", "#52606d", "#e4e7eb"
COLOURS = "#3b75af #ef8636 #3f9f7f #d1495b #8d69b8 #d9ac2b #58b4d1 #d684bd #84584e #8b95a1".split()  # noqa: SIM905
# vl-convert carries Liberation Sans, and Arial has the same widths.
_FONT = {"font": "Liberation Sans, Arial, Helvetica, sans-serif", "fontSize": 12}

CONFIG: Spec = {
    "title": _FONT | {"anchor": "start", "frame": "bounds", "fontSize": 17, "offset": 16, "limit": 720},
    "style": {"guide-label": _FONT | {"fill": MUTED}, "guide-title": _FONT | {"fill": MUTED}},
    "axis": {"gridColor": GRID, "labelLimit": 200, "labelPadding": 6, "labelFlush": False, "titleLimit": 320},
    "axisBand": {"ticks": False, "domain": False},
    "legend": {"symbolOpacity": 1, "rowPadding": 5, "labelLimit": 320, "titleLimit": 320},
    "mark": {"color": COLOURS[0]},
    "text": _FONT | {"color": INK},
    "range": {"category": COLOURS},
    "view": {"stroke": None},
}
