"""The messages and objects of MCP, which the server and the client share."""
