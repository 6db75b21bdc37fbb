"""Time Ferrule's gateway and FastMCP's proxy on stdio, each in front of the TypeScript server.

    python benchmarks/gateway.py [--legacy]

A tool with no hints may write, so Ferrule sends its calls upstream one at a time. A read-only tool's
go side by side. The TypeScript server needs `bash .ci/install`.
"""

import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import wire
from run import HERE, TOOLS, show

LEGACY = "--legacy" in sys.argv
PROXY = """
import json, sys
from fastmcp.server import create_proxy
create_proxy(json.load(open(sys.argv[1]))).run(show_banner=False, log_level="error")
"""


def typescript_server() -> list[str]:
    """The peer, with `add_sync` declared read-only. Node looks for packages from its folder upwards."""
    script, entry = TOOLS / "gateway_upstream.mjs", '["add_sync", {'
    source = (HERE / "peer_typescript.mjs").read_text()
    assert entry in source
    script.write_text(source.replace(entry, entry + " annotations: { readOnlyHint: true },"))
    return [str(TOOLS / "node/bin/node"), str(script)]


def config(folder: str, commands: list[list[str]]) -> str:
    servers = {f"ts{n}": {"command": words[0], "args": words[1:]} for n, words in enumerate(commands)}
    path = Path(folder, "servers.json")
    path.write_text(json.dumps({"mcpServers": servers}))
    return str(path)


class Client(wire.Stdio):
    def receive(self) -> bytes:
        """A server that joins late is announced, which is no answer."""
        while b"/list_changed" in (line := super().receive()):
            pass
        return line


def ferrule(path: str) -> list[str]:
    return [sys.executable, "-m", "ferrule", "serve", path, "--allow", "ts0__*"]


def sum_case(tool: str) -> wire.Case:
    """The answer is looked for among the lines, since Ferrule fences the text as untrusted."""
    _, arguments, _ = wire.sum_case(tool)
    total = str(sum(arguments.values()))
    return tool, arguments, lambda result: total in result["content"][0]["text"].splitlines()


def call_figures(command: list[str], prefix: str = "") -> dict[str, float]:
    writes, reads = (partial(sum_case, prefix + tool) for tool in ("add", "add_sync"))
    with wire.running(command) as process:
        server = Client(process, LEGACY)
        while not server.list_tools():
            time.sleep(0.01)
        server.calls_per_s(reads)  # Node's compiler warms up.
        return {
            "call_ms": server.latency_ms(writes),
            "calls_per_s": server.calls_per_s(writes),
            "read_only_calls_per_s": server.calls_per_s(reads),
        }


def listed_seconds(path: str, tools: int) -> float:
    """The time from Ferrule's start until it lists that many tools, and `read_result`."""
    start = time.perf_counter()
    with wire.running(ferrule(path)) as process:
        client = Client(process, LEGACY)
        while client.list_tools() != tools + 1:
            if time.perf_counter() - start > 60:
                sys.exit("the tool list is incomplete")
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        time.sleep(0.2)  # The lists are saved in the background.
        return seconds


def alone_seconds(commands: list[list[str]]) -> float:
    """The same servers, started all at once with no gateway: the least that the cores allow."""

    def start(command: list[str]) -> float:
        with wire.running(command) as process:
            wire.Stdio(process, LEGACY).list_tools()
            return time.perf_counter()

    began = time.perf_counter()
    with ThreadPoolExecutor(len(commands)) as pool:
        return max(pool.map(start, commands)) - began


def main() -> None:
    os.environ["FASTMCP_CHECK_FOR_UPDATES"] = "off"
    upstream = typescript_server()
    with wire.running(upstream) as process:
        tools_each = Client(process, LEGACY).list_tools()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_STATE_HOME"] = folder
        path = config(folder, [upstream])
        direct, ours = call_figures(upstream), call_figures(ferrule(path), "ts0__")
        theirs = call_figures([sys.executable, "-c", PROXY, path])
        print("| figure | no gateway | Ferrule | FastMCP's proxy | times better |\n|---|---|---|---|---|")
        for name, value in ours.items():
            ratio = value / theirs[name] if name.endswith("_per_s") else theirs[name] / value
            print(f"| {name} | {show(direct[name])} | {show(value)} | {show(theirs[name])} | {ratio:.1f}x |")

        print("\n| seconds until listed | no gateway | Ferrule | Ferrule's second start |\n|---|---|---|---|")
        staggered = [["sh", "-c", f'sleep {n / 5}; exec "$@"', "sh", *upstream] for n in range(1, 11)]
        for name, commands in {
            "one server": [upstream],
            "ten servers": [upstream] * 10,
            "one that first waits 2 s": staggered[-1:],
            "ten that first wait 0.2 to 2 s": staggered,
        }.items():
            os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(dir=folder)
            path = config(folder, commands)
            first, second = (listed_seconds(path, tools_each * len(commands)) for _ in range(2))
            print(f"| {name} | {alone_seconds(commands):.2f} | {first:.2f} | {second:.2f} |")


if __name__ == "__main__":
    main()
