"""Objects of other libraries that reach a skill. They are known by their modules, and nothing is imported."""

from typing import Any


def to_wire(value: Any) -> Any:
    """Return one of the official SDK's objects as MCP spells it. Any other value is returned as it is."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True)
    return value
