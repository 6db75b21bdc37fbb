"""Each function here defines the guestbook as one kind of source, and yields its SOURCE and tool prefix."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import tomlkit
import yaml
from matrix import guestbook
from support import FERRULE

PYTHON = f"{guestbook.__file__}:skill"
PARAMETERS = {job: {"book": {"type": "string"}} for job in guestbook.JOBS}
PARAMETERS |= {"fail": {}, "greet": {"name": {"type": "string"}, "times": {"type": "integer", "default": 1}}}
READS = ("greet", "fail")


def command_tables():
    tables = {}
    for job, parameters in PARAMETERS.items():
        table = {
            "command": [sys.executable, "-S", guestbook.__file__, job],
            "parameters": {},
            "read_only": job in READS,
        }
        for name, schema in parameters.items():
            table["command"].append("{{" + name + "}}")
            table["parameters"][name] = schema | {"required": "default" not in schema}
        tables[job] = table
    return tables


@contextmanager
def python(folder):
    yield PYTHON, ""


@contextmanager
def command(folder):
    (folder / "ferrule.toml").write_text(
        tomlkit.dumps({"skills": {"guestbook": {"tools": command_tables()}}})
    )
    yield folder / "ferrule.toml", ""


@contextmanager
def skill_folder(folder):
    front = {
        "name": "guestbook",
        "description": "A book.",
        "metadata": {"ferrule": {"tools": command_tables()}},
    }
    (folder / "guestbook").mkdir()
    (folder / "guestbook" / "SKILL.md").write_text(f"---\n{yaml.safe_dump(front)}---\nUse the tools.\n")
    yield folder / "guestbook", ""


@contextmanager
def mcp_server(folder):
    program, *words = [*FERRULE, "serve", PYTHON]
    (folder / "mcp.json").write_text(
        json.dumps({"mcpServers": {"book": {"command": program, "args": words}}})
    )
    yield folder / "mcp.json", "book__"


class Service(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        try:
            status, text = 200, guestbook.JOBS[url.path[1:]](**dict(parse_qsl(url.query)))
        except RuntimeError as error:
            status, text = 500, str(error)
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.end_headers()
        self.wfile.write(text.encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def openapi(folder):
    paths = {}
    for job, parameters in PARAMETERS.items():
        listed = [
            {"name": key, "in": "query", "required": "default" not in schema, "schema": schema}
            for key, schema in parameters.items()
        ]
        paths[f"/{job}"] = {"get" if job in READS else "post": {"operationId": job, "parameters": listed}}
    with HTTPServer(("127.0.0.1", 0), Service) as server:
        servers = [{"url": f"http://127.0.0.1:{server.server_port}"}]
        (folder / "book.json").write_text(
            json.dumps({"openapi": "3.1.0", "servers": servers, "paths": paths})
        )
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        try:
            yield folder / "book.json", "book__"
        finally:
            server.shutdown()
            thread.join()


SOURCES = [python, command, skill_folder, openapi, mcp_server]
