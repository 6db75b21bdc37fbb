"""Deny rules hold wherever a config, a server or a resource puts their subject."""

from config.helpers import COMMAND, write
from support import FIXTURES, ferrule


def test_a_path_may_start_at_the_config_or_hold_a_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("KEYS", "keys")
    rules = "[skills.files]\n[policy]\ndeny = ['read_file(secrets/**)', 'read_file(${KEYS})']"
    config = write(tmp_path / "project/ferrule.toml", rules)
    for name, status in {"secrets/a": 3, "keys/a": 3, "docs/a": 0}.items():
        write(tmp_path / "project" / name, "text")
        assert ferrule("call", config, "read_file", f"path=project/{name}", cwd=tmp_path).returncode == status


def test_a_path_may_start_at_the_servers_folder(tmp_path):
    config = write(tmp_path / "project/ferrule.toml", f"[skills.up]\n{COMMAND}")
    rule = f"*({tmp_path}/project/secrets/**)"
    for word, effect in {"secrets/a": "deny", "docs/a": "allow"}.items():
        explained = ferrule("explain", config, "lookup", f"word={word}", "--deny", rule, cwd=tmp_path)
        assert explained.stdout.startswith(effect)


def test_a_rule_on_a_renamed_tool_reaches_those_that_do_its_job(tmp_path):
    text = "[skills.files]\ntools.read_file.name = 'cat'\n[policy]\ndeny = ['cat(secrets/**)']"
    write(tmp_path / "secrets/a", "needle")
    write(tmp_path / "docs/a", "needle")
    found = ferrule("call", write(tmp_path / "ferrule.toml", text), "grep", "pattern=needle", cwd=tmp_path)
    assert found.stdout == "docs/a:1:needle\n"


def test_a_rule_can_give_a_resources_uri():
    for uri, status in {"notes://plan": 3, "notes://pl%61n": 3, "notes://poem": 0}.items():
        assert ferrule("read", FIXTURES / "unruly.py", uri, "--deny", "*(notes://plan)").returncode == status
