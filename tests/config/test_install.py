import json
import os
import sys
from functools import partial

import pytest
import tomlkit
import yaml
from config.helpers import SERVER, UPSTREAM, run, write
from hypothesis import given
from hypothesis import strategies as st
from support import Wire, ferrule

from ferrule import load
from ferrule.cli.hosts.file import ConfigFile
from ferrule.cli.hosts.known import HOSTS
from ferrule.cli.hosts.splice import set_in_json, set_in_toml, set_in_yaml
from ferrule.sources.config.hosts import HostConfig
from ferrule.sources.config.variables import Variables
from ferrule.sources.documents import parse_document, read_document

JSON = """// Mine
{
\t"theme": "dark", /* a } here */
\t"SECTION": {
\t\t// The first
\t\t"other": {"command": "café", "args": ["//", "ferrule"],},
\t},
}
"""
YAML = """# Mine
SECTION:   # The first
    # About other
    other:
        cmd: café   # a } here
        args:
        - 'a'

# The end
GOOSE_MODEL: "x"
"""
TOML = """# Mine
model = 'x'  # a } here

[SECTION.other]
command   = "café"

# The end
[tui]
animations = false
"""
FILES = {
    "goose": ("config/goose/config.yaml", YAML),
    "claude-code": (".claude.json", JSON),
    "claude-desktop": ("config/Claude/claude_desktop_config.json", JSON),
    "cursor": (".cursor/mcp.json", JSON),
    "vscode": ("config/Code/User/mcp.json", JSON),
    "codex": (".codex/config.toml", TOML),
    "gemini": (".gemini/settings.json", JSON),
}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    for name in ("CODEX_HOME", "CLAUDE_CONFIG_DIR", "GEMINI_CLI_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


install = partial(run, "install")
uninstall = partial(run, "uninstall")


def entry(path, host):
    return read_document(path)[HOSTS[host].section]["ferrule"]


@pytest.mark.skipif(sys.platform != "linux", reason="the paths are Linux's")
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_the_rest_of_the_file_stays(tmp_path, host, newline, encoding):
    path = write(tmp_path / FILES[host][0], "")
    before = FILES[host][1].replace("SECTION", HOSTS[host].section).replace("\n", newline).encode(encoding)
    path.write_bytes(before)
    for words in (["memory"], ["memory", "--deny", "memory_forget"]):
        assert install(host, *words) == 0
        after = path.read_bytes()
        lines = iter(after.splitlines(keepends=True))
        assert all(line in lines for line in before.splitlines(keepends=True))
        assert after.count(b"\n") == after.count(newline.encode())
        assert set(words) <= set(entry(path, host)["args"])
    assert install(host, *words) == 0 and path.read_bytes() == after


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("empty", [None, "", "{}"])
def test_a_missing_or_empty_file(host, empty):
    path = HOSTS[host].file()
    if empty is not None:
        write(path, "# Nothing yet" if empty and host == "codex" else empty)
    assert install(host, "memory") == 0
    assert [skill.name for skill in load(path)] == ["ferrule"]
    assert ("--root" in entry(path, host)["args"]) == (host in ("claude-desktop", "cursor", "vscode"))


@pytest.mark.parametrize("source", ["my_tools.py", "my_tools:skill"])
def test_the_entry_starts_the_server_from_any_folder(tmp_path, source):
    write(tmp_path / "my_tools.py", UPSTREAM.read_text())
    elsewhere = write(tmp_path / "elsewhere/msgspec.py", "raise SystemExit('the wrong module')").parent
    assert install("claude-code", source, "--file", ".mcp.json", "--audit", "calls.jsonl") == 0
    found = entry(tmp_path / ".mcp.json", "claude-code")
    with Wire(found["command"], *found["args"], cwd=elsewhere, env=found.get("env", {})) as wire:
        assert wire.call("lookup", word="a")["content"][0]["text"] == "A"
    assert "lookup" in (tmp_path / "calls.jsonl").read_text()


def test_a_dry_run_prints_only_the_entry(tmp_path, capfd):
    path = write(tmp_path / ".cursor/mcp.json", {"mcpServers": {"other": {"env": {"A": "private"}}}})
    before = path.read_bytes()
    assert install("cursor", "memory", "--dry-run") == 0
    assert (
        list(json.loads(capfd.readouterr().out)["mcpServers"]) == ["ferrule"] and path.read_bytes() == before
    )


def test_what_the_user_added_to_the_entry_stays(tmp_path):
    text = "extensions:\n  ferrule:\n    cmd: ferrule\n    args:\n    - serve\n    # Slow\n    timeout: 900\n"
    path = write(tmp_path / "goose.yaml", text)
    assert install("goose", "memory", "--file", path) == 0
    assert (
        entry(path, "goose")["args"][-1] == "memory" and "    # Slow\n    timeout: 900\n" in path.read_text()
    )


def test_variables_are_passed_on_by_name(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("DB_PASS", "correct-horse")
    config = write(tmp_path / "mcp.json", {"mcpServers": {"db": SERVER | {"env": {"A": "${DB_PASS}"}}}})
    assert install("codex", config) == install("gemini", config) == 0
    assert entry(tmp_path / ".codex/config.toml", "codex")["env_vars"] == ["DB_PASS"]
    assert entry(tmp_path / ".gemini/settings.json", "gemini")["env"] == {"DB_PASS": "$DB_PASS"}
    assert "DB_PASS" not in capfd.readouterr().err
    assert install("claude-desktop", config) == 0 and "Your sources read DB_PASS." in capfd.readouterr().err


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ('{"a": 1\n"b"}', ["cursor", "memory"], "line 2"),
        ("[]", ["cursor", "memory"], "a mapping of servers"),
        ("null", ["cursor", "memory"], "cannot be edited safely"),
        ('{"mcpServers": [1]}', ["cursor", "memory"], "a mapping of servers"),
        ('{"mcpServers": {"ferrule": {"command": "npx"}}}', ["cursor", "memory"], "another server"),
        ("{}", ["cursor", "gone.py"], "no file"),
        ("{}", ["cursor", "memory", "--mode", "plann"], "'plan'"),
        ("{}", ["cursr"], "'cursor'"),
    ],
)
def test_nothing_is_written_after_a_fault(tmp_path, capfd, text, words, message):
    path = write(tmp_path / ".cursor/mcp.json", text)
    assert install(*words) == 2 and message in capfd.readouterr().err and path.read_text() == text


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("install", "a: &x 1\nb: &x 2\n"),
        ("install", "a:\t1\n"),
        ("uninstall", "extensions:\n  ferrule:\n  ferrule: {cmd: ferrule, args: [serve]}\n"),
    ],
)
def test_yaml_that_cannot_be_edited_stays_as_it_is(tmp_path, capfd, command, text):
    path = write(tmp_path / "goose.yaml", text)
    assert run(command, "goose", "--file", path) == 2
    assert "cannot be edited safely" in capfd.readouterr().err and path.read_text() == text


