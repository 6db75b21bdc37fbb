"""Every kind of tool through every interface, on a usual input and on ten times that. Prints milliseconds.

    python benchmarks/interfaces.py [FEATURE...]

Each figure is a median, after one call to warm up. The command line's is a whole process.
"""

import http.client
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import wire

import ferrule

FERRULE = [sys.executable, "-m", "ferrule"]
TOKEN = os.urandom(16).hex()
WORDS = re.findall(r"[a-z]{3,}", (Path(__file__).parent.parent / "LICENSE").read_text())
CONFIG = """
[skills.workload]
source = {workload}
[skills.count.tools.count_words]
command = ["wc", "-w"]
stdin = "{{{{text}}}}"
parameters.text = {{ type = "string" }}
[skills.api]
openapi = "api.json"
base_url = "{site}"
[skills.lessons]
source = "lessons"
[skills.files]
[skills.shell]
[skills.memory]
[skills.web]
[skills.visualiser]
[policy]
mode = "bypass"
allow = ["web_fetch(127.0.0.1)"]
"""


def prose(words):
    return " ".join(random.choices(WORDS, k=words))


def lines(count):
    return "\n".join(prose(10) for _ in range(count))


class Site(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

    def do_GET(self):
        _, kind, size = self.path.split("/")
        rows = [" ".join(WORDS[n % 50 :][:10]) for n in range(int(size))]
        body = (json.dumps(rows) if kind == "rows" else "".join(f"<p>{row}</p>" for row in rows)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json" if kind == "rows" else "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def set_up(root, site):
    size = {"name": "size", "in": "path", "required": True, "schema": {"type": "integer"}}
    paths = {"/rows/{size}": {"get": {"operationId": "rows", "parameters": [size]}}}
    files = {
        "api.json": json.dumps({"openapi": "3.1.0", "paths": paths}),
        "ferrule.toml": CONFIG.format(
            workload=json.dumps(str(Path(__file__).with_name("server.py"))), site=site
        ),
        "gateway.json": json.dumps(
            {
                "mcpServers": {
                    "far": {
                        "command": FERRULE[0],
                        "args": [*FERRULE[1:], "serve", "ferrule.toml"],
                        "env": {name: os.environ[name] for name in os.environ if name.startswith("XDG_")},
                    }
                }
            }
        ),
    }
    for n in (1, 10):
        files[f"text{n}.txt"] = lines(200 * n)
        files[f"lessons/s{n}/SKILL.md"] = f"---\nname: s{n}\ndescription: A lesson.\n---\n{lines(50 * n)}"
        files[f"table{n}.csv"] = "word,size\n" + "".join(
            f"{random.choice(WORDS[:9])},{k}\n" for k in range(5000 * n)
        )
        files |= {f"tree{n}/{k // 20}/{k}.txt": lines(20) + "\nneedle" * (k == 7) for k in range(300 * n)}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def cases(site, n):
    item = {"sku": "a", "quantity": 2, "price": 1.5, "tags": ["x"]}
    return {
        "function, 50 rows": ("invoice", {"items": [item] * 50 * n}),
        "command, 500 words": ("count_words", {"text": prose(500 * n)}),
        "OpenAPI, 100 rows": ("api__rows", {"size": 100 * n}),
        "load_skill, 50 lines": ("load_skill", {"name": f"s{n}"}),
        "read_file, 200 lines": ("read_file", {"path": f"text{n}.txt"}),
        "grep, 300 files": ("grep", {"pattern": "needle", "path": f"tree{n}"}),
        "bash, 500 lines": ("bash", {"command": f"seq {500 * n}"}),
        "memory_upsert, 100 words": ("memory_upsert", {"key": "k", "content": prose(100 * n)}),
        "web_fetch, 100 paragraphs": ("web_fetch", {"url": f"{site}/page/{100 * n}"}),
        "visualise, 5,000 rows": ("visualise", {"path": f"table{n}.csv"}),
    }


def interfaces(stack):
    """Functions of a tool's name and arguments, each of which says whether the call failed."""
    config = ferrule.load_all(["ferrule.toml"])
    runtime = stack.enter_context(ferrule.Runtime(config.skills, policy=config.policy))
    session = runtime.session()

    def provider(name, arguments):
        response = {"content": [{"type": "tool_use", "id": "1", "name": name, "input": arguments}]}
        return runtime.wait(ferrule.anthropic.respond(session, response))["content"][0].get("is_error")

    def stdio(*words, prefix=""):
        server = wire.Stdio(
            stack.enter_context(wire.running([*FERRULE, "serve", *words], seconds=900)), False
        )

        def call(name, arguments):
            server.send(wire.call(1, (prefix + name, arguments), False))
            return json.loads(server.receive())["result"]["isError"]

        return call

    command = [*FERRULE, "serve", "ferrule.toml", "--http", "0", "--token", TOKEN]
    server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(server.terminate)
    connection = http.client.HTTPConnection(re.search(r"//(\S+)/mcp", server.stderr.readline())[1])

    def over_http(name, arguments):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {TOKEN}", "Mcp-Name": name}
        headers |= {"MCP-Protocol-Version": wire.MODERN, "Mcp-Method": "tools/call"}
        connection.request("POST", "/mcp", wire.call(1, (name, arguments), False), headers)
        return json.load(connection.getresponse())["result"]["isError"]

    def command_line(name, arguments):
        command = [*FERRULE, "call", "ferrule.toml", name, "--json", "--args", "-"]
        return subprocess.run(
            command, input=json.dumps(arguments).encode(), stdout=subprocess.DEVNULL
        ).returncode

    return {
        "Python": lambda name, arguments: session.call_sync(name, arguments).is_error,
        "provider": provider,
        "stdio": stdio("ferrule.toml"),
        "HTTP": over_http,
        "gateway": stdio("gateway.json", "--mode", "bypass", prefix="far__"),
        "command line": command_line,
    }


def milliseconds(call, case):
    times = []
    while len(times) < 4 or sum(times[1:]) < 0.1:
        start = time.perf_counter()
        if call(*case):
            sys.exit(f"{case[0]} failed")
        times.append(time.perf_counter() - start)
    value = statistics.median(times[1:]) * 1e3
    return f"{value:.0f}" if value >= 10 else f"{value:.2g}"


def main():
    with ExitStack() as stack:
        root, home = (Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in range(2))
        os.environ |= {"XDG_DATA_HOME": str(home), "XDG_STATE_HOME": str(home)}
        site = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Site))
        threading.Thread(target=site.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}"
        set_up(root, url)
        os.chdir(root)
        calls, usual, large = interfaces(stack), cases(url, 1), cases(url, 10)
        print(f"| usual input / ten times that | {' | '.join(calls)} |\n|---|{'---|' * len(calls)}")
        for name in (each for each in usual if each.startswith(tuple(sys.argv[1:]) or "")):
            cells = [
                f"{milliseconds(call, usual[name])} / {milliseconds(call, large[name])}"
                for call in calls.values()
            ]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
