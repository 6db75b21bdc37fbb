"""Build the interactive page. It embeds Vega, and its content security policy blocks all loading."""

import json
from functools import cache
from pathlib import Path

from ferrule.builtin.visualiser import renderer
from ferrule.builtin.visualiser.style import Spec

URI = "ui://visualiser/chart"
MIME_TYPE = "text/html;profile=mcp-app"
SPEC_KEY = "ferrule/chart"
"""The page finds the chart under this key of a result's `_meta`, which hosts keep from the model."""


def chart_page() -> str:
    """The interactive view of a chart, for hosts with MCP Apps."""
    return html(None)


def html(spec: Spec | None) -> str:
    """Return a page that shows a chart. If `spec` is None, the page waits for its host to send one."""
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    head, rest = template.split("/* chart */")
    # With no "<" in it, a label cannot close the script element.
    return head + json.dumps(spec).replace("<", "\\u003c") + rest.replace("/* vega */", _vega())


@cache
def _vega() -> str:
    return str(renderer.call("javascript_bundle", "window.vegaEmbed = vegaEmbed;"))