KEYS = st.sampled_from("abc")
LEAVES = st.sampled_from(["é #", '"{', "no", "1e3", "\\", "😀", 1, True, [], ["x", "y"]])
TREES = st.recursive(LEAVES, lambda inner: st.dictionaries(KEYS, inner), max_leaves=6)
STYLES = [
    ("a.json", json.dumps, set_in_json),
    ("a.json", lambda data: json.dumps(data, indent=4), set_in_json),
    ("a.yaml", lambda data: yaml.safe_dump(json.loads(json.dumps(data))), set_in_yaml),
    ("a.yaml", lambda data: json.dumps(data, ensure_ascii=False), set_in_yaml),
    ("a.toml", tomlkit.dumps, set_in_toml),
]


@pytest.mark.parametrize(("name", "dump", "set_value"), STYLES)
@given(st.dictionaries(KEYS, TREES), st.lists(KEYS, min_size=1, max_size=3), TREES)
def test_one_value_is_set_and_no_other(name, dump, set_value, data, keys, value):
    text = dump(data)
    table = expected = parse_document(text.encode(), name)
    for key in keys[:-1]:
        table = table.setdefault(key, {})
        if not isinstance(table, dict):
            return
    table[keys[-1]] = value
    assert parse_document(set_value(text, {tuple(keys): value}).encode(), name) == expected


def test_a_module_is_looked_for_where_it_was_last_installed_from(tmp_path, monkeypatch):
    for folder in ("old", "new", "new"):
        monkeypatch.chdir(write(tmp_path / folder / "moved.py", UPSTREAM.read_text()).parent)
        assert install("cursor", "moved:skill") == 0
    folders = entry(tmp_path / ".cursor/mcp.json", "cursor")["env"]["PYTHONPATH"].split(os.pathsep)
    assert folders == [str(tmp_path / "new"), str(tmp_path / "old")]


def test_half_an_emoji_in_the_hosts_history_stays(tmp_path):
    history = r'"history": ["cut \ud83d"]'
    path = write(tmp_path / ".claude.json", f"{{{history}}}")
    assert install("claude-code", "memory") == 0
    assert history in path.read_text() and entry(path, "claude-code")["args"][-1] == "memory"


def test_a_second_install_says_what_it_replaces(tmp_path):
    file = ("--file", tmp_path / "mcp.json")
    assert "replaces" not in ferrule("install", "codex", "memory", "--deny", "memory_forget", *file).stderr
    assert "replaces `serve memory --deny memory_forget`" in ferrule("install", "codex", "web", *file).stderr


@pytest.mark.parametrize(("name", "dump"), [style[:2] for style in STYLES])
@given(st.dictionaries(KEYS, TREES), st.lists(KEYS, min_size=1, max_size=3))
def test_one_value_is_removed_and_no_other(tmp_path, name, dump, data, keys):
    file = ConfigFile(write(tmp_path / name, dump(data)))
    expected = {path: value for path, value in leaves(file.document) if list(path[: len(keys)]) != keys}
    file.set(keys, None)
    assert dict(leaves(parse_document(file.data, name) or {})) == expected


