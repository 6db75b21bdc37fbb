"""An output serves a source, and yields the names that it lists and a function `call(name, arguments)`."""

import json
import re
import shlex
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx2
from providers.vendors import VENDORS
from support import FERRULE, LEGACY, MODERN, Wire, meta, serving
from support import ferrule as run

import ferrule

RULES = {"allow": ["*sign", "*greet", "*fail"], "ask": ["*burn"], "deny": ["*wipe"]}
FLAGS = [f"--{kind}={rule}" for kind, rules in RULES.items() for rule in rules]


def new_runtime(source, **options):
    return ferrule.Runtime(ferrule.load(source), policy=ferrule.Policy(**RULES), **options)


def outcome(result):
    return result.is_error, result.text


def from_mcp(response):
    if "error" in response:
        return True, response["error"]["message"]
    return response["result"]["isError"], "".join(part["text"] for part in response["result"]["content"])


def from_process(done):
    return bool(done.returncode), done.stdout + done.stderr


@contextmanager
def python(source):
    with new_runtime(source) as runtime:
        session = runtime.session()
        yield [tool.name for tool in runtime.tools()], lambda *call: outcome(session.call_sync(*call))


@contextmanager
def search(source):
    with new_runtime(source, search="lexical") as runtime:
        session = runtime.session()
        found = session.call_sync("search_tools", {"query": "greet sign burn wipe fail", "limit": 20}).value

        def call(name, arguments):
            return outcome(session.call_sync("call_tool", {"name": name, "arguments": arguments}))

        yield [tool["name"] for tool in found["tools"]], call


@contextmanager
def provider(vendor, source):
    with new_runtime(source) as runtime:
        session, tools = runtime.session(), vendor.tools(runtime)
        vendor.check(tools)
        yield list(vendor.schemas(tools)), lambda *call: outcome(*runtime.wait(vendor.turn(session, call)))


@contextmanager
def stdio(version, source):
    with Wire(*FERRULE, "serve", source, *FLAGS, version=version) as wire:

        def call(name, arguments):
            return from_mcp(wire.ask("tools/call", name=name, arguments=arguments))

        yield [tool["name"] for tool in wire.ask("tools/list")["result"]["tools"]], call


@contextmanager
def http(source):
    with serving(source, *FLAGS) as server, httpx2.Client(trust_env=False, timeout=60) as client:

        def ask(method, **params):
            headers = {"Mcp-Protocol-Version": MODERN, "Mcp-Method": method}
            headers |= {"Accept": "application/json, text/event-stream"}
            if params:
                headers["Mcp-Name"] = params["name"]
            message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {**params, "_meta": meta()}}
            return client.post(server.url, json=message, headers=headers).json()

        def call(name, arguments):
            return from_mcp(ask("tools/call", name=name, arguments=arguments))

        yield [tool["name"] for tool in ask("tools/list")["result"]["tools"]], call


@contextmanager
def command_line(source):
    def call(name, arguments):
        pairs = [f"{key}={value}" for key, value in arguments.items()]
        return from_process(run("call", source, name, *FLAGS, *pairs))

    yield [tool["name"] for tool in json.loads(run("list", source, *FLAGS, "--json").stdout)["tools"]], call


@contextmanager
def exported_skill(source):
    folder = run("export", "skill", source, *FLAGS, "--output", "exported").stdout.strip()
    page = Path(folder, "SKILL.md").read_text()
    words = shlex.split(re.search(r"^    ferrule (.*) TOOL", page, re.MULTILINE)[1])

    def call(name, arguments):
        return from_process(run(*words, name, "--args", json.dumps(arguments)))

    yield re.findall(r"^- `(.+?)`", page, re.MULTILINE), call


OUTPUTS = {output.__name__: output for output in (python, search, http, command_line, exported_skill)}
OUTPUTS |= {vendor.name: partial(provider, vendor) for vendor in VENDORS}
OUTPUTS |= {f"stdio-{version}": partial(stdio, version) for version in (MODERN, LEGACY)}
