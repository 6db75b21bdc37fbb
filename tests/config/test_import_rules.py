"""A host's deny and ask rules on a server's tools still hold after `ferrule import --replace`."""

import pytest
import tomlkit
import yaml
from config.helpers import SERVER, run, write
from support import Wire

from ferrule.cli.hosts.known import HOSTS
from ferrule.sources.documents import read_document

GOOSE_PERMISSIONS = """\
user:
  always_allow:
  - mydb__started_with
  ask_before:
  - mydb__lookup
  never_allow:
  - mydb__grow
  - developer__shell
smart_approve:
  always_allow: []
  ask_before:
  - mydb__started_with
  never_allow: []
"""
GEMINI_POLICY = """\
[[rule]]
mcpName = "db"
toolName = "grow"
decision = "deny"
priority = 500
denyMessage = "The schema is frozen."

[[rule]]
toolName = ["mcp_db_lookup", "write_file", "mcp_elsewhere_started_with"]
decision = "ask_user"
priority = 100

[[rule]]
mcpName = "db"
toolName = "started_with"
decision = "allow"
priority = 100
"""
VSCODE_SETTINGS = """{
    // These always need a confirmation.
    "editor.tabSize": 2,
    "chat.tools.eligibleForAutoApproval": {"db/lookup": false, "grow": false, "db/started_with": true,},
}"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / ".config"))
    for name in ("CODEX_HOME", "CLAUDE_CONFIG_DIR", "GEMINI_CLI_HOME", "CURSOR_CONFIG_DIR"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def config_for(host, fields=None, path=None, name="db"):
    """Write a host's config with one server, and return its path."""
    document = {HOSTS[host].section: {name: SERVER | (fields or {})}}
    if host == "codex":
        document = tomlkit.dumps(document)
    elif host == "goose":
        document = yaml.safe_dump(document)
    return write(path or HOSTS[host].file(), document)


def arguments_of(host, path=None):
    return read_document(path or HOSTS[host].file())[HOSTS[host].section]["ferrule"]["args"]


def flags_of(host, path=None):
    return {word for word in arguments_of(host, path) if word.startswith(("--deny", "--ask"))}


@pytest.mark.parametrize(
    ("host", "fields", "file", "content", "flags"),
    [
        (
            "codex",
            {"tools": {"lookup": {"approval_mode": "prompt"}, "started_with": {"approval_mode": "approve"}}},
            "../project/.codex/config.toml",
            '[mcp_servers.db]\ndisabled_tools = ["grow"]\n',
            {"--ask=db__lookup", "--deny=db__grow"},
        ),
        ("gemini", {}, "policies/db.toml", GEMINI_POLICY, {"--ask=db__lookup", "--deny=db__grow"}),
        (
            "goose",
            {"name": "My DB", "type": "stdio", "enabled": True},
            "permission.yaml",
            GOOSE_PERMISSIONS,
            {"--ask=db__lookup", "--deny=db__grow"},
        ),
        (
            "cursor",
            {},
            "cli-config.json",
            {"version": 1, "permissions": {"deny": ["Shell(rm)", "Mcp(db:grow)", "Mcp(*:look*)"]}},
            {"--deny=db__look*", "--deny=db__grow"},
        ),
        ("vscode", {}, "settings.json", VSCODE_SETTINGS, {"--ask=db__lookup", "--ask=*__grow"}),
    ],
    ids=["codex", "gemini", "goose", "cursor", "vscode"],
)
def test_the_served_entry_keeps_the_hosts_rules(capfd, host, fields, file, content, flags):
    config = config_for(host, fields)
    rules_file = write(config.parent / file, content).resolve()
    assert run("import", config, "--replace") == 0
    output = capfd.readouterr().err
    assert flags_of(host) == flags
    assert all(flag in output for flag in flags) and f"a rule in {rules_file}" in output

    with Wire(SERVER["command"], *arguments_of(host)) as wire:
        assert not wire.call("db__started_with").get("isError")
        for tool, arguments in [("db__lookup", {"word": "a"}), ("db__grow", {})]:
            result = wire.call(tool, **arguments)
            assert result["isError"] and "rule" in result["content"][0]["text"]


@pytest.mark.parametrize(
    ("rule", "flags"),
    [
        ({"mcpName": "my_db"}, {"--deny=my_db__*"}),
        ({"mcpName": "*", "toolName": ["drop", "a.b"]}, {"--deny=my_db__drop", "--deny=my_db__a_b"}),
        ({"toolName": "mcp_my_db_*"}, {"--deny=my_db__*"}),
        ({"toolName": "mcp_*_drop"}, {"--deny=my_db__drop"}),
        ({"toolName": "my_db__drop"}, {"--deny=my_db__drop"}),
        ({"toolName": "mcp_my_db_drop_the...of_the_shop"}, {"--deny=my_db__drop_the*"}),
        ({"mcpName": "other", "toolName": "drop"}, set()),
        ({"toolName": "run_shell_command", "commandPrefix": "rm"}, set()),
        # These go on matching in the host.
        ({"mcpName": "*", "toolName": "*"}, set()),
        ({"toolName": ["*", "mcp_*"]}, set()),
    ],
)
def test_geminis_ways_to_name_a_tool(rule, flags):
    config = config_for("gemini", name="my_db")
    policy = {"rule": [rule | {"decision": "deny", "priority": 1}]}
    write(config.parent / "policies/mine.toml", tomlkit.dumps(policy))
    assert run("import", "--replace") == 0 and flags_of("gemini") == flags


