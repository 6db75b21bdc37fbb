"""Export tools in the formats of model vendors' APIs, with no vendor's SDK and no MCP in between."""
