"""workload.py on the official Python SDK. No argument: stdio. A port: HTTP, in its fastest setting."""

import sys

from mcp.server.mcpserver import MCPServer
from workload import TOOLS

server = MCPServer("workload", log_level="ERROR")
for function in TOOLS:
    server.add_tool(function)

if len(sys.argv) > 1:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]), json_response=True)
else:
    server.run()