def test_geminis_settings_and_the_policies_that_they_name(tmp_path):
    settings = {
        "mcpServers": dict.fromkeys(["db", "Off", "unwanted"], SERVER),
        "tools": {"exclude": ["mcp_db_drop", "purge", "run_shell_command(rm)"]},
        "policyPaths": ["~/team"],
    }
    write(tmp_path / ".gemini/settings.json", settings)
    write(tmp_path / ".gemini/mcp-server-enablement.json", {"off": {"enabled": False}})
    write(tmp_path / "team/db.toml", GEMINI_POLICY)
    own = {"tools": {"confirmationRequired": ["mcp_db_increment"]}, "mcp": {"excluded": ["unwanted"]}}
    write(tmp_path / "project/.gemini/settings.json", own)
    assert run("import", "--replace") == 0
    assert flags_of("gemini") == {
        *("--deny=db__drop", "--deny=*__purge", "--deny=Off__*", "--deny=unwanted__*"),
        *("--ask=db__increment", "--deny=db__grow", "--ask=db__lookup"),
    }


def test_a_rule_with_a_condition_covers_every_call_and_says_so(capfd):
    config_for("codex", {"default_tools_approval_mode": "writes"})
    rule = {"mcpName": "db", "toolName": "lookup", "argsPattern": "DROP", "decision": "deny", "priority": 9}
    write(config_for("gemini").parent / "policies/db.toml", tomlkit.dumps({"rule": [rule]}))
    assert run("import", "--replace") == 0
    assert (flags_of("codex"), flags_of("gemini")) == ({"--ask=db__*"}, {"--deny=db__lookup"})
    output = capfd.readouterr().err
    assert 'config.toml. That rule was limited by the mode "writes", but' in output
    assert "db.toml. That rule was limited by argsPattern, but" in output


@pytest.mark.parametrize("together", [True, False])
def test_another_hosts_table_is_no_way_around_an_entrys_lists(capfd, together):
    cursor = config_for("cursor")
    codex = config_for("codex", {"disabled_tools": ["grow"], "enabled_tools": ["lookup", "grow"]})
    if not together:
        assert run("import", cursor, "--replace") == 0
    assert run("import", cursor, codex, "--replace") == 0
    assert (flags_of("codex"), flags_of("cursor")) == ({"--deny=db__grow"}, set())
    assert "allows only some tools of db, but the table db offers more" in capfd.readouterr().err


def test_an_entrys_lists_need_no_flag_if_its_table_has_them(capfd):
    config_for("codex", {"disabled_tools": ["grow"], "enabled_tools": ["lookup", "grow"]})
    assert run("import", "--replace") == 0
    assert flags_of("codex") == set() and "offers more" not in capfd.readouterr().err


def test_a_projects_entry_keeps_the_rules_on_servers_that_were_imported_earlier(tmp_path):
    """The project's entry hides the user's, which has the same name, and serves the same tables."""
    config_for("claude-code", {"env": {"A": "1"}})
    write(config_for("cursor").with_name("cli-config.json"), {"permissions": {"deny": ["Mcp(db:grow)"]}})
    assert run("import", "--replace") == 0
    config = config_for("cursor", path=tmp_path / "project/.cursor/mcp.json", name="notes")
    write(config.with_name("cli.json"), {"permissions": {"deny": ["Mcp(notes:*)"]}})
    assert run("import", config, "--replace") == 0
    assert flags_of("cursor", config) == {"--deny=db__grow", "--deny=db_cursor__grow", "--deny=notes__*"}


