"""MCP Apps: tools that have a page, and tools that only such a page may call."""

from ferrule.core.data import Json, as_table
from ferrule.core.tool import Tool

APPS = "io.modelcontextprotocol/ui"
PAGE_TYPE = "text/html;profile=mcp-app"


def shows_apps(capabilities: Json) -> bool:
    """Return whether a host with these capabilities shows pages."""
    return APPS in as_table(capabilities.get("extensions"))


def is_visible_to(audience: str, tool: Tool) -> bool:
    """Return whether a tool is for the `model`, or for an `app`. Unless it says otherwise, it is for both."""
    if not tool.extra:
        return True
    visibility = as_table(_meta(tool).get("ui")).get("visibility")
    return not isinstance(visibility, list) or audience in visibility


def page_of(tool: Tool) -> str | None:
    """Return the URI of the page that shows a tool's results."""
    meta = _meta(tool)
    uri = as_table(meta.get("ui")).get("resourceUri") or meta.get("ui/resourceUri")
    return uri if isinstance(uri, str) and uri.startswith("ui://") else None


def _meta(tool: Tool) -> Json:
    return as_table(as_table(tool.extra).get("_meta"))
