import json
import sys
from functools import partial
from unittest.mock import Mock

import pytest
import tomlkit
import yaml
from config.helpers import SERVER, UPSTREAM, run, write
from hypothesis import given
from hypothesis import strategies as st
from support import Wire

from ferrule import load
from ferrule.cli.hosts.secrets import Secrets
from ferrule.sources.config.variables import read_env_file
from ferrule.sources.documents import parse_document, read_document


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("CODEX_HOME", "CLAUDE_CONFIG_DIR", "GEMINI_CLI_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hosts(tmp_path):
    claude = {"shared": SERVER, "db": SERVER | {"env": {"LOGIN": "correct-horse"}}, "odd": {"type": "ws"}}
    codex = {"shared": SERVER, "db": SERVER | {"env": {"LOGIN": "battery-staple"}}}
    gemini = {"mcp": {"allowed": ["notes"]}, "mcpServers": {"notes": SERVER, "unused": SERVER}}
    return {
        "claude-code": write(tmp_path / ".claude.json", {"starts": 1, "mcpServers": claude}),
        "codex": write(tmp_path / ".codex/config.toml", "# Mine\n" + tomlkit.dumps({"mcp_servers": codex})),
        "gemini": write(tmp_path / ".gemini/settings.json", gemini),
    }


def test_three_hosts_move_in_and_out(tmp_path, hosts, capfd):
    before = {host: path.read_bytes() for host, path in hosts.items()}
    assert run("import") == 0 and before == {host: path.read_bytes() for host, path in hosts.items()}
    text = (tmp_path / "ferrule.toml").read_text()
    assert list(read_document(tmp_path / "ferrule.toml")["skills"]) == ["shared", "db", "db_codex", "notes"]
    assert "horse" not in text and "staple" not in text and f'# sandbox = {{ read = ["{UPSTREAM}"]' in text

    assert run("import", "--replace") == 0 and (tmp_path / "ferrule.toml").read_text() == text
    assert "left out odd" in capfd.readouterr().err
    claude, codex, gemini = map(read_document, hosts.values())
    assert claude["mcpServers"].keys() == {"ferrule", "odd"}
    assert [name for name, entry in codex["mcp_servers"].items() if entry.get("enabled", True)] == ["ferrule"]
    assert gemini["mcpServers"].keys() == {"ferrule", "unused"} and "ferrule" in gemini["mcp"]["allowed"]

    entry, project = claude["mcpServers"]["ferrule"], write(tmp_path / "project/a", "").parent
    with Wire(entry["command"], *entry["args"], cwd=project) as wire:
        seen = json.loads(wire.call("db_codex__started_with")["content"][0]["text"])
    assert seen["env"]["LOGIN"] == "battery-staple" and seen["cwd"] == str(project)

    assert [run("uninstall", host) for host in hosts] == [0, 0, 0]
    assert before == {host: path.read_bytes() for host, path in hosts.items()}


@pytest.mark.parametrize(
    ("host", "file", "section", "dump"),
    [
        ("claude-code", ".claude.json", "mcpServers", partial(json.dumps, indent=2)),
        ("codex", ".codex/config.toml", "mcp_servers", tomlkit.dumps),
        ("goose", "goose.yaml", "extensions", yaml.safe_dump),
    ],
)
def test_a_config_is_not_parsed_again_for_each_server(tmp_path, monkeypatch, host, file, section, dump):
    servers = {f"server{number}": {"command": "npx", "args": [f"notes{number}"]} for number in range(30)}
    path = write(tmp_path / file, dump({section: servers}))
    parse = Mock(wraps=parse_document)
    monkeypatch.setattr("ferrule.cli.hosts.file.parse_document", parse)
    assert run("import", path, "--replace") == 0
    entries = read_document(path)[section]
    assert [name for name, entry in entries.items() if entry.get("enabled", True)] == ["ferrule"]
    write(path, path.read_text() + "\n")  # After an edit, the saved copy cannot simply be put back.
    assert run("uninstall", host) == 0
    assert read_document(path) == {section: servers}
    assert parse.call_count < len(servers) / 2


def test_claude_codes_limits_on_a_server_outlast_the_import(tmp_path, monkeypatch, capfd):
    servers = dict.fromkeys(["my.db", "my", "open", "rejected"], SERVER)
    config = write(tmp_path / "project/.mcp.json", {"mcpServers": servers})
    monkeypatch.chdir(config.parent)
    write(tmp_path / ".claude/settings.json", {"permissions": {"ask": ["mcp__my", "Bash(rm *)"]}})
    own_settings = {
        "permissions": {"deny": ["mcp__my_db__lookup", "mcp__m*__started_*", "mcp__elsewhere"]},
        "hooks": {"PreToolUse": [{"matcher": "mcp__open__.*"}]},
        "disabledMcpjsonServers": ["rejected"],
    }
    write(config.parent / ".claude/settings.local.json", own_settings)
    assert run("import", config, "--replace") == 0
    assert "names a tool of open, and will stop matching" in capfd.readouterr().err
    entries = read_document(config)["mcpServers"]
    assert entries.keys() == {"ferrule", "rejected"}
    source, *flags = entries["ferrule"]["args"][4:]
    assert set(flags) == {
        "--ask=my__*",
        "--deny=my_db__lookup",
        "--deny=my_db__started_*",
        "--deny=my__started_*",
    }
    assert run("call", source, "open__lookup", "word=a", *flags) == 0
    assert run("call", source, "my__lookup", "word=a", *flags) == 3
    assert run("call", source, "my_db__lookup", "word=a", *flags) == 3


def test_what_changed_after_the_import_outlasts_uninstall(hosts):
    expected = {host: read_document(path) for host, path in hosts.items()}
    assert run("import", "--replace") == 0
    for host in ("claude-code", "gemini"):
        document = read_document(hosts[host])
        document["mcpServers"]["new"] = expected[host]["mcpServers"]["new"] = SERVER
        write(hosts[host], document)
    write(hosts["codex"], "# Later\n" + hosts["codex"].read_text())
    assert run("import", "--replace") == 0 and "new" not in read_document(hosts["claude-code"])["mcpServers"]
    assert [run("uninstall", host) for host in hosts] == [0, 0, 0]
    assert expected == {host: read_document(path) for host, path in hosts.items()}


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "a", "env": {"TOKEN": "hunter2"}},
        {"command": "a", "env": {"TOKEN": "${MINE:-hunter2}"}},
        {"command": "a", "env": {"DSN": "postgres://${USER}:hunter2@db/x"}},
        {"command": "a", "args": ["--api-key", "hunter2"]},
        {"command": "a --password=hunter2"},
        {"command": "docker", "args": ["run", "-e", "API_TOKEN=hunter2"]},
        {"command": "a", "args": ["--header", "Authorization: Bearer hunter2"]},
        {"command": "a", "args": ["--config", '{"apiKey": "hunter2"}']},
        {"command": "sh", "args": ["-c", "a --token hunter2"]},
        {"command": "a", "args": ["postgres://ann:hunter2@db/x", "sk-hunter2hunter2"]},
        {"url": "http://127.0.0.1:1/mcp?key=hunter2", "headers": {"X-Team": "a-hunter2"}},
        {"command": "a", "args": ["db.example", "ann", "hunter2"]},
        {"command": "a", "args": ["-a", "hunter2", "-phunter2", "ann:hunter2@db", "--pw=hunter2"]},
        {"command": "a", "args": ["/hunter2", "hunter2==", "https://hunter2hunter2hunter2.example"]},
        {"command": "a", "args": ["redis://hunter2:12/34@db"], "env": {"PW": "hunter2"}},
        {"command": "npx", "args": ["-y", "notes", "hunter2"]},
        {"command": "python", "args": ["-mnotes", "hunter2"]},
        {"command": "docker", "args": ["run", "shop/node", "hunter2"]},
        {"command": "docker", "args": ["run", "-e", "PW=hunter2", "notes", "hunter2"]},
        {"url": "http://ann:hunter2@127.0.0.1:1/mcp"},
        {"url": "http://127.0.0.1:1/mcp?pw=hunter2"},
        {"url": "http://127.0.0.1:1/s/hunter2/mcp"},
        {
            "url": "http://127.0.0.1:1",
            "oauth": {"clientId": "a", "clientSecret": "hunter2", "issuer": "https://a"},
        },
    ],
)
def test_no_secret_is_copied_or_lost(tmp_path, capfd, entry):
    assert run("import", write(tmp_path / "mcp.json", {"mcpServers": {"a": entry}})) == 0
    assert "hunter2" not in (tmp_path / "ferrule.toml").read_text() + capfd.readouterr().err
    env_file = tmp_path / read_document(tmp_path / "ferrule.toml")["env_file"]
    assert "hunter2" in env_file.read_text() and env_file.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    "command",
    [
        "npx -y @shop/server-notes@1.2.0 --token ${TOKEN} ~/notes",
        "cmd /c npx.cmd -y mcp-remote https://shop.example/v1/mcp",
        "docker run -i --rm -e SHOP_TOKEN -v /data:/data registry.example/shop/notes:1.2",
        "uv --directory /opt/notes run server.py --verbose=true",
        "/opt/notes/bin/python3.12 -m notes.server ${workspaceFolder}/notes",
    ],
)
def test_what_is_no_secret_stays_readable(tmp_path, command):
    env = {"DEBUG": "1", "API": "https://shop.example/v1", "KEY": "${KEY}", "DATA": str(tmp_path)}
    table = {"command": command.split(), "env": env}
    assert Secrets(tmp_path / "a.env", set()).take_from("a", table) == table


