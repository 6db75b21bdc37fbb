"""The interactive page. It holds its own copy of Vega, and its policy forbids it to load anything."""

import json
from functools import cache
from pathlib import Path

from ferrule.builtin.visualiser import renderer
from ferrule.builtin.visualiser.style import Spec

URI = "ui://visualiser/chart"
MIME_TYPE = "text/html;profile=mcp-app"
SPEC_KEY = "ferrule/chart"
"""Where in a result's `_meta` the page finds the chart. Hosts keep `_meta` from the model."""


def chart_page() -> str:
    """The interactive view of a chart, for hosts with MCP Apps."""
    return html(None)


def html(spec: Spec | None) -> str:
    """A page that shows a chart. With none, it waits for its host to send one."""
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    head, rest = template.split("/* chart */")
    # With no "<" in it, a label cannot close the script element.
    return head + json.dumps(spec).replace("<", "\\u003c") + rest.replace("/* vega */", _vega())


@cache
def _vega() -> str:
    return str(renderer.call("javascript_bundle", "window.vegaEmbed = vegaEmbed;"))
