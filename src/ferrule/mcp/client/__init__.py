"""An MCP client, for both eras of the protocol."""
