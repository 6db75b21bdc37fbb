"""200 connections for a minute, dropping a tenth of their calls midway: no answer lost, and memory flat."""

import asyncio
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import wire

SERVER = Path(__file__).parent.parent / "tests" / "fixtures" / "unruly.py"
SECONDS = float(sys.argv[1]) if sys.argv[1:] else 60
counts = Counter()


def request(number, name, arguments):
    body = wire.request(number, "tools/call", {"name": name, "arguments": arguments}, legacy=False)
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n"
    routing = f"MCP-Protocol-Version: {wire.MODERN}\r\nMcp-Method: tools/call\r\nMcp-Name: {name}\r\n"
    return f"POST /mcp HTTP/1.1\r\n{head}{routing}\r\n".encode() + body


async def client(port, deadline):
    while time.monotonic() < deadline:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while random.random() > 0.1:
            number = random.randrange(10**6)
            name, arguments, expected = random.choice(
                [("add", {"a": number}, str(number + 1)), ("nap", {"seconds": 0.01}, "rested")]
            )
            writer.write(request(number, name, arguments))
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 30)
            reply = json.loads(await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1])))
            is_right = (reply["id"], reply["result"]["content"][0]["text"]) == (number, expected)
            counts["right" if is_right else "wrong"] += 1
        writer.write(request(0, "nap", {"seconds": 60}))
        await asyncio.sleep(0.02)
        writer.close()
        counts["dropped"] += 1


async def main(server, port):
    clients = asyncio.gather(*(client(port, time.monotonic() + SECONDS) for _ in range(200)))
    for _ in range(6):
        await asyncio.sleep(SECONDS / 6)
        print(f"{wire.resident_mb(server.pid):.1f} MB", dict(counts))
    await clients


command = [sys.executable, "-m", "ferrule", "serve", SERVER, "--http", "0"]
with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
    try:
        asyncio.run(main(process, int(re.search(r":(\d+)/mcp", process.stderr.readline())[1])))
    finally:
        process.terminate()
sys.exit(counts["wrong"])
