"""Draw charts: a picture for every host, and an interactive page for hosts with MCP Apps."""

from collections.abc import Mapping
from typing import Any

from ferrule import Skill, require_extra
from ferrule.builtin.visualiser import page, saving, tools
from ferrule.workspace import paths


class Apps:
    """Apps is the MCP Apps extension. A server only announces it, since the page is a normal resource."""

    id = "io.modelcontextprotocol/ui"

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {"mimeTypes": [page.MIME_TYPE]}
        self.methods: Mapping[str, Any] = {}


def skill() -> Skill:
    require_extra("visualiser", "vl_convert", "polars", "python_calamine")
    description = "Draw charts of tables. Use them where a picture explains better than text."
    visualiser = paths.new_skill("visualiser", description)
    visualiser.tool(
        tools.visualise,
        read_only=lambda arguments: not arguments.get("save_to"),
        private=lambda arguments: bool(arguments.get("path")),
        permission=saving.permission,
        subject=saving.subjects,
        describe=saving.describe,
        extra={"_meta": {"ui": {"resourceUri": page.URI}}},
    )
    visualiser.resource(page.URI, mime_type=page.MIME_TYPE)(page.chart_page)
    visualiser.extensions.append(Apps())
    return visualiser