@pytest.mark.slow
def test_a_server_gets_the_arguments_that_were_moved(tmp_path):
    words = ["hunter2", "--level=debug", "https://shop.example/hooks/hunter2?a=b", "two words", "$HOME"]
    entry = {"command": sys.executable, "args": [str(UPSTREAM), *words]}
    assert run("import", write(tmp_path / "mcp.json", {"mcpServers": {"a": entry}})) == 0
    assert "https://shop.example/${A_ARGUMENT_PATH}" in (tmp_path / "ferrule.toml").read_text()
    with Wire(sys.executable, "-m", "ferrule", "serve", "ferrule.toml", cwd=tmp_path) as wire:
        seen = json.loads(wire.call("a__started_with")["content"][0]["text"])
    assert seen["args"] == words


@given(st.lists(st.text("a\\\"'#$ \n\r\t\x1b\x85é", min_size=1).map("a{}".format), min_size=2, max_size=2))
def test_any_secret_is_read_back_as_it_was(tmp_path, values):
    (tmp_path / "a.env").unlink(missing_ok=True)
    secrets, env = Secrets(tmp_path / "a.env", set()), dict(zip(["A_KEY", "B_KEY"], values, strict=True))
    secrets.take_from("a", {"env": env})
    secrets.save()
    assert read_env_file(secrets.file) == env


