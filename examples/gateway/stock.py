"""The service that stock.yaml describes. Usage: python stock.py [PORT]"""

import json
import sys
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer

STOCK = Counter({"/parts/hinge": 12, "/parts/latch": 3})


class Stock(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"count": STOCK[self.path]}).encode())

    def do_POST(self):
        STOCK[self.path] += 1
        self.do_GET()


server = HTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8800), Stock)
print(f"http://127.0.0.1:{server.server_port}", flush=True)
server.serve_forever()