@pytest.mark.parametrize(("name", "dump"), [style[:2] for style in STYLES])
@given(st.dictionaries(KEYS, TREES, min_size=1), st.data())
def test_many_values_change_at_once_as_they_would_one_by_one(tmp_path, name, dump, servers, draws):
    path = write(tmp_path / name, dump({"servers": servers}))
    together, separately = ConfigFile(path), ConfigFile(path)
    names = st.sampled_from(sorted(servers)) | KEYS
    values = draws.draw(st.dictionaries(names, st.none() | st.integers(0, 9)))
    together.update({("servers", key): value for key, value in values.items()})
    for key, value in values.items():
        separately.set(["servers", key], value)
    assert dict(leaves(parse_document(together.data, name) or {})) == dict(leaves(separately.document))
    if name == "a.json":
        json.loads(together.data)  # A comma that is left over would make the file invalid for its host.


def leaves(data, path=()):
    if isinstance(data, dict):
        for key, value in data.items():
            yield from leaves(value, (*path, key))
    elif data is not None:
        yield path, data


@pytest.mark.parametrize(
    ("platform", "host", "path"),
    [
        ("darwin", "vscode", "Library/Application Support/Code/User/mcp.json"),
        ("darwin", "claude-desktop", "Library/Application Support/Claude/claude_desktop_config.json"),
        ("darwin", "goose", "config/goose/config.yaml"),
        ("win32", "vscode", "Roaming/Code/User/mcp.json"),
        ("win32", "goose", "Roaming/Block/goose/config/config.yaml"),
        ("win32", "claude-desktop", "Roaming/Claude/claude_desktop_config.json"),
        (
            "win32",
            "claude-desktop",
            "Packages/Claude_1a/LocalCache/Roaming/Claude/claude_desktop_config.json",
        ),
    ],
)
def test_the_file_on_other_systems(tmp_path, monkeypatch, platform, host, path):
    expected = write(tmp_path / path, "")
    monkeypatch.setenv("APPDATA", str(tmp_path / "Roaming"))
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path))
    monkeypatch.setattr(sys, "platform", platform)
    assert HOSTS[host].file() == expected


def test_hosts_are_made_to_start_the_entry(tmp_path):
    settings = write(tmp_path / ".gemini/settings.json", {"mcp": {"allowed": ["other"]}})
    assert install("gemini", "memory") == install("gemini", "web") == install("codex", "memory") == 0
    assert read_document(settings)["mcp"]["allowed"] == ["other", "ferrule"]
    assert entry(tmp_path / ".codex/config.toml", "codex")["required"] is True


URL = "http://127.0.0.1:1/mcp"


@pytest.mark.parametrize("host", [name for name in HOSTS if name != "claude-desktop"])
def test_a_url_becomes_a_remote_entry(host, monkeypatch):
    assert install(host, "memory") == install(host, URL, "--header", "Authorization: Bearer ${TEAM}") == 0
    path = HOSTS[host].file()
    written = entry(path, host)
    monkeypatch.setenv("TEAM", "sesame")
    config = HostConfig(read_document(path), path)
    table = config.resolved(config.tables("a", written)["a"], Variables())
    assert (table["url"], table["headers"]) == (URL, {"Authorization": "Bearer sesame"})
    assert install(host, f"{URL}/other") == 0 and "TEAM" not in path.read_text()


@pytest.mark.parametrize("words", [["cursor", "--local"], ["cursor", "--deny", "x"], ["claude-desktop"]])
def test_a_url_that_needs_a_local_ferrule(words):
    assert install(words[0], URL, *words[1:]) == 0
    assert URL in entry(HOSTS[words[0]].file(), words[0])["args"]


@pytest.mark.skipif(sys.platform != "linux", reason="the paths are Linux's")
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("edit", [("Mine", "Mine"), ("Mine", "Still mine")])
def test_uninstall_gives_the_file_back_with_any_later_edit(tmp_path, host, edit):
    before = FILES[host][1].replace("SECTION", HOSTS[host].section)
    path = write(tmp_path / FILES[host][0], before)
    assert install(host, "memory") == install(host, "web", "--name", "second") == 0
    path.write_text(path.read_text().replace(*edit))
    assert uninstall(host, "--name", "second") == 0
    assert read_document(path)[HOSTS[host].section].keys() == {"other", "ferrule"}
    assert uninstall(host) == 0
    assert path.read_text().split() == before.replace(*edit).split()
    assert edit[0] != edit[1] or path.read_text() == before


def test_uninstall_removes_a_file_that_install_made_and_an_entry_made_by_hand(tmp_path):
    assert install("claude-code", "memory", "--file", ".mcp.json") == 0
    servers = {"ferrule": {"command": "ferrule", "args": ["serve"]}, "other": SERVER}
    own = write(tmp_path / ".claude.json", {"mcpServers": servers})
    assert uninstall("claude-code", "--dry-run") == 0 and (tmp_path / ".mcp.json").exists()
    assert uninstall("claude-code") == 0
    assert not (tmp_path / ".mcp.json").exists() and read_document(own) == {"mcpServers": {"other": SERVER}}
