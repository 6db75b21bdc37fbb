"""Time every feature through every interface, on a usual input and on ten times that, in milliseconds.

    python benchmarks/interfaces.py [--cpu] [FEATURE...]

Each figure is the median time of a call. With --cpu it is the mean CPU time of all the processes involved,
which depends less on the machine's load. The command line's figure is a whole process.

It needs the `dev` extra and bubblewrap.
"""

import argparse
import gc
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
import zipfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import pydantic_ai
import wire
from pydantic_ai.models.test import TestModel

import ferrule

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests" / "files"))
import documents  # noqa: E402

FERRULE = [sys.executable, "-m", "ferrule"]
TOKEN = os.urandom(16).hex()
WORDS = re.findall(r"[a-z]{3,}", (HERE.parent / "LICENSE").read_text())
SCALES = (1, 10)
INTERFACES = ("Python", "provider", "adapter", "stdio", "HTTP", "gateway", "command line")
MIN_CALLS = 3
WALL_SECONDS = 0.05
CPU_SECONDS = 0.1
"""The system counts CPU time in ticks of 10 ms, so this needs a longer run."""
TASK_META = wire.META | {
    "io.modelcontextprotocol/clientCapabilities": {"extensions": {"io.modelcontextprotocol/tasks": {}}}
}

POLICY = """
[policy]
mode = "bypass"
allow = ["web_fetch(127.0.0.1)"]
"""
MAIN_CONFIG = """
[skills.workload]
source = {workload}
[skills.count.tools.count_words]
command = ["wc", "-w"]
stdin = "{{{{text}}}}"
parameters.text = {{ type = "string" }}
[skills.count.tools.count_confined]
command = ["wc", "-w"]
stdin = "{{{{text}}}}"
parameters.text = {{ type = "string" }}
sandbox = {{ read = ["lessons"] }}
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
"""
INVOICE_SERVER = """
import sys
sys.path.append({here!r})
from workload import invoice
{imports}
server = {constructor}("orders")
server.tool(invoice, {options})
"""
CATALOG = """
import json
import ferrule

catalog = ferrule.Skill("catalog")
for number, description in enumerate(json.loads({descriptions!r})):
    catalog.tool(lambda key: key, name=f"lookup_{{number}}", description=description, read_only=True)
"""

Arguments = dict[str, object]
Caller = Callable[[str, Arguments], None]
"""A Caller calls a tool by name through one interface, and raises an exception if the call fails."""


@dataclass
class Feature:
    """A Feature is one row of the table. `arguments` takes the scale, and runs before each call."""

    title: str
    tool: str
    arguments: Callable[[int], Arguments]


@dataclass
class Setup:
    """A Setup is a config and the features that it serves. `{scale}` in its name gives one for each scale."""

    config: str
    features: list[Feature]
    options: dict[str, object] = field(default_factory=dict)
    flags: tuple[str, ...] = ()


