"""These targets parse the files that configure Ferrule and its hosts."""

import json

from fuzz.target import Unsuitable, as_json, as_text, target
from support import ROOT

import ferrule
from ferrule.cli.hosts.file import ConfigFile
from ferrule.cli.hosts.secrets import Secrets
from ferrule.core.template import UriTemplate
from ferrule.sources.command.line import CommandLine
from ferrule.sources.config.variables import Variables, as_literal, read_env_file
from ferrule.sources.documents import parse_document
from ferrule.sources.skills.library import skill_folders, strict_findings

# These keys would import a module, fetch a URL or read a file that the fuzzer made up.
UNSAFE_KEYS = ("source", "openapi", "swagger", "env_file", "envFile")
SERVERS = {
    "a": {"command": "x", "args": ["${A:-b}", "~/c"], "env": {"B": "c"}, "timeout": 5, "cwd": "."},
    "b": {"url": "http://localhost", "headers": {"A": "${input:a}"}, "oauth": {"clientId": "a"}},
    "c": {"command": "x", "includeTools": ["a"], "sandbox": {"read": ["."], "hosts": ["a:1"]}},
}
HOST_CONFIG = {"mcpServers": SERVERS, "inputs": [{"id": "a", "default": "b"}], "mcp": {"excluded": ["d"]}}
FERRULE_CONFIG = {
    "skills": {
        "a": {"command": ["x", "n/${caller.id}"], "sandbox": {"write": ["n/${caller.id}"]}, "idle": 5},
        "b": {"url": "http://localhost", "headers": {"A": "${caller.email}"}, "max_instances": 2},
        "c": {"command": ["x"], "shared": True, "tools": {"a": {"name": "b", "subject": "path"}}},
    },
    "policy": {"mode": "plan", "require": ["a__* by role:b"]},
    "auth": {"tokens": {"a": {"token": "0123456789abcdef", "roles": ["b"]}}},
}
TOML = '# Mine.\nmodel = "a"\n\n[servers.a]\ncommand = "x"  # Why.\nenv.B = "c"\n\n[other]\nd = [1]\n'
YAML = "# Mine.\nservers:\n  a:\n    cmd: x  # Why.\n    args: [1]\n  b: {cmd: y}\nother: |\n  text\n"
JSON = '{\n  // Mine.\n  "servers": {\n    "a": {"command": "x"}, /* Why. */\n  },\n  "other": [1]\n}\n'


def load_config(path, data):
    document = json.dumps(parse_document(data, path.name), default=str)
    if any(key in document for key in UNSAFE_KEYS):
        raise Unsuitable
    path.write_bytes(data)
    ferrule.load_all([path])


@target(
    HOST_CONFIG,
    FERRULE_CONFIG,
    {"tools": [{"name": "a", "inputSchema": {"type": "object"}, "annotations": None}]},
    refusals=[ferrule.SetupError],
)
def json_configs(data, folder):
    load_config(folder / "config.json", data)


@target(
    "extensions:\n  a: &x {type: stdio, cmd: x, args: [1], envs: {A: b}, env_keys: [HOME]}\n  b: {<<: *x}",
    refusals=[ferrule.SetupError],
)
def yaml_configs(data, folder):
    load_config(folder / "config.yaml", data)


@target(
    (ROOT / "examples/ripgrep.toml").read_text() + "\n[policy]\nmode = 'plan'\ndeny = ['a']",
    "[mcp_servers.a]\ncommand = 'x'\nenv_vars = ['HOME']\ntool_timeout_sec = 1\nenabled_tools = ['a']",
    refusals=[ferrule.SetupError],
)
def toml_configs(data, folder):
    load_config(folder / "config.toml", data)


def splice(path, data):
    """Add an entry to a host's config and remove another, and check that the other keys are as they were."""
    path.write_bytes(data)
    file = ConfigFile(path)
    others = {key: value for key, value in file.document.items() if key != "servers"}
    entry = {"command": "ferrule", "args": ["serve", 'a "b"']}
    file.set(["servers", "ferrule"], entry)
    file.set(["servers", "a"], None)
    edited = parse_document(file.data, path.name)
    servers = edited.pop("servers")
    assert servers["ferrule"] == entry and servers.get("a") is None
    assert repr(edited) == repr(others)  # NaN is unequal to itself, but its text is not.


@target(JSON, JSON.replace("\n", "\r\n").encode("utf-16"), refusals=[ferrule.SetupError])
def json_splices(data, folder):
    splice(folder / "host.json", data)


@target(YAML, "a: &x {b: 1}\nservers: {c: *x}\n", refusals=[ferrule.SetupError])
def yaml_splices(data, folder):
    splice(folder / "host.yaml", data)


@target(TOML, "servers = { a = { b = 1 } }\n", "servers.a.b = 1\n", refusals=[ferrule.SetupError])
def toml_splices(data, folder):
    splice(folder / "host.toml", data)


@target("# Mine.\nexport A=1\nB='x y'  # Why.\nC=\"a\\nb ${A}\"\nD\n", refusals=[ferrule.SetupError])
def env_files(data, folder):
    (folder / ".env").write_bytes(data)
    read_env_file(folder / ".env")


@target("${A:-b} $${B} ${env:C:-} ${input:api-key:-d} $E", refusals=[ferrule.SetupError])
def variables(data, folder):
    text = as_text(data)
    assert Variables().expand(as_literal(text)) == text
    Variables().expand(text)


@target(
    [["x", "--token", "sk-0123456789abcdef", "--key=a b"], {"API_KEY": "a\"b'c\\d\n#e", "B": "${C:-d}"}],
)
def imported_secrets(data, folder):
    """Move a server's secrets to an env file, and check that they are read back as they were."""
    command, env = as_json(data, tuple[list[str], dict[str, str]])
    if not command or b"\\u0000" in data:
        raise Unsuitable  # A server has a program, and no argument or variable can hold a NUL.
    file = folder / "secrets.env"
    file.unlink(missing_ok=True)
    secrets = Secrets(file, set())
    secrets.take_from("server", {"command": command, "env": env})
    secrets.save()
    if secrets.values:
        assert read_env_file(file) == secrets.values


@target(
    "x://{a}/{+b}{/c,d*}{?e}\nx://1/2/3/4?e=5",
    "--n={{a}} -- {{b}} {{!c}}\n-x",
    refusals=[ferrule.ToolError],
)
def templates(data, folder):
    text, _, value = as_text(data).partition("\n")
    UriTemplate(text).match(value)
    words = text.split()
    names = CommandLine("program", words, (), (), {}).names
    line = CommandLine("program", words, (), (), dict.fromkeys(names, ()))
    assert len(line.arguments(dict.fromkeys(names, value))) == len(words)


@target(
    "---\nname: a\ndescription: Use when: x\nmetadata:\n"
    "  openclaw: {requires: {bins: [x]}, install: [{kind: brew}]}\n"
    "  ferrule:\n    tools:\n"
    "      t: {command: [echo, '{{a}}'], parameters: {a: {type: string}}}\n---\nBody",
    refusals=[ferrule.SetupError],
)
def front_matter(data, folder):
    (folder / "SKILL.md").write_bytes(data)
    strict_findings(skill_folders(folder))
