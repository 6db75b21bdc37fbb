"""workload.py on FastMCP. No argument: stdio. A port: Streamable HTTP, in its fastest setting."""

import os
import sys

os.environ["FASTMCP_CHECK_FOR_UPDATES"] = "off"

from fastmcp import FastMCP
from workload import TOOLS

server = FastMCP("workload")
for function in TOOLS:
    server.tool(function)

if len(sys.argv) > 1:
    server.run(
        "http",
        host="127.0.0.1",
        port=int(sys.argv[1]),
        json_response=True,
        show_banner=False,
        log_level="error",
    )
else:
    server.run(show_banner=False, log_level="error")
