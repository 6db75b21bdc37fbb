"""A hosted server is the user's own code, so it gets a function's defaults and not an import's."""

from ferrule.core.data import Json
from ferrule.core.tool import Tool


def own_flags(tool: Tool) -> Json:
    """Return the options that make an imported tool the user's own. Only a hint that is given counts."""
    hints = (tool.extra or {}).get("annotations", {})
    is_open = hints.get("openWorldHint") is True
    return {"imported": False, "private": False, "open_world": is_open, "untrusted": is_open}
