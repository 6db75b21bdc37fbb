"""Runs client.py for each scenario in a fork of one process, as importing the OAuth SDK takes a second.

preloaded.py serve SOCKET SCENARIO...   prints a line when it is ready; leaves other scenarios unplayed
preloaded.py ask SOCKET URL             the suite's command: lends its stdout, stderr and environment
"""

import json
import os
import runpy
import socket
import socketserver
import sys
import traceback

CLIENT = os.path.join(os.path.dirname(__file__), "client.py")


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    request_queue_size = max_children = 100


def play(connection, *_):
    message, (stdout, stderr), _, _ = socket.recv_fds(connection, 2**16, 2)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    url, environment = json.loads(message)
    os.environ.update(environment)
    if environment["MCP_CONFORMANCE_SCENARIO"] not in sys.argv:
        return
    sys.argv = [CLIENT, url]
    try:
        runpy.run_path(CLIENT, run_name="__main__")
    except SystemExit as ending:
        connection.sendall(str(ending.code or "").encode())
    except BaseException:
        connection.sendall(traceback.format_exc().encode())
    sys.stdout.flush()


def serve(path):
    for module in ("mcp.client.oauth", "ferrule.mcp.client.remote", "ferrule.sources.servers.server"):
        __import__(module)
    with Server(path, play) as server:
        print("ready", flush=True)
        server.serve_forever()


def ask(path, url):
    """Why the client failed, or None."""
    environment = {name: value for name, value in os.environ.items() if name.startswith("MCP_")}
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(path)
        socket.send_fds(connection, [json.dumps([url, environment]).encode()], [1, 2])
        return connection.makefile().read() or None


if __name__ == "__main__":
    sys.exit(serve(sys.argv[2]) if sys.argv[1] == "serve" else ask(*sys.argv[2:]))