class Site(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1

    def do_GET(self):
        _, kind, size = self.path.split("/")
        rows = [" ".join(WORDS[number % 50 :][:10]) for number in range(int(size))]
        if kind == "rows":
            content_type, body = "application/json", json.dumps(rows)
        else:
            content_type, body = "text/html", "".join(f"<p>{row}</p>" for row in rows)
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def prose(word_count):
    return " ".join(random.choices(WORDS, k=word_count))


def lines(count):
    return "\n".join(prose(10) for _ in range(count))


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def write_config_for(name, source):
    write(f"{name}.py", source)
    write(f"{name}.toml", f'[skills.{name}]\nsource = "{name}.py"\n{POLICY}')


def write_workspace(site):
    size = {"name": "size", "in": "path", "required": True, "schema": {"type": "integer"}}
    paths = {"/rows/{size}": {"get": {"operationId": "rows", "parameters": [size]}}}
    write("api.json", json.dumps({"openapi": "3.1.0", "paths": paths}))
    write("main.toml", MAIN_CONFIG.format(workload=json.dumps(str(HERE / "server.py")), site=site) + POLICY)
    for name, imports, constructor, options in [
        ("hosted", "import fastmcp", "fastmcp.FastMCP", ""),
        ("queued", "import ferrule", "ferrule.Skill", "task=True"),
    ]:
        source = INVOICE_SERVER.format(
            here=str(HERE), imports=imports, constructor=constructor, options=options
        )
        write_config_for(name, source)
    for scale in SCALES:
        descriptions = json.dumps([prose(15) for _ in range(100 * scale)])
        write_config_for(f"catalog{scale}", CATALOG.format(descriptions=descriptions))
        write(f"text{scale}.txt", lines(200 * scale))
        front_matter = f"---\nname: s{scale}\ndescription: A lesson.\n---\n"
        write(f"lessons/s{scale}/SKILL.md", front_matter + lines(50 * scale))
        rows = [f"{random.choice(WORDS[:9])},{number}" for number in range(5000 * scale)]
        write(f"table{scale}.csv", "\n".join(["word,size", *rows]))
        for number in range(300 * scale):
            write(f"tree{scale}/{number // 20}/{number}.txt", lines(20))
        write(f"tree{scale}/needle.md", "needle")
        drawing = " ".join(documents.written(prose(10), 50, 700 - 20 * row) for row in range(10))
        write(f"{scale}.pdf", documents.pdf(*["Report"] * scale, drawing=drawing))
        write(f"{scale}.xlsx", documents.workbook(Log=[prose(5).split() for _ in range(200 * scale)]))


def changed_document(name):
    """Add a comment to a document, so that the next call converts it and does not use the cache."""
    comment = os.urandom(8).hex().encode()
    if name.endswith(".pdf"):
        with open(name, "ab") as file:
            file.write(b"%" + comment + b"\n")
    else:
        with zipfile.ZipFile(name, "a") as archive:
            archive.comment = comment
    return {"path": name}


def setups(site):
    def order(scale):
        return {"items": [{"sku": "a", "quantity": 2, "price": 1.5, "tags": ["x"]}] * 50 * scale}

    def script(scale):
        return {"code": f"for number in range({10 * scale}):\n    await lookup_1(key=str(number))"}

    main = [
        Feature("function, 50 rows", "invoice", order),
        Feature("command, 500 words", "count_words", lambda n: {"text": prose(500 * n)}),
        Feature("confined command, 500 words", "count_confined", lambda n: {"text": prose(500 * n)}),
        Feature("OpenAPI, 100 rows", "api__rows", lambda n: {"size": 100 * n}),
        Feature("load_skill, 50 lines", "load_skill", lambda n: {"name": f"s{n}"}),
        Feature("read_file, 200 lines", "read_file", lambda n: {"path": f"text{n}.txt"}),
        Feature("PDF, 1 page", "read_file", lambda n: changed_document(f"{n}.pdf")),
        Feature("XLSX, 200 rows", "read_file", lambda n: changed_document(f"{n}.xlsx")),
        Feature("grep, 300 files", "grep", lambda n: {"pattern": "needle", "path": f"tree{n}"}),
        Feature("bash, 500 lines", "bash", lambda n: {"command": f"seq {500 * n}"}),
        Feature(
            "memory_upsert, 100 words", "memory_upsert", lambda n: {"key": "k", "content": prose(100 * n)}
        ),
        Feature("web_fetch, 100 paragraphs", "web_fetch", lambda n: {"url": f"{site}/page/{100 * n}"}),
        Feature("visualise, 5,000 rows", "visualise", lambda n: {"path": f"table{n}.csv"}),
    ]
    lexical = ("--ranking", "lexical")
    return [
        Setup("main.toml", main),
        Setup("hosted.toml", [Feature("hosted FastMCP tool, 50 rows", "invoice", order)]),
        Setup("queued.toml", [Feature("task, 50 rows", "invoice", order)]),
        Setup(
            "catalog{scale}.toml",
            [Feature("search_tools, 100 tools", "search_tools", lambda _: {"query": prose(4)})],
            {"search": "lexical"},
            ("--search", *lexical),
        ),
        Setup(
            "catalog1.toml",
            [Feature("script, 10 calls", "run_code", script)],
            {"code": True, "search": "lexical"},
            ("--code", *lexical),
        ),
    ]


def require(is_success, outcome):
    if not is_success:
        sys.exit(f"A call failed: {str(outcome)[:500]}")


def in_process_callers(config, setup, stack) -> dict[str, Caller]:
    loaded = ferrule.load_all([config])
    runtime = stack.enter_context(ferrule.Runtime(loaded.skills, policy=loaded.policy, **setup.options))
    session = runtime.session()
    toolset = ferrule.pydantic_ai.toolset(session)
    run = pydantic_ai.RunContext(deps=None, model=TestModel(), usage=pydantic_ai.RunUsage(), tool_call_id="1")
    adapted_tools = runtime.wait(toolset.get_tools(run))

    def python(name, arguments):
        result = session.call_sync(name, arguments)
        require(not result.is_error, result)

    def provider(name, arguments):
        response = {"content": [{"type": "tool_use", "id": "1", "name": name, "input": arguments}]}
        [result] = runtime.wait(ferrule.anthropic.respond(session, response))["content"]
        require(not result.get("is_error"), result)

    def adapter(name, arguments):
        runtime.wait(toolset.call_tool(name, arguments, run, adapted_tools[name]))

    return {"Python": python, "provider": provider, "adapter": adapter}


def mcp_caller(send, prefix="") -> Caller:
    """Return a caller that follows a task to its end. `send(method, name, body)` returns the response."""

    def ask(method, name, params):
        body = wire.request(1, method, {**params, "_meta": TASK_META}, legacy=True)
        response = send(method, name, body)
        require("result" in response, response)
        return response["result"]

    def call(name, arguments):
        result = ask("tools/call", prefix + name, {"name": prefix + name, "arguments": arguments})
        while result.get("status") == "working":
            time.sleep(0.002)
            result = ask("tasks/get", result["taskId"], {"taskId": result["taskId"]})
        result = result.get("result", result)
        require(result.get("isError") is False, result)

    return call


def stdio_caller(words, stack, prefix="") -> Caller:
    server = wire.Stdio(stack.enter_context(wire.running([*FERRULE, "serve", *words], seconds=900)), False)

    def send(method, name, body):
        server.send(body)
        return json.loads(server.receive())

    return mcp_caller(send, prefix)


def http_caller(words, stack) -> Caller:
    command = [*FERRULE, "serve", *words, "--http", "0", "--token", TOKEN]
    server = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    stack.callback(server.terminate)
    address = next(found[1] for line in server.stderr for found in re.finditer(r"//(\S+)/mcp", line))
    connection = http.client.HTTPConnection(address)

    def send(method, name, body):
        headers = {
            "Content-Type": "application/json",
            "Authorization": f"Bearer {TOKEN}",
            "MCP-Protocol-Version": wire.MODERN,
            "Mcp-Method": method,
            "Mcp-Name": name,
        }
        connection.request("POST", "/mcp", body, headers)
        return json.load(connection.getresponse())

    return mcp_caller(send)


def gateway_caller(words, stack) -> Caller:
    env = {name: value for name, value in os.environ.items() if name.startswith("XDG_")}
    upstream = {"command": FERRULE[0], "args": [*FERRULE[1:], "serve", *words], "env": env}
    # Each gateway has a config of its own, so that it does not find another's pinned tools.
    config = f"gateway-{os.urandom(4).hex()}.json"
    write(config, json.dumps({"mcpServers": {"far": upstream}}))
    return stdio_caller([config, "--mode", "bypass"], stack, prefix="far__")


def command_line_caller(config) -> Caller:
    def call(name, arguments):
        command = [*FERRULE, "call", config, name, "--json", "--args", "-"]
        finished = subprocess.run(command, input=json.dumps(arguments).encode(), capture_output=True)
        require(finished.returncode == 0, finished.stderr or finished.stdout)

    return call


def start_callers(config, setup, stack) -> dict[str, Caller]:
    words = [config, *setup.flags]
    callers = {
        "stdio": stdio_caller(words, stack),
        "gateway": gateway_caller(words, stack),
        "HTTP": http_caller(words, stack),
        **in_process_callers(config, setup, stack),
    }
    if not setup.flags:  # `ferrule call` has neither search nor code mode.
        callers["command line"] = command_line_caller(config)
    return callers


def cpu_seconds(processes):
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def wall_time(call, feature, scale):
    """Return the median seconds of a call."""
    times = []
    while len(times) < MIN_CALLS or sum(times) < WALL_SECONDS:
        arguments = feature.arguments(scale)
        start = time.perf_counter()
        call(feature.tool, arguments)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def cpu_time(call, feature, scale):
    """Return the mean CPU seconds of a call, in this process and all that it has started."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    before = cpu_seconds(processes)
    count = 0
    spent = 0.0
    while spent < CPU_SECONDS:
        for _ in range(count // 2 + 1):  # Reading the CPU time has a cost, so it is read ever more seldom.
            call(feature.tool, feature.arguments(scale))
            count += 1
        spent = cpu_seconds(processes) - before
    return spent / count


def cell(interface, callers_by_scale, feature, measure):
    figures = []
    for scale, callers in callers_by_scale.items():
        if interface not in callers:
            return "none"
        if interface != "command line":  # A new process has nothing to warm up.
            callers[interface](feature.tool, feature.arguments(scale))
        milliseconds = 1000 * measure(callers[interface], feature, scale)
        figures.append(f"{milliseconds:.0f}" if milliseconds >= 10 else f"{milliseconds:.2g}")
    return " / ".join(figures)


def print_rows(setup, features, measure):
    with ExitStack() as stack:
        configs = {scale: setup.config.format(scale=scale) for scale in SCALES}
        callers = {config: start_callers(config, setup, stack) for config in set(configs.values())}
        callers_by_scale = {scale: callers[config] for scale, config in configs.items()}
        gc.freeze()  # Otherwise a collection of all that is loaded here would count for some call.
        for feature in features:
            cells = [cell(interface, callers_by_scale, feature, measure) for interface in INTERFACES]
            print(f"| {feature.title} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("features", nargs="*", metavar="FEATURE", help="the start of a row's title")
    options = parser.parse_args()
    with ExitStack() as stack:
        root = stack.enter_context(tempfile.TemporaryDirectory())
        home = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ |= {"XDG_DATA_HOME": home, "XDG_STATE_HOME": home}
        os.chdir(root)
        site = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Site))
        threading.Thread(target=site.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}"
        write_workspace(url)
        print(f"| usual input / ten times that | {' | '.join(INTERFACES)} |")
        print("|---" * (len(INTERFACES) + 1) + "|")
        wanted = tuple(options.features) or ""
        for setup in setups(url):
            features = [feature for feature in setup.features if feature.title.startswith(wanted)]
            if features:
                print_rows(setup, features, cpu_time if options.cpu else wall_time)


if __name__ == "__main__":
    main()
