"""Coverage-guided fuzzing of the parsers: python tests/fuzz.py TARGET -max_total_time=120

A parser may refuse its input with its own error. Any other exception is a finding, and is saved in the
current folder. Nothing that is parsed is run.
"""

import asyncio
import json
import logging
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ferrule"]):
    import ferrule
    from ferrule.builtin.shell.syntax import subjects
    from ferrule.core.masking import mask
    from ferrule.core.template import UriTemplate
    from ferrule.mcp.protocol import messages
    from ferrule.mcp.server import suspended  # noqa: F401
    from ferrule.mcp.server.connection import Connection
    from ferrule.mcp.server.server import Server
    from ferrule.sources import openapi, yaml_data  # noqa: F401
    from ferrule.sources.command.line import CommandLine
    from ferrule.sources.config import tables  # noqa: F401
    from ferrule.sources.servers import saved, server  # noqa: F401
    from ferrule.sources.skills.library import skill_folders, strict_findings
    from ferrule.system.loop import new_loop

sys.path.insert(0, str(Path(__file__).parent))
from support import ROOT, meta

FOLDER = Path(tempfile.mkdtemp())
LOOP = new_loop()
skill = ferrule.Skill("fuzz")


@skill.tool(read_only=True)
async def echo(count: int = 1, rows: list[dict[str, float | None]] | None = None) -> int:
    return count


@skill.resource("notes://{title}{?page}")
async def note(title: str, page: int = 1) -> str:
    return title


@skill.prompt
async def greet(name: str) -> str:
    return name


async def opened():
    return Server(await ferrule.Runtime(skill).__aenter__())


SERVER = LOOP.run_until_complete(opened())


class CheckedStream:
    def send(self, message):
        messages.encode(message)

    def finish(self, response):
        sent = json.loads(messages.encode(response or {}))
        assert sent.get("error", {}).get("code") != messages.INTERNAL_ERROR, sent


def fuzz_messages(data):
    async def answer():
        stream = CheckedStream()
        connection = Connection(stream.send)
        for line in messages.Lines().feed(data + b"\n"):
            with suppress(messages.ProtocolError):
                if SERVER.receive(messages.decode(line), connection, SERVER.runtime.session(), stream):
                    await asyncio.sleep(0)
        for request in list(connection.running.values()):
            await asyncio.wait([request.task], timeout=0.01)
            if request.task.done():
                request.task.result()
        connection.close()

    LOOP.run_until_complete(answer())


def fuzz_rules(data):
    text, _, subject = data.decode(errors="replace").partition("\n")
    mask(subject)
    with suppress(ferrule.DefinitionError):
        for rule in ferrule.Policy(allow=[text], deny=[text]).rules:
            rule.names(ferrule.Caller(subject))
            for each in (
                ferrule.Subject(subject),
                ferrule.Subject(subject, is_path=True),
                *subjects(subject),
            ):
                rule.matches(each)


def fuzz_templates(data):
    text, _, value = data.decode(errors="replace").partition("\n")
    UriTemplate(text).match(value)
    names = CommandLine("program", text.split(), (), (), {}).names
    with suppress(ferrule.ToolError):
        line = CommandLine("program", text.split(), (), (), dict.fromkeys(names, ()))
        assert len(line.arguments(dict.fromkeys(names, value))) == len(text.split())


def fuzz_front_matter(data):
    (FOLDER / "SKILL.md").write_bytes(data)
    with suppress(ferrule.SetupError):
        strict_findings(skill_folders(FOLDER))


def fuzz_configs(data):
    path = FOLDER / f"config.{('json', 'yaml', 'toml')[data[0] % 3 if data else 0]}"
    path.write_bytes(data[1:])
    # These would import a module, or fetch a URL, that the fuzzer made up.
    if not any(word in data for word in (b"source", b"openapi", b"\\")):
        with suppress(ferrule.SetupError):
            ferrule.load_all([path])


def request(method, **params):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": {"_meta": meta(), **params}})


SERVERS = {
    "a": {"command": "x", "args": ["${A:-b}"], "env": {"B": "c"}, "timeout": 5},
    "b": {"url": "http://localhost"},
}
SEEDS = {
    "messages": [
        request("tools/call", name="echo", arguments={"count": "2", "rows": [{"a": None}]}, requestState="x"),
        request("tools/call", name="echo", arguments={"count": "2", "rows": '[{"a": 1}]'}),
        request("resources/read", uri="notes://a?page=2"),
        request("prompts/get", name="greet", arguments={"name": "a"}),
        request("tools/list", cursor="0"),
        request("subscriptions/listen", notifications={"resourceSubscriptions": ["a"]}),
        request(
            "completion/complete", ref={"type": "ref/prompt", "name": "greet"}, argument={"name": "name"}
        ),
        '{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2024-11-05"}}\n'
        '{"jsonrpc":"2.0","id":2,"method":"logging/setLevel","params":{"level":"info"}}',
    ],
    "rules": [
        "bash(git [*]st?*) by scope:a\nenv A=1 git status | cat > x && bash -c 'rm $(ls)'",
        "*(~/**/a)\nb://u:p@h",
    ],
    "templates": ["x://{a}/{+b}{/c,d*}{?e}\nx://1/2/3/4?e=5", "--n={{a}} -- {{b}} {{!c}}\n-x"],
    "front_matter": [
        "---\nname: a\ndescription: Use when: x\nmetadata:\n"
        "  openclaw: {requires: {bins: [x]}, install: [{kind: brew}]}\n"
        "  ferrule:\n    tools:\n"
        "      t: {command: [echo, '{{a}}'], parameters: {a: {type: string}}}\n---\nBody"
    ],
    "configs": [
        "\0" + json.dumps({"mcpServers": SERVERS, "inputs": [{"id": "a", "default": "b"}]}),
        "\0" + json.dumps({"tools": [{"name": "a", "inputSchema": {"type": "object"}, "annotations": None}]}),
        "\1extensions:\n  a: &x {type: stdio, cmd: x, args: [1], envs: {A: b}, env_keys: [HOME]}\n"
        "  b: {<<: *x}",
        "\2" + (ROOT / "examples/ripgrep.toml").read_text() + "\n[policy]\nmode = 'plan'\ndeny = ['a']",
        "\2[skills.a]\ncommand = ['x']\ninclude = ['a*']\ntools.a = { name = 'b', timeout = 1 }",
    ],
}

if __name__ == "__main__":
    logging.disable()
    target, corpus = sys.argv[1], Path(tempfile.mkdtemp())
    for number, seed in enumerate(SEEDS[target]):
        (corpus / str(number)).write_text(seed)
    atheris.Setup([sys.argv[0], str(corpus), "-timeout=5", *sys.argv[2:]], globals()[f"fuzz_{target}"])
    atheris.Fuzz()
