"""MCP servers as skills."""