def test_rules_that_cannot_be_read_are_mentioned(capfd):
    config_for("claude-desktop")
    assert run("import", "--replace") == 0
    assert "does not read claude-desktop's tool permissions" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("host", "file", "content", "cause"),
    [
        ("gemini", "policies/a.toml", "[[rule]\n", "line 1"),
        ("gemini", "policies/a.toml", '[[rule]]\nmcpName = "db"\ndecision = "never"\n', "rule[0].decision"),
        ("gemini", "policies/a.toml", '[rule]\nmcpName = "db"\ndecision = "deny"\n', "Expected `array`"),
        ("goose", "permission.yaml", "user:\n  never_allow: {db__grow: true}\n", "user.never_allow"),
        ("cursor", "cli-config.json", '{"permissions": ["Mcp(db:*)"]}', "permissions"),
        ("vscode", "settings.json", '{"chat.tools.eligibleForAutoApproval": {"a": "no"}}', "Expected `bool"),
        ("claude-code", ".claude/settings.json", '{"permissions": {"deny": {"a": 1}}}', "permissions.deny"),
        ("codex", "../project/.codex/config.toml", "mcp_servers.db.tools.a.approval_mode = 'ask'", "'ask'"),
    ],
)
def test_malformed_rules_stop_the_import_before_anything_is_written(
    tmp_path, capfd, host, file, content, cause
):
    config = config_for(host, {"env": {"TOKEN": "hunter2"}})
    rules_file = write(config.parent / file, content).resolve()
    before = config.read_bytes()
    assert run("import", config, "--replace") == 2
    output = capfd.readouterr().err
    assert f"{rules_file} cannot be read" in output and cause in output
    assert config.read_bytes() == before and not (tmp_path / "project/ferrule.toml").exists()


def test_a_rule_holds_for_the_same_server_under_another_hosts_name(tmp_path):
    other = SERVER | {"env": {"DATABASE": "staging"}}
    write(HOSTS["cursor"].file(), {"mcpServers": {"Postgres": SERVER, "staging": other}})
    write(tmp_path / ".claude/settings.json", {"permissions": {"deny": ["mcp__db__grow"]}})
    config_for("claude-code")
    run("import", "--replace")
    flags = [word for word in arguments_of("claude-code") if word.startswith("--deny")]
    assert flags == ["--deny=db__grow", "--deny=Postgres__grow"]


@pytest.mark.parametrize("words", [["--replace"], []])
def test_a_later_import_gives_an_earlier_host_its_rules_on_the_new_tables(tmp_path, monkeypatch, words):
    write(tmp_path / ".claude/settings.json", {"permissions": {"deny": ["mcp__db__grow", "mcp__notes"]}})
    write(tmp_path / "project/.claude/settings.json", {"permissions": {"ask": ["mcp__db__lookup"]}})
    claude = config_for("claude-code", {"env": {"TOKEN": "first-token"}})
    before = claude.read_bytes()
    config_for("codex", {"env": {"A": "1"}}, name="other")
    assert run("import", "--replace") == 0
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NOTES_KEY", "second-token")
    servers = {"db": SERVER, "notes": SERVER | {"env": {"KEY": "${NOTES_KEY}"}}}
    cursor = write(HOSTS["cursor"].file(), {"mcpServers": servers})
    assert run("import", cursor, "--output", "project/ferrule.toml", *words) == 0
    assert flags_of("claude-code") == {
        *("--deny=db__grow", "--deny=db_cursor__grow", "--deny=notes__*"),
        *("--ask=db__lookup", "--ask=db_cursor__lookup"),
    }
    assert read_document(HOSTS["codex"].file())["mcp_servers"]["ferrule"]["env_vars"] == ["NOTES_KEY"]
    assert run("uninstall", "claude-code") == 0 and claude.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "token", "table"), [("db", "second-token", "db_cursor"), ("pg", "first-token", "pg")]
)
def test_a_copy_of_a_server_has_the_limits_on_its_first_table(tmp_path, name, token, table):
    config_for("claude-code", {"env": {"TOKEN": "first-token"}})
    assert run("import", "--replace") == 0
    output = tmp_path / "project/ferrule.toml"
    limits = """exclude = ["grow"]
sandbox = { read = ["docs"] }

[policy]  # Mine
deny = ["db__lookup(a__b)", "*__drop", "notes__add"]
require = ["d?__* by role:admin"]
allow = ["db__*"]
"""
    write(output, output.read_text() + limits)
    config_for("cursor", {"env": {"TOKEN": token}}, name=name)
    assert run("import", "--replace") == 0
    document = read_document(output)
    assert document["policy"] == {
        "deny": ["db__lookup(a__b)", "*__drop", "notes__add", f"{table}__lookup(a__b)"],
        "require": ["d?__* by role:admin", f"{table}__* by role:admin"],
        "allow": ["db__*"],
    }
    copy = document["skills"][table]
    assert (copy["exclude"], copy["sandbox"]) == (["grow"], {"read": ["docs"]})
    assert "# Mine" in output.read_text()


@pytest.mark.parametrize("words", [[], ["--name", "imported"]])
def test_an_install_keeps_the_rules_that_an_import_carried(tmp_path, words):
    write(tmp_path / ".claude/settings.json", {"permissions": {"deny": ["mcp__db__grow"]}})
    config_for("claude-code")
    assert (
        run("import", "--replace", *words) == run("install", "claude-code", "ferrule.toml", "--search") == 0
    )
    assert arguments_of("claude-code")[-2:] == ["--search", "--deny=db__grow"]
