"""What tests share: the command, real programs, data sets, and raw MCP peers."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import jsonschema_rs
import psutil
import pytest

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
TOOLS = ROOT / ".tools"
FERRULE = [sys.executable, "-m", "ferrule"]
MODERN, LEGACY = "2026-07-28", "2025-11-25"
PATH = os.pathsep.join([str(TOOLS / "node/bin"), str(TOOLS / "node_modules/.bin"), os.environ["PATH"]])


def program(name):
    """The path of a system program, or a skip."""
    path = str(TOOLS / "node/bin") if name == "node" else PATH  # Only ours has the packages beside it.
    return shutil.which(name, path=path) or pytest.skip(f"needs {name}, which .ci/install installs")


def data(relative):
    """A file or folder of the public data sets beside the checkout, or a skip."""
    path = ROOT.parent / "shared" / "data" / relative
    return path if path.exists() else pytest.skip(f"needs the data set {relative}")


def ferrule(*words, **options):
    options.setdefault("input", "")
    return subprocess.run(
        [*FERRULE, *map(str, words)], capture_output=True, text=True, timeout=100, **options
    )


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def meta(capabilities=None, **more):
    prefix = "io.modelcontextprotocol/"
    return {f"{prefix}protocolVersion": MODERN, f"{prefix}clientCapabilities": capabilities or {}, **more}


@cache
def spec(version, name):
    """A validator for one of the protocol's types."""
    schema = json.loads(data(f"mcp-schema/{version}.json").read_text())
    return jsonschema_rs.validator_for({**schema, "$ref": f"#/$defs/{name}"})


@contextmanager
def serving(*words, port=0, **options):
    """`ferrule serve` on a free loopback port. The process gets `url`, and `log` with its stderr lines."""
    command = [*FERRULE, "serve", *map(str, words), "--http", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        process.log = []
        reader = threading.Thread(target=lambda: [process.log.append(line) for line in process.stderr])
        reader.start()
        try:
            until(lambda: "Serving " in "".join(process.log) or process.poll() is not None, 60)
            announced = re.search(r"Serving (\S+)", "".join(process.log))
            assert announced, process.log
            process.url = announced[1]
            yield process
        finally:
            process.terminate()
            try:
                process.wait(15)
            finally:
                process.kill()
                reader.join()


class Wire:
    """A server process on stdio, spoken to in raw lines."""

    def __init__(self, *command, version=MODERN, capabilities=None, **options):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen([*map(str, command)], stdin=pipe, stdout=pipe, **options)
        self.version, self.capabilities, self.number, self.notes = version, capabilities or {}, 0, []
        if version != MODERN:
            hello = {"protocolVersion": version, "capabilities": self.capabilities}
            self.hello = self.ask("initialize", **hello, clientInfo={"name": "test", "version": "1"})
            self.write({"jsonrpc": "2.0", "method": "notifications/initialized"})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.__exit__(None, None, None)

    def write(self, message):
        self.process.stdin.write(
            (message if isinstance(message, bytes) else json.dumps(message).encode()) + b"\n"
        )
        self.process.stdin.flush()

    def read(self):
        return json.loads(self.process.stdout.readline())

    def message(self, method, **params):
        self.number += 1
        if self.version == MODERN:
            params["_meta"] = meta(self.capabilities, **params.get("_meta", {}))
        return {"jsonrpc": "2.0", "id": self.number, "method": method, "params": params}

    def start(self, method, **params):
        self.write(self.message(method, **params))
        return self.number

    def ask(self, method, **params):
        """The response to a request. What comes before it is kept in `notes`."""
        number = self.start(method, **params)
        while (message := self.read()).get("id") != number:
            self.notes.append(message)
        return message

    def call(self, name, /, **arguments):
        return self.ask("tools/call", name=name, arguments=arguments)["result"]
