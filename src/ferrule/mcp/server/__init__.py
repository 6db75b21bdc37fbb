"""This package is the MCP server. Start at server.py; stdio.py and http/ are its transports."""
