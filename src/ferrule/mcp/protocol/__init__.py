"""This package defines MCP's messages and objects, which the server and the client share."""
