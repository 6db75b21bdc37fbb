"""This package is an MCP client for both the modern and the legacy protocol versions."""
