"""The server's Streamable HTTP transport."""
