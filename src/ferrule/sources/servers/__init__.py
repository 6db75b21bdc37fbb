"""This package turns MCP servers into skills."""
