"""This module reads the MCP Apps fields of a tool: its page, and who may call it."""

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


def with_page(tool: Tool, uri: str) -> Tool:
    """Return a copy of a tool that names another URI for its page."""
    meta = dict(_meta(tool))
    meta["ui"] = as_table(meta.get("ui")) | {"resourceUri": uri}
    if "ui/resourceUri" in meta:  # Older hosts read this key.
        meta["ui/resourceUri"] = uri
    return tool.replace(extra=as_table(tool.extra) | {"_meta": meta})


def _meta(tool: Tool) -> Json:
    return as_table(as_table(tool.extra).get("_meta"))