def test_a_projects_config_is_imported_only_by_name(tmp_path, monkeypatch, capfd):
    entry = {"command": sys.executable, "args": ["${workspaceFolder}/a.py"], "env": {"A": "${input:api-key}"}}
    path = write(tmp_path / "project/.vscode/mcp.json", {"servers": {"a": entry}})
    monkeypatch.chdir(tmp_path / "project")
    assert run("import") == 2 and "Name it to import a" in capfd.readouterr().err
    assert run("import", path, "--output", "../all.toml", "--replace") == 0
    assert read_document(tmp_path / "all.toml")["skills"]["a"] == {
        "command": [sys.executable, f"{tmp_path}/project/a.py"],
        "env": {"A": "${API_KEY}"},
        "cwd": str(tmp_path / "project"),
    }
    assert read_document(path)["servers"]["ferrule"]["env"] == {"API_KEY": "${input:api-key}"}


def test_claude_codes_servers_for_this_and_other_projects(tmp_path, capfd):
    projects = {
        tmp_path.as_posix(): {"mcpServers": {"here": SERVER}},
        "/a": {"mcpServers": {"there": SERVER}},
    }
    path = write(tmp_path / ".claude.json", {"projects": projects})
    assert run("import", "--replace") == 0 and "there: it belongs to /a" in capfd.readouterr().err
    document = read_document(path)
    assert list(document["mcpServers"]) == ["ferrule"]
    assert [list(project["mcpServers"]) for project in document["projects"].values()] == [[], ["there"]]


def test_an_existing_config_and_an_existing_entry_stay(tmp_path, hosts):
    mine = '# Mine\n[skills.memory]\n\n[policy]\ndeny = ["memory_forget"]\n'
    output = write(tmp_path / "ferrule.toml", mine)
    assert run("install", "claude-code", "web") == run("import", hosts["claude-code"], "--replace") == 0
    servers = read_document(hosts["claude-code"])["mcpServers"]
    assert mine in output.read_text()
    assert (servers["ferrule"]["args"][-1], servers["ferrule-gateway"]["args"][-1]) == ("web", str(output))
    assert run("import", hosts["gemini"], "--output", hosts["codex"]) == 2


