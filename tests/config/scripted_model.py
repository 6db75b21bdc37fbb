"""Run a host against a model on loopback that calls one tool and then repeats what came back.

Usage: scripted_model.py PORT TOOL ARGUMENTS COMMAND...
"""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

port, wanted, arguments, *command = sys.argv[1:]


def offered(tools, namespace=None):
    for tool in tools:
        if tool["type"] == "namespace":
            yield from offered(tool["tools"], tool["name"])
        elif tool.get("name", "").endswith(wanted):
            yield {"name": tool["name"]} | ({"namespace": namespace} if namespace else {})


def reply(request):
    """The next item of the Responses API's output."""
    results = [item["output"] for item in request["input"] if item.get("type") == "function_call_output"]
    tool = next(offered(request.get("tools", [])), None)
    if tool and not results:
        return {"type": "function_call", "call_id": "call_1", "arguments": arguments, **tool}
    text = f"The tool said {json.dumps(results)}" if results else "The tool is not offered."
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


class Model(BaseHTTPRequestHandler):
    def do_POST(self):
        item = reply(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        for kind, fields in [
            ("created", {"response": {"id": "response_1"}}),
            ("output_item.done", {"item": item}),
            ("completed", {"response": {"id": "response_1"}}),
        ]:
            event = json.dumps({"type": f"response.{kind}", **fields})
            self.wfile.write(f"event: response.{kind}\ndata: {event}\n\n".encode())


server = ThreadingHTTPServer(("127.0.0.1", int(port)), Model)
threading.Thread(target=server.serve_forever, daemon=True).start()
sys.exit(subprocess.run(command, stdin=subprocess.DEVNULL, timeout=90, check=False).returncode)
