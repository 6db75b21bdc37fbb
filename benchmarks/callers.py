"""200 callers on 10 configured stdio servers, behind auth. Each caller uses one of the servers.

    python benchmarks/callers.py [CALLERS]

It counts the server processes before, during and after the calls. Each answer names the caller whom its
process was started for, and how many calls that process has had, so one that goes astray is seen.
"""

import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
import psutil

SERVERS = 10
CALLS_EACH = 5
IDLE_SECONDS = 15
VERSION = "2026-07-28"
UPSTREAM = """
import json, sys
calls = 0
for line in sys.stdin:
    message = json.loads(line)
    method = message["method"]
    response = {"error": {"code": -32601, "message": "Method not found"}}
    if method == "initialize":
        response = {"result": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}}}
    elif method == "tools/list":
        hints = {"readOnlyHint": True, "openWorldHint": False}
        response = {"result": {"tools": [{"name": "who", "annotations": hints}]}}
    elif method == "tools/call":
        calls += 1
        response = {"result": {"content": [{"type": "text", "text": f"{sys.argv[1]} {sys.argv[2]} {calls}"}]}}
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **response}), flush=True)
"""


def write_config(folder: Path) -> Path:
    (folder / "upstream.py").write_text(UPSTREAM)
    tables = []
    for number in range(SERVERS):
        command = [sys.executable, "-IS", str(folder / "upstream.py"), f"s{number}", "${caller.id}"]
        tables.append(f"[skills.s{number}]\ncommand = {json.dumps(command)}\nidle = {IDLE_SECONDS}\n")
    (folder / "ferrule.toml").write_text("\n".join(tables))
    return folder / "ferrule.toml"


def token_of(caller: str) -> str:
    return f"token-of-{caller}-0123456789"


async def ask(client: httpx2.AsyncClient, url: str, caller: str, method: str, **params: str) -> dict:
    prefix = "io.modelcontextprotocol/"
    meta = {f"{prefix}protocolVersion": VERSION, f"{prefix}clientCapabilities": {}}
    headers = {
        "authorization": f"Bearer {token_of(caller)}",
        "accept": "application/json",
        "mcp-protocol-version": VERSION,
        "mcp-method": method,
    }
    if "name" in params:
        headers["mcp-name"] = params["name"]
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {**params, "_meta": meta}}
    response = await client.post(url, json=message, headers=headers)
    return json.loads(response.text.rpartition("data: ")[2])["result"]


async def use_one_server(client: httpx2.AsyncClient, url: str, caller: str, server: str) -> tuple[float, int]:
    """Return the seconds that the first call took, and how many answers were wrong."""
    wrong_answers = 0
    seconds = []
    await ask(client, url, caller, "tools/list")
    for count in range(1, CALLS_EACH + 1):
        start = time.perf_counter()
        result = await ask(client, url, caller, "tools/call", name=f"{server}__who")
        seconds.append(time.perf_counter() - start)
        wrong_answers += result["content"][0]["text"] != f"{server} {caller} {count}"
    return seconds[0], wrong_answers


async def processes_once_none(gateway: psutil.Process, seconds: float) -> int:
    deadline = time.monotonic() + seconds
    while gateway.children() and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    return len(gateway.children())


async def measure(gateway: psutil.Process, url: str, callers: list[str]) -> dict[str, float]:
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx2.AsyncClient(timeout=120, limits=limits, trust_env=False) as client:
        await ask(client, url, callers[0], "tools/list")
        before = await processes_once_none(gateway, 10)
        start = time.perf_counter()
        outcomes = await asyncio.gather(
            *(
                use_one_server(client, url, caller, f"s{number % SERVERS}")
                for number, caller in enumerate(callers)
            )
        )
        seconds = time.perf_counter() - start
    return {
        "processes before the first call": before,
        "processes after the calls": len(gateway.children()),
        "Ferrule's memory then, in MB": gateway.memory_info().rss / 2**20,
        f"processes once idle for {IDLE_SECONDS} s": await processes_once_none(gateway, IDLE_SECONDS + 10),
        f"wrong answers, of {len(callers) * CALLS_EACH}": sum(wrong for _, wrong in outcomes),
        "seconds for all calls": seconds,
        "median seconds for a first call, all at once": statistics.median(first for first, _ in outcomes),
    }


def main() -> None:
    callers = [f"user{number}" for number in range(int(sys.argv[1]) if sys.argv[1:] else 200)]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ferrule", "serve", write_config(Path(folder)), "--http", "0"]
        tokens = ",".join(f"{caller}:{token_of(caller)}" for caller in callers)
        env = os.environ | {"FERRULE_TOKEN": tokens, "XDG_STATE_HOME": folder}
        with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
            try:
                url = next(
                    match[1] for line in process.stderr if (match := re.search(r"Serving (\S+)", line))
                )
                figures = asyncio.run(measure(psutil.Process(process.pid), url, callers))
            finally:
                process.terminate()
    print(f"| {len(callers)} callers on {SERVERS} servers | |\n|---|---|")
    for name, value in figures.items():
        print(f"| {name} | {round(value, 2)} |")


if __name__ == "__main__":
    main()