def test_one_servers_secret_does_not_reach_another(tmp_path, capfd):
    def config(name, token):
        return write(tmp_path / f"{name}.json", {"mcpServers": {name: SERVER | {"env": {"TOKEN": token}}}})

    literal, reading = config("literal", "hunter2"), config("reading", "${TOKEN}")
    assert run("import", literal, reading, "--output", "both.toml") == 0
    tables = read_document(tmp_path / "both.toml")["skills"].values()
    assert [table["env"]["TOKEN"] for table in tables] == ["${TOKEN_2}", "${TOKEN}"]
    assert run("import", literal) == 0
    assert run("import", reading) == 2 and "another server's secret" in capfd.readouterr().err


def test_the_proposed_sandbox_loads(tmp_path):
    entry = SERVER | {"env": {"API": "https://shop.example:8443/v1"}}
    assert run("import", write(tmp_path / "mcp.json", {"mcpServers": {"a": entry}})) == 0
    config = write(
        tmp_path / "ferrule.toml", (tmp_path / "ferrule.toml").read_text().replace("# sand", "sand")
    )
    sandbox = {"read": [str(UPSTREAM)], "write": [], "hosts": ["shop.example:8443"]}
    assert read_document(config)["skills"]["a"]["sandbox"] == sandbox and load(config)[0].failure is None


def add_server(path, name):
    document = read_document(path) if path.exists() else {"mcpServers": {}}
    document["mcpServers"][name] = SERVER | {"env": {"TOKEN": f"token-of-{name}"}}
    return write(path, document)


def test_an_existing_env_file_is_made_private(tmp_path):
    write(tmp_path / "ferrule.toml", 'env_file = ".env"\n')
    env_file = write(tmp_path / ".env", "X=1\n")
    env_file.chmod(0o644)
    assert run("import", add_server(tmp_path / ".claude.json", "a")) == 0
    assert read_env_file(env_file) == {"X": "1", "TOKEN": "token-of-a"}
    assert env_file.stat().st_mode & 0o777 == 0o600


def test_each_output_has_an_entry_of_its_own(tmp_path, capfd):
    config = tmp_path / ".claude.json"
    write(tmp_path / ".claude/settings.json", {"permissions": {"deny": ["mcp__d__grow"]}})
    for name, output in ("aa", "bb", "cc", "dc"):
        assert run("import", add_server(config, name), "--replace", "--output", f"{output}.toml") == 0
    assert {name: entry["args"][4:] for name, entry in read_document(config)["mcpServers"].items()} == {
        "ferrule": [str(tmp_path / "a.toml")],
        "ferrule-gateway": [str(tmp_path / "b.toml")],
        "ferrule-gateway-2": [str(tmp_path / "c.toml"), "--deny=d__grow"],
    }
    assert "That replaces" not in capfd.readouterr().err


def test_an_entry_whose_table_is_switched_off_stays_with_its_host(tmp_path, capfd):
    config, output = add_server(tmp_path / ".claude.json", "a"), tmp_path / "ferrule.toml"
    assert run("import") == 0
    write(output, output.read_text() + "enabled = false\n")
    assert run("import", add_server(config, "b"), "--replace") == 0
    assert read_document(config)["mcpServers"].keys() == {"a", "ferrule"}
    assert "left out a: the table a has `enabled = false`" in capfd.readouterr().err


def test_an_entry_that_was_written_by_hand_keeps_its_command(tmp_path):
    entry = {"command": "uvx", "args": ["ferrule", "serve", str(tmp_path / "ferrule.toml")]}
    config = write(tmp_path / ".claude.json", {"mcpServers": {"My Tools": entry, "a": SERVER}})
    assert run("import", "--replace") == 0
    assert read_document(config)["mcpServers"] == {"My Tools": entry}


def test_an_entry_whose_python_has_gone_gets_this_one(tmp_path):
    words = ["-P", "-m", "ferrule", "serve", str(tmp_path / "ferrule.toml"), "--search"]
    entry = {"command": str(tmp_path / "gone/python"), "args": words}
    config = write(tmp_path / ".claude.json", {"mcpServers": {"ferrule": entry, "a": SERVER}})
    assert run("import", "--replace") == 0
    [entry] = read_document(config)["mcpServers"].values()
    assert (entry["command"], entry["args"]) == (sys.executable, words)


def test_a_host_whose_rules_cannot_be_read_stops_an_import_into_the_config_that_it_serves(tmp_path):
    assert run("import", add_server(tmp_path / ".mcp.json", "a"), "--replace") == 0
    before = (tmp_path / "ferrule.toml").read_text()
    write(tmp_path / ".claude/settings.json", "{broken")
    assert run("import", add_server(tmp_path / ".cursor/mcp.json", "b")) == 2
    assert (tmp_path / "ferrule.toml").read_text() == before
