"""An MCP server over a runtime, with its stdio and HTTP transports."""
